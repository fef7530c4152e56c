"""Options as dataclasses, and the layering of files and flags onto them. It knows no option itself."""

from bdh.config.code import Code
from bdh.config.options import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Check,
    Options,
    Unused,
    build,
    in_effect,
    option,
    same_option,
    table,
    to_dict,
)

__all__ = [
    "FRACTION",
    "NON_NEGATIVE",
    "POSITIVE",
    "PROBABILITY",
    "Check",
    "Code",
    "Options",
    "Unused",
    "build",
    "in_effect",
    "option",
    "same_option",
    "table",
    "to_dict",
]

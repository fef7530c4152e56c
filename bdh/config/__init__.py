"""Options as dataclasses, and the layering of files and flags onto them. It knows no option itself."""

from bdh.config.options import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    Check,
    Options,
    build,
    option,
    table,
    to_dict,
)

__all__ = [
    "FRACTION",
    "NON_NEGATIVE",
    "POSITIVE",
    "PROBABILITY",
    "Check",
    "Options",
    "build",
    "option",
    "table",
    "to_dict",
]

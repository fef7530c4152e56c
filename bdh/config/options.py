"""Declaring options: each has its type, default, help and check in one dataclass field."""

import copy
import dataclasses
import difflib
import functools
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

from bdh.config.values import coerce, takes_code
from bdh.errors import Error


class Check(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str  # completes "<key> must be ..."


POSITIVE = Check(lambda x: 0 < x < math.inf, "> 0")
NON_NEGATIVE = Check(lambda x: 0 <= x < math.inf, ">= 0")
PROBABILITY = Check(lambda x: 0 <= x <= 1, "in [0, 1]")
FRACTION = Check(lambda x: 0 <= x < 1, "in [0, 1)")
_FINITE = Check(lambda x: not isinstance(x, float) or math.isfinite(x), "finite")


@dataclasses.dataclass(frozen=True)
class Rules:
    help: str
    check: Check | None = None
    only: tuple[str, ...] = ()  # the values of the table's `type` that it applies to; empty means all
    clears: str | None = None  # a sibling whose inherited value goes when a layer sets this one
    free: bool = False  # whether it may change when a run resumes


def up_to(limit: int) -> Check:
    """For a size. The limits are far beyond any use, and make a slip of the finger a quick refusal."""
    return Check(lambda x: 0 < x <= limit, f"> 0 and at most {limit:,}")


def option(default: Any, help: str, check: Check | None = None, **rules: Any) -> Any:
    """A dataclass field for one option. `rules` are the other fields of `Rules`."""
    metadata = {"rules": Rules(help, check, **rules)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def same_option(schema: type, name: str, **changes: Any) -> Any:
    """A dataclass field for an option that another table declares, perhaps with another default or help."""
    field = fields(schema)[name]
    return option(**{"default": field.default, **vars(field.rules), **changes})


def table(schema: type, **rules: Any) -> Any:
    """A dataclass field for a nested table."""
    return dataclasses.field(default_factory=schema, metadata={"rules": Rules("", **rules)})


class Field(NamedTuple):
    name: str
    type: Any
    default: Any
    rules: Rules

    @property
    def is_table(self) -> bool:
        return isinstance(self.type, type) and issubclass(self.type, Options)

    def applies_to(self, kind: Any) -> bool:
        return not self.rules.only or kind in self.rules.only


class Options:
    """The base of every frozen options dataclass. An instance has passed all of its checks."""

    prefix: ClassVar[str] = ""  # how the table's keys begin in a config, such as "optimizer."
    restarts_with_type: ClassVar[bool] = False  # whether a layer that changes `type` empties the table

    def __post_init__(self) -> None:
        for field in fields(cast(Any, type(self))).values():
            key = self.prefix + field.name
            value = getattr(self, field.name)
            value = build(field.type, value) if field.is_table else coerce(value, field.type, key)
            object.__setattr__(self, field.name, value)
            for item in value if isinstance(value, tuple) else () if value is None else (value,):
                for check in filter(None, (field.rules.check, _FINITE)):
                    if not check.holds(item):
                        raise Error(f"{key} must be {check.wording}")
            kind = getattr(self, "type", None)
            if not field.applies_to(kind) and value != field.default:
                raise Error(
                    f"{key} does not apply when {self.prefix}type is {kind}; "
                    f"it needs {self.prefix}type to be {' or '.join(field.rules.only)}"
                )
        self.validate()

    def validate(self) -> None:
        """Checks that involve several options."""


@functools.cache
def fields(schema: Any) -> dict[str, Field]:
    hints = typing.get_type_hints(schema)
    found = {}
    for field in dataclasses.fields(schema):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        found[field.name] = Field(field.name, hints[field.name], default, field.metadata["rules"])
    return found


def walk(schema: type, prefix: str = "", free: bool = False) -> Iterator[tuple[str, Field, bool]]:
    """Every option under `schema`: its dotted key, its field, and whether it may change on resuming."""
    for field in fields(schema).values():
        if field.is_table:
            yield from walk(field.type, f"{prefix}{field.name}.", free or field.rules.free)
        else:
            yield prefix + field.name, field, free or field.rules.free


def unknown_key(key: str, schema: type, prefix: str = "") -> Error:
    """The error for a key that `schema` lacks, with the nearest one that it has."""
    known = [name for name, _, _ in walk(schema, prefix)]
    tables = sorted({name.rpartition(".")[0] for name in known} - {""})

    def likeness(name: str) -> float:
        """The last part counts most, since the right table is the harder thing to know."""
        last, whole = (
            difflib.SequenceMatcher(None, given.lower(), other).ratio()
            for given, other in ((key.rpartition(".")[2], name.rpartition(".")[2]), (key, name))
        )
        return 3 * last + whole + (last == 1)

    return Error(f"unknown config key {key}; did you mean {max(known + tables, key=likeness)}?")


class HasTable(Protocol):
    """Such as a `ConfigDict`."""

    def to_dict(self) -> dict[str, Any]: ...


Table = Options | HasTable | Mapping[str, object]


def as_mapping(value: Any) -> Mapping[str, Any] | None:
    """A table's contents, whether it is a dict, a ConfigDict or an options dataclass; else None."""
    if isinstance(value, Options):
        return to_dict(value)
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return value if isinstance(value, Mapping) else None


T = TypeVar("T", bound=Options)


def build(schema: type[T], values: Any) -> T:
    """Makes and checks a dataclass from a table of values."""
    if isinstance(values, schema):
        return values
    mapping = as_mapping(values)
    if mapping is None:
        raise Error(f"{schema.prefix.rstrip('.') or 'a config'} must be a table, not {values!r}")
    for name in mapping:
        if name not in fields(cast(Any, schema)):
            raise unknown_key(schema.prefix + name, schema, schema.prefix)
    return schema(**mapping)


def to_dict(options: Any) -> dict[str, Any]:
    """Nested dicts of the values. Unlike `dataclasses.asdict`, it leaves a callable object as it is."""

    def plain(value: Any) -> Any:
        return to_dict(value) if isinstance(value, Options) else value if callable(value) else copy.deepcopy(value)

    return {field.name: plain(getattr(options, field.name)) for field in dataclasses.fields(options)}


def code_keys(schema: type) -> list[str]:
    """The dotted keys of the options that may name the user's own code."""
    return [key for key, field, _ in walk(schema) if takes_code(field.type)]

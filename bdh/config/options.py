"""Declaring options: each has its type, default, help and check in one dataclass field."""

import copy
import dataclasses
import difflib
import functools
import math
import operator
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast

from bdh.config.code import name_of
from bdh.config.values import coerce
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
    overrules: str | None = None  # a key that states the same choice, which a layer with only this one clears
    free: bool = False  # whether it may change when a run resumes
    each: Callable[[], type] | None = None  # gives the schema of each entry, for a table of named tables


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


Unused = tuple[str, str]  # keys or tables, with spaces between them, and why they have no effect


class Options:
    """The base of every frozen options dataclass. An instance has passed all of its checks.

    It holds the values as they were set. Code that acts on them takes `in_effect(options)`.
    """

    prefix: ClassVar[str] = ""  # how the table's keys begin in a config, such as "optimizer."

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
        in_effect(self).validate()

    def at(self, key: str) -> Any:
        """The value of a dotted key; None if there is no such key."""
        name, _, rest = key.partition(".")
        inner = getattr(self, name, None)
        return inner if inner is None or not rest else inner.get(rest) if isinstance(inner, dict) else inner.at(rest)

    def replaced(self, key: str, value: object) -> Self:
        return _replaced(self, key, value)

    def unused(self) -> Iterator[Unused]:
        """The keys that other values leave without effect, beside those that are `only` for other types.

        Those that it has yielded are at their defaults when it goes on.
        """
        yield from ()

    def validate(self) -> None:
        """Checks that involve several options. The unused ones are at their defaults."""


def _replaced(table: Any, key: str, value: object) -> Any:
    name, _, rest = key.partition(".")
    if isinstance(table, dict):
        return table | {name: _replaced(table[name], rest, value) if rest else value}
    return dataclasses.replace(table, **{name: _replaced(getattr(table, name), rest, value) if rest else value})


T = TypeVar("T", bound=Options)


def in_effect(options: T) -> T:
    """The options with each unused key at its default, so that no code can act on it."""
    return _split(options)[0]


def unused_keys(options: Options) -> dict[str, str]:
    """Each with the reason."""
    return _split(options)[1]


def _split(options: T) -> tuple[T, dict[str, str]]:
    used, reasons = copy.copy(options), dict[str, str]()

    def drop(key: str, reason: str) -> None:
        path, _, name = key.rpartition(".")
        owner = operator.attrgetter(path)(used) if path else used
        field = fields(cast(Any, type(owner)))[name]
        vars(owner)[name] = copy.copy(field.default) if not field.is_table else _split(field.default)[0]
        for each in [inner for inner, _, _ in walk(field.type, key + ".")] if field.is_table else [key]:
            reasons.setdefault(each, reason)

    kind = getattr(options, "type", None)
    for name, field in fields(cast(Any, type(options))).items():
        if field.rules.only and kind not in field.rules.only:
            drop(name, f"{options.prefix}type is {name_of(kind or '')}, not {' or '.join(field.rules.only)}")
        elif field.is_table:
            vars(used)[name], inner = _split(getattr(options, name))
            reasons |= {f"{name}.{key}": reason for key, reason in inner.items()}
    for keys, reason in used.unused():
        for key in keys.split():
            drop(key, reason)
    return used, reasons


@functools.cache
def fields(schema: Any) -> dict[str, Field]:
    """Its options and tables. A plain dataclass field is neither."""
    hints = typing.get_type_hints(schema)
    found = {}
    for field in (field for field in dataclasses.fields(schema) if field.metadata):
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

    return {name: plain(getattr(options, name)) for name in fields(cast(Any, type(options)))}

"""Merging partial configs, in order, onto a schema's defaults.

A layer changes the keys that it names. The one exception is a key that `overrules` another way to state its choice.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from bdh.config.options import Field, Options, T, as_mapping, build, fields, to_dict, unknown_key, unused_keys, walk
from bdh.config.values import Text, coerce, parse
from bdh.errors import Error
from bdh.logs import log, log_once

Layer = dict[str, Any]

MOST_DEPTH = 32  # of tables and lists


class Source(NamedTuple):
    """One layer of a config."""

    origin: str  # the file that it is from, or nothing
    layer: Layer
    run: os.PathLike[str] | None = None  # the run folder that it is from, which keeps the code that it names


def nest(values: Mapping[str, Any]) -> Layer:
    """A copy with dotted keys, at any depth, expanded into nested dicts. Tables of one name merge."""
    nested: Layer = {}
    _insert(nested, values, 1)
    return nested


def _insert(table: Layer, values: Mapping[str, Any], depth: int) -> None:
    for key, value in values.items():
        name, _, rest = str(key).partition(".")
        inner = {rest: value} if rest else as_mapping(value)
        _check_depth(value if inner is None else None, depth, name)
        if inner is None:
            table[name] = value
            continue
        if not isinstance(table.get(name), dict):
            table[name] = {}
        _insert(table[name], inner, depth + 1)


def _check_depth(value: object, depth: int, name: str) -> None:
    if depth > MOST_DEPTH:
        raise Error(f"the config nests too deeply at {name}; the limit is {MOST_DEPTH} levels of tables and lists")
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        _check_depth(item, depth + 1, name)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    def leaves(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in table.items():
            yield from leaves(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]

    return dict(leaves(values, ""))


def resolve(schema: type[T], layers: Iterable[Source]) -> T:
    """Applies the layers in order, and checks the outcome."""
    values = nest({key: field.default for key, field, _ in walk(schema)})
    for origin, layer, _ in layers:
        try:
            given = list(_assignments(schema, schema, layer, ""))
            overruled = {
                key.removesuffix(field.name) + field.rules.overrules: None
                for key, field, value in given
                if field.rules.overrules and value is not None
            }
            _insert(values, overruled | {key: value for key, _, value in given}, 1)
        except Error as error:
            raise Error(f"{origin}: {error}" if origin else str(error)) from None
    return build(schema, values)


def _assignments(root: type, schema: Any, layer: Layer, prefix: str) -> Iterator[tuple[str, Field, Any]]:
    """The options that a layer sets, with values of their types. None for a table sets all its defaults."""
    for name, value in layer.items():
        field, key = fields(schema).get(name), prefix + name
        if field is None:
            raise unknown_key(prefix + next(iter(flatten({name: value})), name), root)
        if field.rules.each and isinstance(value, dict) and value:
            yield from _entries(field, value, key)
            continue
        if not field.is_table:
            yield key, field, coerce(_parsed(value) if isinstance(value, dict) else value, field.type, key)
            continue
        table = parse(value) if isinstance(value, Text) else value
        if table is not None and not isinstance(table, dict):
            raise Error(f"{key} is a table; set one of its keys, such as {key}.{next(iter(fields(field.type)))}")
        yield from _assignments(root, field.type, to_dict(field.default) if table is None else nest(table), key + ".")


def _entries(field: Field, tables: Layer, key: str) -> Iterator[tuple[str, Field, Any]]:
    """Of a table of named tables. None removes one."""
    assert field.rules.each
    for name, value in tables.items():
        table, schema = parse(value) if isinstance(value, Text) else value, field.rules.each()
        if table is not None and not (isinstance(table, dict) and table):
            raise Error(f"{key}.{name} is a table; set one of its keys, such as {key}.{name}.weight")
        if table is None:
            yield f"{key}.{name}", field, None
            continue
        if strangers := [each for each in nest(table) if each not in fields(schema)]:
            raise unknown_key(f"{key}.{name}.{strangers[0]}", schema, f"{key}.{name}.")
        yield from _assignments(schema, schema, nest(table), f"{key}.{name}.")


def _parsed(value: Any) -> Any:
    """A free-form table, with its flags read."""
    if isinstance(value, dict):
        return {name: _parsed(item) for name, item in value.items()}
    return parse(value) if isinstance(value, Text) else value


def report_unused(options: Options, named: Collection[str] = (), usual: Mapping[str, Any] | None = None) -> None:
    """Warns of each unused key that was just `named`, or that has neither its default nor its `usual` value.

    Without `named` keys this is an object that may pass here many times, so nothing is said twice.
    """
    reasons, say = unused_keys(options), log if named else log_once
    for key, field, _ in walk(type(options)):
        if field.rules.each and key not in reasons:
            for name, entry in options.at(key).items():
                if entry:
                    _report_entry(f"{key}.{name}.", build(field.rules.each(), entry))
        if key in reasons:
            value = options.at(key)
            own = flatten({key: value}).items()
            unusual = value != field.default and any((usual or {}).get(each, field.default) != new for each, new in own)
            if unusual or (key in named and value not in (None, (), {})):
                say(ignored(options.prefix + key, value, reasons[key]))


def _report_entry(prefix: str, entry: Options) -> None:
    reasons = unused_keys(entry)
    for key, field, _ in walk(type(entry)):
        if key in reasons and entry.at(key) != field.default:
            log_once(ignored(prefix + key, entry.at(key), reasons[key]))


def ignored(key: str, value: object, reason: str) -> str:
    """The words for a key that keeps its value and has no effect."""
    shown = getattr(value, "__name__", None) or str(value)
    shown = shown if shown.isprintable() else repr(shown)
    return f"{key}={shown[:80]}{'…' * (len(shown) > 80)} is ignored: {reason}"


def binding_differences(before: Any, after: Any) -> dict[str, tuple[Any, Any]]:
    """The keys that differ between two configs of one schema, apart from those free to change."""
    free = tuple(f"{key}." for key, _, is_free in walk(type(after)) if is_free)
    old, new = (flatten(to_dict(config)) for config in (before, after))

    def plain(value: Any) -> Any:  # a stored config has lists where a fresh one may have tuples
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return {
        key: (old.get(key), new.get(key))
        for key in sorted(old.keys() | new.keys())
        if not f"{key}.".startswith(free) and plain(old.get(key)) != plain(new.get(key))
    }

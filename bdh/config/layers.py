"""Merging partial configs, in order, onto a schema's defaults."""

from collections.abc import Iterable, Mapping
from typing import Any

from bdh.config.options import T, as_mapping, build, fields, to_dict, unknown_key, walk
from bdh.config.values import Text, coerce, parse
from bdh.errors import Error

Layer = dict[str, Any]


def nest(values: Mapping[str, Any]) -> Layer:
    """Expands dotted keys, at any depth, into nested dicts."""
    nested: Layer = {}
    for key, value in values.items():
        name, _, rest = str(key).partition(".")
        inner = {rest: value} if rest else as_mapping(value)
        if inner is None:
            nested[name] = value
        else:
            before = nested.get(name)
            nested[name] = nest({**flatten(before if isinstance(before, dict) else {}), **flatten(nest(inner))})
    return nested


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def resolve(schema: type[T], layers: Iterable[tuple[str, Layer]]) -> T:
    """Applies (origin, layer) pairs in order and checks the outcome. An origin names a file, or is empty."""
    values = to_dict(schema())
    for origin, layer in layers:
        try:
            values = _merge(schema, schema, values, layer, "")
        except Error as error:
            raise Error(f"{origin}: {error}" if origin else str(error)) from None
    return build(schema, values)


def _merge(root: type, schema: Any, inherited: Layer, layer: Layer, prefix: str) -> Layer:
    known = fields(schema)
    for name, value in layer.items():
        if name not in known:
            raise unknown_key(prefix + next(iter(flatten({name: value})), name), root)

    merged = dict(inherited)
    if "type" in layer and (kind := coerce(layer["type"], known["type"].type, prefix + "type")) != merged["type"]:
        defaults = to_dict(schema())
        for field in known.values():
            if schema.restarts_with_type or not field.applies_to(kind):
                merged[field.name] = defaults[field.name]

    for name, value in layer.items():
        field = known[name]
        if field.is_table:
            merged[name] = _merge_table(root, field.type, merged[name], value, prefix + name)
        elif isinstance(merged[name], dict) and isinstance(value, dict):  # a free-form table
            given = {key: parse(item) if isinstance(item, Text) else item for key, item in flatten(value).items()}
            merged[name] = nest({**flatten(merged[name]), **given})
        else:
            merged[name] = coerce(value, field.type, prefix + name)
            if field.rules.clears and field.rules.clears not in layer and merged[name] is not None:
                merged[field.rules.clears] = None
    return merged


def _merge_table(root: type, schema: Any, inherited: Layer, value: Any, key: str) -> Layer:
    if isinstance(value, Text):
        value = parse(value)
    if value is None:
        return to_dict(schema())
    if not isinstance(value, dict):
        raise Error(f"{key} is a table; set one of its keys, such as {key}.{next(iter(fields(schema)))}")
    return _merge(root, schema, inherited, value, key + ".")


def binding_differences(before: Any, after: Any) -> dict[str, tuple[Any, Any]]:
    """The keys that differ between two configs of one schema, apart from those free to change."""
    free = {key for key, _, is_free in walk(type(after)) if is_free}
    old, new = (flatten(to_dict(config)) for config in (before, after))

    def plain(value: Any) -> Any:  # a stored config has lists where a fresh one may have tuples
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return {
        key: (old.get(key), new.get(key))
        for key in sorted(old.keys() | new.keys())
        if key not in free and plain(old.get(key)) != plain(new.get(key))
    }

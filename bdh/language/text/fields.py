"""Finding the wanted fields in a record, and the records in a JSON document."""

from collections.abc import Sequence

from bdh.errors import Error
from bdh.json_types import Json
from bdh.language.text.chats import is_chat

ABSENT = object()


def no_such_field(where: str, field: str, names: Sequence[str]) -> Error:
    listed = ", ".join(repr(str(name)[:40]) for name in names[:30]) or "none"
    return Error(f"{where}: no field {field!r}; the fields are {listed}. Set dataset.text_fields or dataset.template")


def find(field: str, names: Sequence[str]) -> int | None:
    """Where a field is among `names`: exactly, or else apart from case and surrounding space."""
    for spelled in (names, [name.strip().casefold() for name in names]):
        wanted = field if spelled is names else field.strip().casefold()
        if wanted in spelled:
            return spelled.index(wanted)
    return None


def columns(where: str, fields: Sequence[str], names: Sequence[str]) -> list[int]:
    found = [find(field, names) for field in fields]
    if None in found:
        raise no_such_field(where, fields[found.index(None)], names)
    return found  # type: ignore[return-value]


def beginnings(field: str) -> list[str]:
    """a.b.c, a.b and a: the names that the outermost key of a dotted field may have."""
    return [field.rsplit(".", count)[0] for count in range(field.count(".") + 1)]


def look_up(record: Json, field: str) -> Json:
    """A field's value, or ABSENT. Dots reach into objects, and with a number into lists."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    for name in beginnings(field) if isinstance(record, dict) else ():
        if (column := find(name, list(record))) is not None:
            value = list(record.values())[column]
            return value if name == field else look_up(value, field[len(name) + 1 :])
    return ABSENT


def records_in(document: Json, fields: Sequence[str]) -> list[Json]:
    """The records of a file that is one JSON object: in any of pandas' layouts, under one key, or itself."""
    if not isinstance(document, dict):
        return [document]
    values, wanted = list(document.values()), [look_up(document, field) for field in fields]
    if any(value is not ABSENT for value in wanted):
        by_row = [
            dict(enumerate(value)) if isinstance(value, list) and not is_chat(value) else value for value in values
        ]
        whole_columns = all(find(field, list(document)) is not None for field in fields)
        if whole_columns and all(isinstance(rows, dict) and rows.keys() == by_row[0].keys() for rows in by_row):
            return [{name: rows[key] for name, rows in zip(document, by_row, strict=True)} for key in by_row[0]]
        return [document]
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    lists = [each for each in (*values, values) if isinstance(each, list) and each]
    holding = [each for each in lists if any(look_up(each[0], field) is not ABSENT for field in fields)]
    return holding[0] if len(holding) == 1 else [document]

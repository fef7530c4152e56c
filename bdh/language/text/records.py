"""Streaming records out of JSON Lines, JSON, CSV, TSV and Parquet files."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bdh.errors import Error, first_line, import_extra
from bdh.json_types import Json
from bdh.language.text.fields import ABSENT, beginnings, columns, find, look_up, no_such_field, records_in
from bdh.runtime.encodings import Text, open_bytes, open_text

MAX_RECORD = 32 << 20  # characters

_HEADER_WITHIN = 20  # rows that may stand above a CSV header
_SPACE = re.compile(r"\s*")

Row = tuple[int, Sequence[object]]  # a line or row number, and the values of the wanted fields


def read_rows(
    path: Path, format: str, encoding: str | None, fields: Sequence[str], siblings: Sequence[tuple[Path, str]] = ()
) -> Iterator[Row]:
    """A NaN or a missing field is None. Each field must be in some record, here or in `siblings` with their formats."""
    if format in ("csv", "tsv"):
        with open_text(path, encoding) as file:
            yield from _table(path, file, encoding, fields, "\t,;" if format == "tsv" else ",;\t")
        return
    checked = False
    for line, record in _objects(path, format, encoding, fields):
        values = _pick(record, fields, path, line)
        if not checked and ABSENT in values:
            _check_fields(f"{path}, line {line}", record, [(path, format), *siblings], encoding, fields)
            checked = True
        yield line, [None if value is ABSENT or value != value else value for value in values]


def _objects(path: Path, format: str, encoding: str | None, fields: Sequence[str]) -> Iterator[tuple[int, Json]]:
    if format == "parquet":
        yield from _parquet(path, fields)
    elif format in ("json", "jsonl"):
        with open_text(path, encoding) as file:
            by_line = format == "jsonl" and not file.read().lstrip().startswith("[")  # an array under the wrong name
        with open_text(path, encoding) as file:
            yield from _json_lines(path, file) if by_line else _json_values(path, file, fields)


def _check_fields(
    where: str, record: Json, files: Sequence[tuple[Path, str]], encoding: str | None, fields: Sequence[str]
) -> None:
    """Reads on until it has met every field. The first file must have at least one."""
    unseen = list(fields)
    for path, format in dict.fromkeys(files):
        for _, other in _objects(path, format, encoding, fields):
            unseen = [field for field in unseen if look_up(other, field) is ABSENT]
            if not unseen:
                return
        if len(unseen) == len(fields):
            break
    raise no_such_field(where, unseen[0], list(record))


def _too_large(path: Path, line: int) -> Error:
    return Error(
        f"{path}, line {line}: a record is longer than the limit of {MAX_RECORD:,} characters; "
        "split it, or save a table as JSON Lines"
    )


def _pick(record: Json, fields: Sequence[str], path: Path, line: int) -> Sequence[Json]:
    if isinstance(record, dict):
        try:
            return [record[field] for field in fields]
        except KeyError:
            return [look_up(record, field) for field in fields]
    if record is None or (isinstance(record, str) and len(fields) == 1):
        return [record] * len(fields)
    raise Error(f"{path}, line {line}: a record must be a JSON object with fields, not {json.dumps(record)[:40]}")


def _lines(path: Path, file: Text) -> Iterator[str]:
    for number, line in enumerate(file.lines(MAX_RECORD), 1):
        if len(line) > MAX_RECORD:
            raise _too_large(path, number)
        yield line


def _malformed(path: Path, line: int, error: Exception) -> Error:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
    return Error(f"{path}, line {line}: malformed JSON ({cause}); mend that record, or set dataset.format")


def _json_lines(path: Path, file: Text) -> Iterator[tuple[int, Json]]:
    for number, line in enumerate(_lines(path, file), 1):
        if not line.isspace():
            try:
                yield number, json.loads(line.removeprefix("\ufeff"))  # joined files keep their marks
            except (ValueError, RecursionError) as error:
                raise _malformed(path, number, error) from error


class _JsonCursor:
    """A window onto a JSON text of any size, from which values are taken one at a time.

    ijson would refuse the NaN that Python and pandas write for a missing value, and gives no line numbers.
    """

    def __init__(self, path: Path, file: Text) -> None:
        self._path, self._file, self._text, self._at, self.line = path, file, "", 0, 1
        self._decoder = json.JSONDecoder()

    def _fill(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_RECORD:
            raise _too_large(self._path, self.line)
        more = self._file.read(max(1 << 20, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is not space; empty at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> tuple[int, Json]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                where = line + self._text.count("\n", self._at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_short and self._fill()):
                    raise _malformed(self._path, where, error) from error
            except (ValueError, RecursionError) as error:
                raise _malformed(self._path, line, error) from error
            else:
                if end - self._at > MAX_RECORD:
                    raise _too_large(self._path, line)
                self._advance(end)
                return line, value


def _json_values(path: Path, file: Text, fields: Sequence[str]) -> Iterator[tuple[int, Json]]:
    """The items of a top-level array, top-level values one after another, or the records in a lone object."""
    cursor = _JsonCursor(path, file)
    if cursor.peek() == "{":
        line, first = cursor.value()
        yield from ((line, record) for record in ([first] if cursor.peek() else records_in(first, fields)))
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.value()
            continue
        while not cursor.take("]"):
            yield cursor.value()
            if not cursor.take(",") and cursor.peek() != "]":
                raise _malformed(path, cursor.line, ValueError("expecting ',' or ']'"))


def _find_header(path: Path, top: list[str], fields: Sequence[str], delimiters: str) -> tuple[int, str, list[str]]:
    """The number of the line that names the fields, its delimiter and its cells."""
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(top, 1)
        for delimiter in delimiters
    ]
    naming = [each for each in candidates if all(find(field, each[2]) is not None for field in fields)]
    if not naming:  # the widest row is the likeliest header, for the message
        number, _, names = max(candidates, key=lambda each: (len(each[2]) > 1, -each[0], len(each[2])))
        columns(f"{path}, line {number}", fields, names)
    first = naming[0]
    if len(first[2]) == 1:  # a title that happens to be the field's name gives way to a real header
        return next((each for each in naming if len(each[2]) > 1 and each[0] <= first[0] + 2), first)
    return first


def _is_quoted(path: Path, encoding: str | None, header_line: int, width: int) -> bool:
    """Tab-separated files come with CSV's quoting or with none.

    Quotes count if all of them parse as such, unless none is doubled and they would join lines that are whole rows.
    """
    with open_text(path, encoding) as file:
        reader = csv.reader(itertools.islice(_lines(path, file), header_line, None), delimiter="\t", strict=True)
        try:
            joined = sum(1 for _ in reader) < reader.line_num
        except csv.Error:
            return False
    if not joined or width == 1:
        return True
    with open_text(path, encoding) as file:
        rows = itertools.islice(_lines(path, file), header_line, None)
        return any('""' in line or (line.count("\t") != width - 1 and line.strip()) for line in rows)


def _table(path: Path, file: Text, encoding: str | None, fields: Sequence[str], delimiters: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = _lines(path, file)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in top):
        raise Error(f"{path}: there is no header in the first {_HEADER_WITHIN} lines")
    header_line, delimiter, names = _find_header(path, top, fields, delimiters)
    wanted = columns(str(path), fields, names)
    quoted = delimiter != "\t" or _is_quoted(path, encoding, header_line, len(names))
    # A header that is typed with spaces around its delimiters speaks for the rows.
    spaced, padded = (gap in top[header_line - 1] and delimiter != "\t" for gap in (f"{delimiter} ", f" {delimiter}"))
    reader = csv.reader(
        itertools.chain(top[header_line:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) <= max(wanted) or any(cells[len(names) :]):
                    raise csv.Error(f"{len(cells)} fields under a header of {len(names)}")
                yield line, [cells[column].rstrip(" ") if padded else cells[column] for column in wanted]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_large(path, line) from error
        raise Error(
            f"{path}, line {line}: malformed row ({error}); put a field with delimiters, quotes or line breaks "
            "in double quotes, and double the quotes inside it"
        ) from error


def _parquet(path: Path, fields: Sequence[str]) -> Iterator[tuple[int, Json]]:
    arrow = import_extra("pyarrow", "parquet", f"reading {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"reading {path}")
    with open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            outer = [next((n for n in beginnings(field) if find(n, names) is not None), field) for field in fields]
            wanted = [names[column] for column in columns(str(path), outer, names)]
            batches = table.iter_batches(256, columns=list(dict.fromkeys(wanted)), use_threads=False)
            yield from enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1)
        except (arrow.ArrowException, UnicodeError) as error:
            raise Error(f"{path} is not a readable Parquet file: {first_line(error)}") from error

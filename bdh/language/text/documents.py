"""Files as a stream of text: a plain file is one document, and so is each record."""

import io
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from bdh.errors import Error
from bdh.language.text import chats
from bdh.language.text.config import DatasetConfig
from bdh.language.text.decoding import open_text
from bdh.language.text.records import MAX_RECORD, read_rows

logger = logging.getLogger(__name__)

Piece = tuple[str, int]  # text, and the sum of the flags that hold for it
FIRST, ANSWER, END = 1, 2, 4  # a document starts with it; it is an answer; the end token follows it

_PIECE = 1 << 16  # characters
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_SLOT = re.compile(r"\{\{|\}\}|\{([^{}\"]+)\}")
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def format_of(path: Path, config: DatasetConfig) -> str:
    return config.format or _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")


def text_pieces(text: str) -> Iterator[Piece]:
    return _cut(io.StringIO(text.removeprefix("\ufeff"), newline=None))


def file_pieces(paths: Sequence[Path], config: DatasetConfig) -> Iterator[Piece]:
    """The text of one split. `max_records` counts over all of its files."""
    if config.has_answers:
        documents = itertools.chain.from_iterable(_answered(path, config) for path in paths)
        return itertools.chain.from_iterable(itertools.islice(documents, config.max_records))
    return _with_ends(_running_text(paths, config)) if config.end_token else _running_text(paths, config)


def _with_ends(pieces: Iterator[Piece]) -> Iterator[Piece]:
    for (text, flags), (_, following) in itertools.pairwise(itertools.chain(pieces, [("", FIRST)])):
        yield text, flags | END * (following & FIRST)


def _answered(path: Path, config: DatasetConfig) -> Iterator[list[Piece]]:
    """A document for each record that has an answer."""
    (fields, render), format, unanswered = _renderer(config), format_of(path, config), 0
    if format == "text":
        raise Error(f"{path} is plain text, which has no fields for answers or chats; give records, or dataset.format")
    wanted = [config.chat_field] if config.chat_field else [*fields, str(config.answer_field)]
    if not config.chat_field and config.answer_field in fields:
        raise Error(f"the prompt holds dataset.answer_field ({config.answer_field}); it follows the prompt by itself")
    for number, values in read_rows(path, format, config.encoding, wanted):
        try:
            if config.chat_field:
                turns = chats.turns(values[0])
            else:
                *prompt, answer = map(_as_text, values)
                turns = [(render(prompt) + config.field_separator * (config.template is None), answer)]
            "".join(itertools.chain(*turns)).encode()
        except ValueError as error:
            raise _unusable(path, format, number, error) from error
        if any(answer for _, answer in turns):
            pieces = [piece for prompt, answer in turns for piece in ((prompt, 0), (answer, ANSWER | END))]
            yield [(pieces[0][0] or "\n", FIRST), *pieces[1:]]
        else:
            unanswered += 1
    if unanswered:
        logger.warning("%s: skipped %d records without an answer", path, unanswered)


def _unusable(path: Path, format: str, number: int, error: ValueError) -> Error:
    place = f"{'row' if format == 'parquet' else 'line'} {number}"
    return Error(f"{path}, {place}: the record is not usable text ({error}); mend or remove it")


def _running_text(paths: Sequence[Path], config: DatasetConfig) -> Iterator[Piece]:
    left = config.max_records
    for path in paths:
        if left == 0:
            return
        if format_of(path, config) != "text":
            records = _records(path, config)
        elif left is None and config.template is None:
            with open_text(path, config.encoding) as file:
                yield from _cut(file)
            continue
        else:
            records = _text_lines(path, config)
        for piece in itertools.islice(records, left):
            left = left and left - 1
            yield from [piece] if len(piece[0]) <= _PIECE else _cut(io.StringIO(piece[0], newline="\n"))


def _cut(file: IO[str]) -> Iterator[Piece]:
    """One document in pieces. They end where a word does, so that a subword tokenizer sees no seam."""
    rest, first = "", True
    while block := file.read(_PIECE):
        text = rest + block
        word = _LAST_WORD_END.match(text, max(0, len(text) - 4096))
        end = word.end() if word else len(text)
        yield text[:end], first
        rest, first = text[end:], False
    if rest:
        yield rest, False


def _renderer(config: DatasetConfig) -> tuple[Sequence[str], Callable[[Sequence[str]], str]]:
    """The fields that a record needs, and the function from their values to its text."""
    if config.template is None:
        return config.text_fields or ("text",), config.field_separator.join
    template = config.template
    fields = list(dict.fromkeys(slot[1].strip() for slot in _SLOT.finditer(template) if slot[1]))
    if not fields:
        raise Error(f"dataset.template {template!r} has no {{field}} slot")

    def render(values: Sequence[str]) -> str:  # one pass, so braces inside a value stay text
        return _SLOT.sub(lambda slot: values[fields.index(slot[1].strip())] if slot[1] else slot[0][0], template)

    return fields, render


def _text_lines(path: Path, config: DatasetConfig) -> Iterator[Piece]:
    """Under a cap or a template, the lines of a plain file are its records, with the one field `text`."""
    fields, render = _renderer(config)
    if config.template is not None and list(fields) != ["text"]:
        raise Error(f"{path} is plain text, whose only field is 'text', but dataset.template asks for {fields}")
    with open_text(path, config.encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD), "")):
            if config.template is None:
                yield line, number == 0
            elif not line.isspace():
                yield render([line.removesuffix("\n")]) + "\n", True


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str).strip('"')


def _records(path: Path, config: DatasetConfig) -> Iterator[Piece]:
    fields, render = _renderer(config)
    format = format_of(path, config)
    empty = partial = 0
    try:
        for number, values in read_rows(path, format, config.encoding, fields):
            try:
                texts = [_as_text(value) for value in values]
                text = render(texts)
                if not text.isascii():  # JSON can spell half of a surrogate pair
                    text.encode("utf-8", "surrogateescape" if config.encoding == "raw" else "strict")
                if len(text) > MAX_RECORD:
                    raise ValueError(f"it is longer than the limit of {MAX_RECORD:,} characters")
            except ValueError as error:
                raise _unusable(path, format, number, error) from error
            if any(texts):
                partial += None in values
                yield text + "\n", True
            else:
                empty += 1
    finally:
        if empty:
            logger.warning("%s: skipped %d records whose fields are all null or empty", path, empty)
        if partial:
            logger.warning("%s: %d records have a null field, which counts as empty text", path, partial)

"""Files as a stream of text: a plain file is one document, and so is each record."""

import io
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bdh.errors import Error
from bdh.language.text import chats, token_files
from bdh.language.text.config import DatasetConfig
from bdh.language.text.records import MAX_RECORD, read_rows
from bdh.language.text.repeats import Tally
from bdh.runtime.encodings import BLOCK, COMPRESSED, Text, open_text

logger = logging.getLogger(__name__)

Files = Sequence[tuple[Path, str]]  # each with its format
Piece = tuple[str, int]  # text, and the sum of the flags that hold for it
FIRST, ANSWER, END = 1, 2, 4  # a document starts with it; it is an answer; the end token follows it

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_FORMATS |= {".txt": "text", ".bin": "tokens"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNESCAPED_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # the others stand for raw bytes
_SLOT = re.compile(r"\{\{|\}\}|\{([^{}\"]+)\}")
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def format_of(path: Path, config: DatasetConfig) -> str:
    """By the name that the user gave, or if that says nothing, by the name of a link's target."""

    def by_name(path: Path) -> str | None:
        return _FORMATS.get(next((s for s in path.suffixes[:-3:-1] if s.lower() not in COMPRESSED), "").lower())

    format = config.format or by_name(path) or (path.is_symlink() and by_name(path.resolve())) or "text"
    if format == "tokens" and not config.format and (config.encoding or token_files.holds_text(path)):
        return "text"
    return format


def text_pieces(text: str) -> Iterator[Piece]:
    return _cut(Text(io.StringIO(text.removeprefix("\ufeff"), newline="\n")))


def counted(pieces: Iterable[Piece], sizes: list[int]) -> Iterator[Piece]:
    """Appends the number of their characters to `sizes`."""
    sizes.append(0)
    for piece in pieces:
        sizes[-1] += len(piece[0])
        yield piece


def file_pieces(paths: Sequence[Path], config: DatasetConfig, tally: Tally) -> Iterator[Piece]:
    """The text of one split. `max_records` counts over all of its files."""
    files = [(path, format_of(path, config)) for path in paths]
    for path, format in files:
        if format == "tokens":
            raise token_files.uncovered(path, "which go with neither text files nor a vocabulary that is to be learned")
    if config.has_answers:
        return _answered_text(files, config, tally)
    text = _running_text(files, config, tally)
    return _with_ends(text) if config.end_token else text


def _answered_text(files: Files, config: DatasetConfig, tally: Tally) -> Iterator[Piece]:
    left, sizes = config.max_records, tally.sizes
    for path, format in files:
        sizes.append(0)
        for document in itertools.islice(_answered(path, format, files, config), left):
            whole = "".join([text for text, _ in document])
            left, sizes[-1] = left and left - 1, sizes[-1] + len(whole)
            if tally.keeps(whole):
                yield from document


def _with_ends(pieces: Iterator[Piece]) -> Iterator[Piece]:
    for (text, flags), (_, following) in itertools.pairwise(itertools.chain(pieces, [("", FIRST)])):
        yield text, flags | END * (following & FIRST)


def _answered(path: Path, format: str, files: Files, config: DatasetConfig) -> Iterator[list[Piece]]:
    """A document for each record that has an answer."""
    (fields, render), unanswered, partial, mended = _renderer(config), 0, 0, 0
    if format == "text":
        raise Error(f"{path} is plain text, which has no fields for answers or chats; give records, or dataset.format")
    wanted = [config.chat_field] if config.chat_field else [*fields, str(config.answer_field)]
    if not config.chat_field and config.answer_field in fields:
        raise Error(f"the prompt holds dataset.answer_field ({config.answer_field}); it follows the prompt by itself")
    for number, values in read_rows(path, format, config.encoding, wanted, files):
        try:
            if config.chat_field:
                turns = chats.turns(values[0])
            else:
                *prompt, answer = map(_as_text, values)
                turns = [(render(prompt) + config.field_separator * (config.template is None), answer)]
            mended += sum(len(_SURROGATE.findall(text)) for text in itertools.chain(*turns))
            turns = [(_SURROGATE.sub("\ufffd", prompt), _SURROGATE.sub("\ufffd", answer)) for prompt, answer in turns]
        except ValueError as error:
            raise _unusable(path, format, number, error) from error
        if any(answer for _, answer in turns):
            partial += None in values
            pieces = [piece for prompt, answer in turns for piece in ((prompt, 0), (answer, ANSWER | END))]
            yield [(pieces[0][0] or "\n", FIRST), *pieces[1:]]
        else:
            unanswered += 1
    if unanswered:
        logger.warning("%s: skipped %d records without an answer", path, unanswered)
    _warn_of_repairs(path, partial, mended)


def _warn_of_repairs(path: Path, partial: int, halves: int) -> None:
    if partial:
        logger.warning("%s: %d records have a null or missing field, which counts as empty text", path, partial)
    if halves:  # JSON can spell half of a surrogate pair
        logger.warning("%s: %d halves of characters, such as an emoji that was cut, became U+FFFD", path, halves)


def _unusable(path: Path, format: str, number: int, error: ValueError) -> Error:
    place = f"{'row' if format == 'parquet' else 'line'} {number}"
    return Error(f"{path}, {place}: the record is not usable text ({error}); mend or remove it")


def _running_text(files: Files, config: DatasetConfig, tally: Tally) -> Iterator[Piece]:
    """A file that lacks its last line break gets one before the next, unless an end token will part them."""
    left, last = config.max_records, "\n"
    for path, format in files:
        if left == 0:
            return
        if format != "text":
            pieces = _records(path, format, files, config)
        else:
            pieces = _whole(path, config) if left is None and config.template is None else _text_lines(path, config)
        has_records = format != "text" or config.template is not None
        for index, (text, flags) in enumerate(counted(itertools.islice(pieces, left), tally.sizes)):
            if not (index or last.endswith("\n") or config.end_token or config.encoding == "raw"):
                yield "\n", 0
            left, last = left and left - 1, text
            if has_records and not tally.keeps(text):
                continue
            if len(text) <= 2 * BLOCK:
                yield text, flags
            else:
                yield from _cut(Text(io.StringIO(text, newline="\n"), raw=True))


def _whole(path: Path, config: DatasetConfig) -> Iterator[Piece]:
    with open_text(path, config.encoding) as file:
        yield from _cut(file)


def _cut(file: Text) -> Iterator[Piece]:
    """One document in pieces. They end where a word does, so that a subword tokenizer sees no seam."""
    rest, first = "", True
    while block := file.read():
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
        for number, line in enumerate(file.lines(MAX_RECORD)):
            if config.template is None:
                yield line, number == 0
            elif not line.isspace():
                yield render([line.removesuffix("\n")]) + "\n", True


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if chats.is_chat(value):
        return chats.as_lines(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str).strip('"')


def _records(path: Path, format: str, files: Files, config: DatasetConfig) -> Iterator[Piece]:
    (fields, render), halves = _renderer(config), _UNESCAPED_SURROGATE if config.encoding == "raw" else _SURROGATE
    empty = partial = mended = 0
    try:
        for number, values in read_rows(path, format, config.encoding, fields, files):
            try:
                texts = [_as_text(value) for value in values]
                text = render(texts)
                if not text.isascii():
                    text, count = halves.subn("\ufffd", text)
                    mended += count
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
        _warn_of_repairs(path, partial, mended)
        if empty:
            logger.warning("%s: skipped %d records whose fields are all null, missing or empty", path, empty)

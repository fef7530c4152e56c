"""The `dataset` table of a language run."""

import codecs
import dataclasses
import re
from collections.abc import Iterator
from typing import Literal

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Options, Unused, build, in_effect, option, same_option, table
from bdh.config.options import as_mapping
from bdh.config.values import Name
from bdh.errors import Error
from bdh.language.tokenizers import TokenizerConfig
from bdh.logs import log_once
from bdh.training.lineage import Lineage

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "tokens"]

_HUB = ("hugging_face", "deep_math", "tiny_chat", "webscale_rl", "poetry_foundation")
_RECORDS = ("files", *_HUB)
_LINES = ("parallel", *_RECORDS)
_SYNTHETIC = ("recall", "selective_copy", "induction", "running_sum")
_TEXTS = ("python_stdlib", "shakespeare", "text", *_LINES)


@dataclasses.dataclass(frozen=True)
class DatasetConfig(Options):
    prefix = "dataset."

    type: Literal[
        "python_stdlib",
        "shakespeare",
        "files",
        "text",
        "parallel",
        "hugging_face",
        "deep_math",
        "tiny_chat",
        "webscale_rl",
        "poetry_foundation",
        "mixture",
        "recall",
        "selective_copy",
        "induction",
        "running_sum",
    ] = option("python_stdlib", "Where the text comes from. The last four are generated tasks.")
    cache_dir: str | None = option(None, "For downloads and tokens; $BDH_CACHE_DIR or ~/.cache/bdh by default.")
    train_split_ratio: float = option(
        0.9,
        "Without validation files, the text beyond this share validates.",
        Check(lambda x: 0 < x < 1, "in (0, 1)"),
        only=_TEXTS,
    )
    path: str | None = option(
        None, "A file, a folder or a glob; for parallel, a name with {language} in it.", only=("files", "parallel")
    )
    languages: tuple[Name, ...] = option((), "The first is translated to and from the others.", only=("parallel",))
    text: str | None = option(None, "The text itself.", only=("text",))
    url: str | None = option(None, "Where input.txt comes from; karpathy/char-rnn by default.", only=("shakespeare",))
    repo_id: str | None = option(None, "A data set on the Hugging Face hub.", only=("hugging_face",))
    revision: str | None = option(None, "A branch, tag or commit.", only=_HUB)
    train_files: tuple[str, ...] | None = option(
        None, "Names or globs in the repository; train.jsonl by default.", only=("hugging_face",)
    )
    validation_files: tuple[str, ...] = option((), "Names or globs of files that validate.", only=_LINES)
    format: Format | None = option(None, "By default, each file's extension decides.", only=("files", "hugging_face"))
    encoding: str | None = option(
        None,
        "UTF-8, or what a byte order mark says, by default. raw keeps every byte.",
        only=("shakespeare", *_LINES),
    )
    text_fields: tuple[Name, ...] | None = option(
        None, "The fields that make a record's text; text by default.", only=_RECORDS
    )
    field_separator: str = option("\n", "Goes between those fields.", only=_RECORDS)
    template: str | None = option(None, "A record's text with {field} slots, in place of text_fields.", only=_RECORDS)
    max_records: int | None = option(
        None,
        "Caps each split's records; in plain text, its lines. A generated task validates on this many, or 512.",
        POSITIVE,
        only=(*_LINES, *_SYNTHETIC),
    )
    target_language: str | None = option(None, "Translate only into this one of the languages.", only=("parallel",))
    answers_only: bool = option(
        False, "Rows hold whole documents, and the loss counts only their translations.", only=("parallel",)
    )
    answer_field: str | None = option(
        None, "The loss counts only this field, which follows the record's text as a prompt.", only=_RECORDS
    )
    chat_field: str | None = option(
        None, "A list of messages with role and content; the loss counts only the assistant's.", only=_RECORDS
    )
    end_token: bool = option(
        False, "Ends each file or record with a token that sampling stops at, as answers and chats do.", only=_RECORDS
    )
    symbols: int | None = option(
        None,
        "How many there are: by default 256 for recall, 2 for running_sum, and else 16.",
        Check(lambda x: 2 <= x <= 32768, "from 2 to 32,768"),
        only=_SYNTHETIC,
    )
    pairs: tuple[int, ...] = option((8,), "In an example; of several, each draws one.", POSITIVE, only=("recall",))
    distance: int | None = option(
        None, "Blanks before the first query; by default queries are scattered.", NON_NEGATIVE, only=("recall",)
    )
    copied: int = option(8, "Symbols to copy.", POSITIVE, only=("selective_copy",))
    parts: dict[str, object] = option(
        {},
        "By name: a data set's table, with its share of the tokens as weight.",
        only=("mixture",),
        each=lambda: PartConfig,
    )
    tokenizer: TokenizerConfig = table(TokenizerConfig)
    lineage: Lineage = dataclasses.field(default_factory=Lineage, compare=False)  # of the weights that it meets
    whole: bool = False  # whether it was given to be scored, so that all of it validates

    @property
    def is_synthetic(self) -> bool:
        return self.type in _SYNTHETIC

    @property
    def has_answers(self) -> bool:
        own = self.answers_only or bool(self.answer_field or self.chat_field)
        return own or any(part.has_answers for part in self.each_part().values())

    @property
    def marks_ends(self) -> bool:
        own = self.end_token or bool(self.answer_field or self.chat_field)
        return own or any(part.marks_ends for part in self.each_part().values())

    def each_part(self) -> dict[str, "PartConfig"]:
        """In the order of their names, each with what all share."""
        parts = {}
        for name, own in sorted(self.parts.items()):
            if not re.fullmatch(r"\w[\w-]*", name):
                raise Error(f"dataset.parts: {name!r} must be made of letters, digits, _ and -")
            try:
                if own is not None:
                    parts[name] = self._part(own)
            except Error as error:
                raise Error(f"dataset.parts.{name}: {error}") from error
        return parts

    def _part(self, own: object) -> "PartConfig":
        part = in_effect(build(PartConfig, own))
        stated = (as_mapping(own) or {}).get("tokenizer", {})
        if any(value != getattr(self.tokenizer, key) for key, value in stated.items()):
            raise Error("all parts have one tokenizer, which dataset.tokenizer sets")
        return dataclasses.replace(
            part, tokenizer=self.tokenizer, cache_dir=part.cache_dir or self.cache_dir, lineage=self.lineage
        )

    def unused(self) -> Iterator[Unused]:
        if self.is_synthetic:
            yield "tokenizer", f"dataset.type={self.type} has its own symbols"
        if self.validation_files:
            yield "train_split_ratio", "dataset.validation_files validate"

    def validate(self) -> None:
        if self.chat_field and (self.answer_field or self.template or self.text_fields):
            raise Error("dataset.chat_field gives the whole text; unset dataset.answer_field, template and text_fields")
        if self.marks_ends and self.encoding == "raw":
            raise Error("dataset.encoding=raw may use every byte, which leaves none for an end token")
        for key, text in {"template": self.template or "", "field_separator": self.field_separator}.items():
            if (escape := re.search(r"\\[nt]", text)) and "\n" not in text:
                log_once(
                    f"dataset.{key} has {escape[0]} as a backslash and a letter. For a line break or a tab, "
                    "quote the value as $'…' in the shell, or write it in a config file"
                )
        if self.type == "mixture" and not any(part.weight for part in self.each_part().values()):
            raise Error("dataset.type=mixture needs a part with a weight above 0, as in dataset.parts.NAME.weight=1")
        if not self.pairs:
            raise Error("dataset.pairs needs at least one number")
        required = {"files": "path", "parallel": "path", "text": "text", "hugging_face": "repo_id"}.get(self.type)
        if required and not getattr(self, required):
            raise Error(f"dataset.{required} is required when dataset.type is {self.type}")
        if self.type == "parallel":
            if not 2 <= len(self.languages) == len(set(self.languages)):
                raise Error("dataset.languages must name two or more different languages, such as en,de")
            if not all("{language}" in name for name in (self.path or "", *self.validation_files)):
                raise Error("dataset.path and dataset.validation_files need a {language} slot, as in train.{language}")
            if self.target_language not in (None, *self.languages):
                raise Error(f"dataset.target_language must be one of {', '.join(self.languages)}")
        if self.encoding == "raw":
            if self.tokenizer.type != "byte":
                raise Error("dataset.encoding=raw keeps bytes, so it needs dataset.tokenizer.type=byte")
        elif self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise Error(f"dataset.encoding {self.encoding!r} is unknown; try utf-8, latin-1 or raw") from None


@dataclasses.dataclass(frozen=True)
class PartConfig(DatasetConfig):
    """One of a mixture's `parts`."""

    type: Literal[*_TEXTS] = same_option(DatasetConfig, "type", default="files")  # type: ignore[valid-type]
    weight: float = option(1.0, "Its share of the tokens, beside the other parts' weights.", NON_NEGATIVE)

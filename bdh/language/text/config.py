"""The `dataset` table of a language run."""

import codecs
import dataclasses
from typing import Literal

from bdh.config import POSITIVE, Check, Options, option, table
from bdh.errors import Error
from bdh.language.tokenizers import TokenizerConfig

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]

_HUB = ("hugging_face", "deep_math", "tiny_chat", "webscale_rl", "poetry_foundation")
_RECORDS = ("files", *_HUB)
_LINES = ("parallel", *_RECORDS)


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
    ] = option("python_stdlib", "Where the text comes from.")
    cache_dir: str | None = option(None, "For downloads and tokens; $BDH_CACHE_DIR or ~/.cache/bdh by default.")
    train_split_ratio: float = option(
        0.9, "Without validation files, the tokens beyond this share validate.", Check(lambda x: 0 < x < 1, "in (0, 1)")
    )
    path: str | None = option(
        None, "A file, a folder or a glob; for parallel, a name with {language} in it.", only=("files", "parallel")
    )
    languages: tuple[str, ...] = option((), "The first is translated to and from the others.", only=("parallel",))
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
    text_fields: tuple[str, ...] | None = option(
        None, "The fields that make a record's text; text by default.", only=_RECORDS
    )
    field_separator: str = option("\n", "Goes between those fields.", only=_RECORDS)
    template: str | None = option(None, "A record's text with {field} slots, in place of text_fields.", only=_RECORDS)
    max_records: int | None = option(
        None, "Caps each split's records; in plain text, its lines.", POSITIVE, only=_LINES
    )
    tokenizer: TokenizerConfig = table(TokenizerConfig)

    def validate(self) -> None:
        required = {"files": "path", "parallel": "path", "text": "text", "hugging_face": "repo_id"}.get(self.type)
        if required and not getattr(self, required):
            raise Error(f"dataset.{required} is required when dataset.type is {self.type}")
        if self.type == "parallel":
            if not 2 <= len(self.languages) == len(set(self.languages)):
                raise Error("dataset.languages must name two or more different languages, such as en,de")
            if not all("{language}" in name for name in (self.path or "", *self.validation_files)):
                raise Error("dataset.path and dataset.validation_files need a {language} slot, as in train.{language}")
        if self.encoding == "raw":
            if self.tokenizer.type != "byte":
                raise Error("dataset.encoding=raw keeps bytes, so it needs dataset.tokenizer.type=byte")
        elif self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise Error(f"dataset.encoding {self.encoding!r} is unknown; try utf-8, latin-1 or raw") from None

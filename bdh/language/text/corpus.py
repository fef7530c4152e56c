"""Tokenizing a source once, streaming, into memory-mapped files."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt

from bdh.config import to_dict
from bdh.errors import Error
from bdh.json_types import Json
from bdh.language.text import documents, parallel, sources, subwords, token_files
from bdh.language.text.config import DatasetConfig
from bdh.language.text.documents import ANSWER, END, FIRST, Piece
from bdh.language.tokenizers import CharTokenizer, Tokenizer, make_tokenizer, read_tokenizer
from bdh.runtime.cache import cache_entry, cache_folder, digest, stamp
from bdh.runtime.files import write_atomically

logger = logging.getLogger(__name__)

_VERSION = 3  # of the cache; raise it when the same source would give other files
_CONTENTS = ("tokens.bin", "starts.bin", "answers.bin", "vocab.json", "corpus.json")
_BATCH = 1 << 20  # characters tokenized at once


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: UInt[np.ndarray, " train"]  # token ids
    valid: UInt[np.ndarray, " valid"]
    starts: Int[np.ndarray, " documents"]  # sorted offsets, counted from the start of `train`
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens, the split and the vocabulary
    answers: Int[np.ndarray, "answers 2"] = dataclasses.field(default_factory=lambda: np.zeros((0, 2), int))  # spans

    def __str__(self) -> str:
        sizes = f"{len(self.train):,} training and {len(self.valid):,} validation tokens"
        return f"{sizes}, with a vocabulary of {self.tokenizer.vocab_size:,}"


class _TooNarrow(Exception):
    """A growing vocabulary has outgrown 16 bits."""


def vocabulary_path(config: DatasetConfig) -> Path | None:
    name = config.tokenizer.vocab_path
    return cache_folder(config.cache_dir) / Path(name).expanduser() if name else None


def prepare(config: DatasetConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus, from the cache if its source is unchanged. `tokenizer` overrides the configured one."""
    source, pinned = sources.locate(config), vocabulary_path(config)
    tokenizer = tokenizer or make_tokenizer(config.tokenizer, pinned) or _learn_subwords(source, pinned)
    growing = isinstance(tokenizer, CharTokenizer) and tokenizer.growing
    family, version = _cache_names(source, tokenizer.to_json(), growing)
    with cache_entry(family, version, _CONTENTS) as draft:
        if draft is not None:
            logger.info(
                "Tokenizing %s", f"{len(source.train + source.validation)} file(s)" if source.train else "the text"
            )
            size = 1 << 16 if growing else tokenizer.vocab_size
            try:
                _write(draft, source, tokenizer, np.min_scalar_type(size - 1))
            except _TooNarrow:
                _write(draft, source, tokenizer, np.dtype(np.uint32))
    folder = family / version
    if growing:
        tokenizer = read_tokenizer(folder / "vocab.json")
        if pinned:
            write_atomically(pinned, tokenizer.to_json())
    return _open(folder, tokenizer, config.train_split_ratio)


def _cache_names(source: sources.Source, *settings: Json) -> tuple[Path, str]:
    """The family and the version of what is made from this source with these settings."""
    reading = {**to_dict(source.config), "tokenizer": None, "cache_dir": None, "train_split_ratio": None}
    family = cache_folder(source.config.cache_dir) / "tokens" / digest([_VERSION, reading, source.train[:1], *settings])
    try:
        return family, stamp(source.train + source.validation)
    except OSError as error:
        raise Error(f"{error.filename} cannot be read: {error.strerror}") from error


def _pieces(source: sources.Source, paths: list[Path]) -> Iterator[Piece]:
    config = source.config
    if config.text:
        return documents.text_pieces(config.text)
    return (parallel.pieces if config.type == "parallel" else documents.file_pieces)(paths, config)


def _learn_subwords(source: sources.Source, pinned: Path | None) -> Tokenizer:
    """From the training text alone, which without validation files is the first share of the characters."""
    config = source.config
    share, vocab_size = 1 if source.validation else config.train_split_ratio, config.tokenizer.vocab_size
    family, version = _cache_names(source, "subword", share, vocab_size)
    with cache_entry(family, version, ["vocab.json"]) as draft:
        if draft is not None:
            logger.info("Learning %d subwords", vocab_size)
            size = int(share * sum(len(text) for text, _ in _pieces(source, source.train)))
            texts = (text for text, _ in _pieces(source, source.train))
            (draft / "vocab.json").write_text(subwords.learn(texts, size, vocab_size, parallel.tags(config)).to_json())
    tokenizer = read_tokenizer(family / version / "vocab.json")
    if pinned:
        write_atomically(pinned, tokenizer.to_json())
    return tokenizer


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    source: sources.Source, paths: list[Path], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, Sequence[int], Sequence[int]]]:
    """The ids of some pieces, with each one's length and flags."""
    config = source.config
    if paths and all(documents.format_of(path, config) == "tokens" for path in paths):
        if config.marks_ends or config.template or config.text_fields or config.max_records:
            raise Error(f"{paths[0]} holds token ids, which have no records; unset the dataset options for those")
        for path in paths:
            for index, ids in enumerate(token_files.blocks(path, tokenizer)):
                yield ids, [len(ids)], [FIRST * (index == 0)]
        return
    for batch in _batches(_pieces(source, paths)):
        texts, flags = zip(*batch, strict=True)
        try:
            yield *tokenizer.encode_pieces(texts), flags
        except UnicodeError as error:
            raise Error(f"dataset.text is not valid Unicode: {error}") from error


def _write(folder: Path, source: sources.Source, tokenizer: Tokenizer, dtype: np.dtype) -> None:
    splits = [_encoded(source, paths, tokenizer) for paths in (source.train, *filter(None, [source.validation]))]
    content, ends, total = hashlib.blake2b(digest_size=16), [], 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "starts.bin").open("wb") as starts,
        (folder / "answers.bin").open("wb") as answers,
    ):
        for split in splits:
            for ids, lengths, flags in split:
                if source.config.marks_ends:
                    ended = np.bitwise_and(flags, END) > 0
                    ids = np.insert(ids.astype(np.int32), np.cumsum(lengths)[ended], tokenizer.end_token())
                    lengths = (lengths + ended).tolist()
                if tokenizer.vocab_size - 1 > np.iinfo(dtype).max:
                    raise _TooNarrow
                data = ids.astype(dtype, copy=False).data
                tokens.write(data)
                content.update(data)
                stops = total + np.cumsum(lengths, dtype=np.int64)
                spans = np.stack([stops - lengths, stops], 1)
                starts.write(spans[np.bitwise_and(flags, FIRST) > 0, 0].tobytes())
                answered = spans[np.bitwise_and(flags, ANSWER) > 0].tobytes()
                answers.write(answered)
                content.update(answered)
                total += len(ids)
            ends.append(total)
    if not ends[0]:
        raise Error(f"the dataset holds no text ({', '.join(map(str, source.train[:3]))})")
    (folder / "vocab.json").write_bytes(tokenizer.to_json().encode())
    (folder / "corpus.json").write_text(json.dumps({"dtype": dtype.str, "ends": ends, "content": content.hexdigest()}))


def _open(folder: Path, tokenizer: Tokenizer, train_split_ratio: float) -> Corpus:
    notes: dict[str, Json] = json.loads((folder / "corpus.json").read_bytes())
    tokens = np.asarray(np.memmap(folder / "tokens.bin", notes["dtype"], "r"))
    cut = notes["ends"][0] if len(notes["ends"]) > 1 else int(len(tokens) * train_split_ratio)
    starts = np.asarray(np.memmap(folder / "starts.bin", np.int64, "r"))
    answers = np.fromfile(folder / "answers.bin", np.int64).reshape(-1, 2)
    if len(answers) and len(notes["ends"]) == 1:  # no document lies on both sides
        cut = int(starts[np.searchsorted(starts, cut, "right") - 1])
    fingerprint = digest([notes["content"], cut, tokenizer.to_json()])
    return Corpus(tokens[:cut], tokens[cut:], starts, tokenizer, fingerprint, answers)


def build_vocabulary(config: DatasetConfig) -> tuple[Path, Tokenizer]:
    """Writes the vocabulary to `vocab_path`, or else under `cache_dir`, and never over another one."""
    if config.is_synthetic:
        raise Error(f"dataset.type={config.type} has its own symbols, and no vocabulary to build")
    tokenizer = prepare(config).tokenizer
    text = tokenizer.to_json()
    path = vocabulary_path(config) or cache_folder(config.cache_dir) / "vocab.json"
    if path.exists() and read_tokenizer(path).to_json() != text:
        path = path.with_stem(f"{path.stem}-{digest(text)[:8]}")
    if not path.exists():
        write_atomically(path, text)
    return path, tokenizer

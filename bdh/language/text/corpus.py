"""A source's tokens, memory-mapped from the cache, and split into training and validation."""

import bisect
import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt

from bdh.config import to_dict
from bdh.errors import Error
from bdh.json_types import Json
from bdh.language.text import copies, parallel, repeats, sources, subwords, writing
from bdh.language.text.config import DatasetConfig
from bdh.language.tokenizers import ByteTokenizer, CharTokenizer, Tokenizer, make_tokenizer, read_tokenizer
from bdh.runtime.cache import cache_entry, cache_folder, digest, stamp
from bdh.runtime.files import write_atomically
from bdh.runtime.listing import some
from bdh.training.lineage import Extent

logger = logging.getLogger(__name__)

_VERSION = 5  # of the cache; raise it when the same source would give other files


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: UInt[np.ndarray, " train"]  # token ids
    valid: UInt[np.ndarray, " valid"]
    starts: Int[np.ndarray, " documents"]  # sorted offsets, counted from the start of `train`
    tokenizer: Tokenizer
    content: Sequence[str | int]  # a hash of the tokens, and where they are split
    answers: Int[np.ndarray, "answers 2"] = dataclasses.field(default_factory=lambda: np.zeros((0, 2), int))  # spans
    extents: Sequence[Extent] = ()
    whole: bool = False  # whether all of it validates

    @property
    def fingerprint(self) -> str:
        return digest([*self.content, self.tokenizer.to_json()])

    @property
    def sizes(self) -> str:
        return f"{len(self.train):,} training and {len(self.valid):,} validation tokens"

    def __str__(self) -> str:
        return f"{self.sizes}, with a vocabulary of {self.tokenizer.vocab_size:,}"

    @property
    def held_out(self) -> str:
        """What validates, in words."""
        return some(
            [
                f"the last {1 - each.trained / each.size:.0%} of " * (each.trained > 0) + each.name
                for each in self.extents
                if each.trained < each.size
            ]
        )


def vocabulary_path(config: DatasetConfig) -> Path | None:
    name = config.tokenizer.vocab_path
    return cache_folder(config.cache_dir) / Path(name).expanduser() if name else None


def prepare(config: DatasetConfig, inherited: Tokenizer | None = None, grow: bool = True) -> Corpus:
    """The corpus, from the cache if its source is unchanged.

    An `inherited` tokenizer overrides the configured one. With `grow`, new characters join a char vocabulary.
    """
    pinned, source = None if inherited else vocabulary_path(config), sources.locate(config)
    known, attempt = inherited or make_tokenizer(config.tokenizer, pinned), 0
    while True:
        corpus, folder = _tokenized(source, known or _learn_subwords([(source, 1.0)], attempt), grow, attempt)
        if config.lineage.rules == 1 or not (fewer := copies.apart(source, corpus.extents) or _apart(source, folder)):
            break
        source, attempt = fewer, attempt + 1
    if pinned and not pinned.exists():
        write_atomically(pinned, corpus.tokenizer.to_json())
    return corpus


def prepare_parts(config: DatasetConfig, inherited: Tokenizer | None = None, grow: bool = True) -> dict[str, Corpus]:
    """A mixture's corpora, with one tokenizer. Characters join it part by part, and subwords are learned by weight."""
    parts, pinned, corpora = config.each_part(), None if inherited else vocabulary_path(config), {}
    tokenizer = inherited or make_tokenizer(config.tokenizer, pinned)
    for name, part in parts.items():
        try:
            tokenizer = tokenizer or _learn_subwords(
                [(sources.locate(p), p.weight) for p in parts.values() if p.weight]
            )
            corpora[name] = prepare(part, tokenizer, grow)
        except Error as error:
            raise Error(f"dataset.parts{f'.{name}' if tokenizer else ''}: {error}") from error
        tokenizer = corpora[name].tokenizer
    assert tokenizer is not None
    if pinned and not pinned.exists():
        write_atomically(pinned, tokenizer.to_json())
    return {name: dataclasses.replace(corpus, tokenizer=tokenizer) for name, corpus in corpora.items()}


def _apart(source: sources.Source, folder: Path) -> sources.Source | None:
    """The source without the records that would be on both sides; None if it has none."""
    twins, notes = np.fromfile(folder / "twins.bin", np.int64).reshape(-1, 3), _notes(folder)
    cut = int(sum(notes["files"][0][-1][1:]) * _training_share(source))
    skipped = repeats.to_skip(twins, cut, notes["records"], named=bool(source.validation))
    return source._replace(skipped=skipped) if skipped else None


def _notes(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "corpus.json").read_bytes())


def _training_share(source: sources.Source) -> float:
    return 0 if source.config.whole else 1 if source.validation else source.config.train_split_ratio


def _tokenized(source: sources.Source, tokenizer: Tokenizer, grow: bool, attempt: int) -> tuple[Corpus, Path]:
    config = source.config
    chars, lossy = isinstance(tokenizer, CharTokenizer), config.lineage.rules == 1
    growing = isinstance(tokenizer, CharTokenizer) and (tokenizer.is_empty or (grow and not lossy))
    by_characters = not (lossy or source.validation or config.whole or config.encoding == "raw")
    by_characters = by_characters and not chars and not writing.holds_ids(source, source.train)
    seam = config.train_split_ratio if by_characters and not isinstance(tokenizer, ByteTokenizer) else None
    family, version = _cache_names(source, tokenizer.to_json(), growing, seam, attempt)
    with cache_entry(family, version, writing.CONTENTS) as draft:
        if draft is not None:
            logger.info(
                "Tokenizing %s", f"{len(source.train + source.validation)} file(s)" if source.train else "the text"
            )
            size = max(tokenizer.vocab_size, 1 << 16 if growing or (chars and not lossy) else 0)
            try:
                writing.write(draft, source, tokenizer.reader(growing, lossy), np.min_scalar_type(size - 1), seam)
            except writing.TooNarrow:
                writing.write(draft, source, tokenizer.reader(growing, lossy), np.dtype(np.uint32), seam)
    folder = family / version
    tokenizer = read_tokenizer(folder / "vocab.json") if growing else tokenizer
    return _open(folder, source, tokenizer, by_characters), folder


def _cache_names(source: sources.Source, *settings: Json) -> tuple[Path, str]:
    """The family and the version of what is made from this source with these settings."""
    reading = {**to_dict(source.config), "tokenizer": None, "cache_dir": None, "train_split_ratio": None}
    reading.pop("weight", None)
    reading |= {"rules": source.config.lineage.rules, "skipped": len(source.skipped)}
    family = cache_folder(source.config.cache_dir) / "tokens" / digest([_VERSION, reading, source.train[:1], *settings])
    try:
        return family, stamp(source.train + source.validation)
    except OSError as error:
        raise Error(f"{error.filename} cannot be read: {error.strerror}") from error


def _learn_subwords(weighted: Sequence[tuple[sources.Source, float]], attempt: int = 0) -> Tokenizer:
    """From the training text alone, which without validation files is the first share of the characters."""
    first, vocab_size = weighted[0][0], weighted[0][0].config.tokenizer.vocab_size
    shares = [1 if source.validation else source.config.train_split_ratio for source, _ in weighted]
    families, versions = zip(*(_cache_names(source) for source, _ in weighted), strict=True)
    weights = np.array([weight for _, weight in weighted])
    family, version = (
        _cache_names(first, digest(families), shares, weights.tolist(), vocab_size, attempt)[0],
        digest(versions),
    )
    with cache_entry(family, version, ["vocab.json"]) as draft:
        if draft is not None:
            logger.info("Learning %d subwords", vocab_size)
            tags = list(dict.fromkeys(tag for source, _ in weighted for tag in parallel.tags(source.config)))
            sizes = [
                int(share * sum(map(len, _texts(source)))) for (source, _), share in zip(weighted, shares, strict=True)
            ]
            budgets = min(sum(sizes), subwords.SAMPLE) * weights / weights.sum()
            samples = (
                subwords.sample(_texts(source), size, budget, tags)
                for (source, _), size, budget in zip(weighted, sizes, budgets, strict=True)
            )
            (draft / "vocab.json").write_text(subwords.learn(itertools.chain(*samples), vocab_size, tags).to_json())
    return read_tokenizer(family / version / "vocab.json")


def _texts(source: sources.Source) -> Iterator[str]:
    return (text for text, _ in writing.pieces(source, source.train))


def _first_byte(tokens: np.ndarray, marks: list[list[int]], ratio: float) -> int:
    """Of the character at that share of the text."""
    place = int(marks[-1][0] * ratio)
    index = bisect.bisect_right(marks, place, key=lambda mark: mark[0]) - 1
    (characters, start), (_, stop) = marks[index : index + 2]
    return start + int(np.flatnonzero(tokens[start:stop] & 0xC0 != 0x80)[place - characters])


def _open(folder: Path, source: sources.Source, tokenizer: Tokenizer, by_characters: bool) -> Corpus:
    config, notes = source.config, _notes(folder)
    tokens = np.asarray(np.memmap(folder / "tokens.bin", notes["dtype"], "r"))
    starts = np.asarray(np.memmap(folder / "starts.bin", np.int64, "r"))
    answers = np.fromfile(folder / "answers.bin", np.int64).reshape(-1, 2)
    ratio = _training_share(source)
    cut = int(notes["ends"][0] * ratio)
    if by_characters:
        cut = _first_byte(tokens, notes["marks"], ratio) if notes["seam"] is None else notes["seam"]
    if len(answers) and not source.validation:  # no document lies on both sides
        cut = int(starts[np.searchsorted(starts, cut, "right") - 1])

    extents, names = [], iter([*map(str, source.train + source.validation), "dataset.text"])
    for files, share in zip(notes["files"], (ratio, 0), strict=False):
        place, capped = int(sum(files[-1][1:]) * share), config.max_records is not None
        extents += [Extent(next(names), key, n, min(max(place - start, 0), n), capped) for key, start, n in files]
    return Corpus(
        tokens[:cut], tokens[cut:], starts, tokenizer, (notes["content"], cut), answers, extents, config.whole
    )


def build_vocabulary(config: DatasetConfig) -> tuple[Path, Tokenizer]:
    """Writes the vocabulary to `vocab_path`, or else under `cache_dir`, and never over another one."""
    if config.is_synthetic:
        raise Error(f"dataset.type={config.type} has its own symbols, and no vocabulary to build")
    tokenizer = next(iter(prepare_parts(config).values() if config.parts else [prepare(config)])).tokenizer
    text = tokenizer.to_json()
    path = vocabulary_path(config) or cache_folder(config.cache_dir) / "vocab.json"
    if path.exists() and read_tokenizer(path).to_json() != text:
        path = path.with_stem(f"{path.stem}-{digest(text)[:8]}")
    if not path.exists():
        write_atomically(path, text)
    return path, tokenizer

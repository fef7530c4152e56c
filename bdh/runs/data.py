"""Showing what a run would read, without training."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from bdh.errors import Error
from bdh.language.config import LanguageConfig
from bdh.language.mixture import Mixture
from bdh.language.synthetic import Synthetic
from bdh.language.text import corpus
from bdh.language.tokenizers import ByteTokenizer, CharTokenizer, Tokenizer, read_tokenizer
from bdh.reasoning.config import ReasoningConfig
from bdh.reasoning.data import Example, PuzzleData
from bdh.runs import origins, own_tasks
from bdh.runtime.listing import some
from bdh.training.config import RunConfig
from bdh.vision.config import VisionConfig
from bdh.vision.data import sources as image_sources
from bdh.vision.data.images import Images

_SPLITS = ("train", "valid")
_LISTED, _EXAMPLES, _BLOCK = 20, 3, 1 << 16


def _parents_tokenizer(config: LanguageConfig) -> Tokenizer | None:
    parent = origins.parent_of(config)
    return read_tokenizer(parent.path / "vocab.json") if parent else None


def _corpora(config: LanguageConfig) -> dict[str, corpus.Corpus]:
    """A mixture's by their names, or one without a name."""
    dataset, tokenizer = config.dataset, _parents_tokenizer(config)
    return corpus.prepare_parts(dataset, tokenizer) if dataset.parts else {"": corpus.prepare(dataset, tokenizer)}


def _images(config: VisionConfig) -> tuple[Sequence[str], dict[str, Images]]:
    source = image_sources.locate(origins.for_training(config)[0].dataset, config.canvas.size)
    splits = {
        "train": Images(source.train, config.training_framing, config.dataset),
        "valid": Images(source.val, config.validation_framing, config.dataset),
    }
    for name, images in splits.items():
        images.warn_of_skips(name)
    return source.names or [""], splits


def _shares(config: LanguageConfig) -> dict[str, str]:
    training = config.training
    mixture = Mixture(config.dataset, training.block_size, training.carry_state, _parents_tokenizer(config), grow=True)
    passes = mixture.passes(training.total_steps(len(mixture.epoch())) * training.batch_size)
    return {
        name: f"{share:.1%} of the tokens; the run reads it {passes[name]:,.{2 if passes[name] > 0.1 else 4}f} times"
        if share
        else "validates only"
        for name, share in mixture.shares.items()
    }


def _own_facts(config: RunConfig) -> Iterator[tuple[str, str]]:
    task = own_tasks.make(config)
    yield "train", f"{len(task.train_data()):,} examples"
    yield "valid", f"{task._held_out()[1]:,} examples"
    yield "example", str(jax.tree.map(lambda leaf: jax.typeof(np.asarray(leaf)), task.train_data()[0]))


def _text_facts(config: LanguageConfig) -> Iterator[tuple[str, str]]:
    tokenizer: Tokenizer
    if config.dataset.is_synthetic:
        rows = Synthetic(config.dataset, config.training.block_size)
        yield "train", f"{config.dataset.type} examples, made afresh"
        yield "valid", f"{len(rows.validation(1)):,} examples"
        tokenizer, examples = rows.tokenizer, [row["tokens"] for row in rows.epoch()[:_EXAMPLES]]
    else:
        corpora, examples = _corpora(config), []
        shares = _shares(config) if config.dataset.parts else {}
        for name, found in corpora.items():
            yield from [("part", f"{name}: {shares[name]}")] if name else []
            yield (
                "train",
                f"{len(found.train):,} tokens, of {some([e.name for e in found.extents if e.trained], _LISTED)}",
            )
            yield "valid", f"{len(found.valid):,} tokens, of {found.held_out}"
            starts, tokenizer = [*found.starts[: _EXAMPLES + 1], len(found.train)], found.tokenizer
            own = [found.train[start:stop][:200] for start, stop in itertools.pairwise(starts)]
            examples += own[: 1 if name else _EXAMPLES]
    spelled = [ascii(tokenizer.decode([token])) for token in range(tokenizer.vocab_size)[-_LISTED:]]
    yield "vocabulary", f"{tokenizer.vocab_size:,} tokens, the last of them {' '.join(spelled)}"
    yield from (("example", repr(tokenizer.decode(ids))) for ids in examples if len(ids))


def _image_facts(config: VisionConfig) -> Iterator[tuple[str, str]]:
    names, splits = _images(config)
    for split, images in splits.items():
        counts = [f"{names[label]} {count:,}" for label, count in sorted(collections.Counter(images.labels).items())]
        yield split, f"{len(images):,} images" + f", and {len(images.skipped):,} unreadable" * bool(images.skipped)
        yield "classes", some(counts, _LISTED) if any(names) else "none"
    for index in np.unique(np.linspace(0, len(splits["train"]) - 1, _EXAMPLES).astype(int)).tolist():
        index = int(splits["train"][index]["index"])  # of a readable one
        width, height = splits["train"].open(index).size
        yield "example", f"{splits['train'].item(index)}, {width} × {height} {names[splits['train'].labels[index]]}"


def _puzzle_facts(config: ReasoningConfig) -> Iterator[tuple[str, str]]:
    data = PuzzleData(origins.for_training(config)[0].dataset)
    yield "train", f"{len(data.epoch()):,} puzzles" if config.dataset.path else "puzzles that are made afresh"
    yield "valid", "{1:,} {2}, of {0}".format(*data.held_out)
    yield from (("example", _puzzle_line(config, example)) for example in data.epoch()[:_EXAMPLES])


def _puzzle_line(config: ReasoningConfig, example: Example) -> str:
    rules = config.dataset.rules
    text = "".join(rules.signs[cell] for cell in example["puzzle"])
    return f"{text},{rules.spell(text, example['solution'])}"


def summary(config: RunConfig) -> str:
    """What is left out is named in warnings."""
    if own_tasks.is_custom(config := own_tasks.settled(config)):
        facts = _own_facts(config)
    elif isinstance(config, ReasoningConfig):
        facts = _puzzle_facts(config)
    else:
        facts = _image_facts(config) if isinstance(config, VisionConfig) else _text_facts(config)  # type: ignore[arg-type]
    return "\n".join(f"{name:<12}{text}" for name, text in facts)


def _spelled(tokenizer: Tokenizer, ids: np.ndarray) -> Iterator[bytes]:
    decode = tokenizer.decoder()
    for block in (ids[first : first + _BLOCK] for first in range(0, len(ids), _BLOCK)):
        if isinstance(tokenizer, ByteTokenizer):
            yield block[block < 256].astype(np.uint8).tobytes()
        else:
            yield (
                tokenizer.decode(block)
                if isinstance(tokenizer, CharTokenizer)
                else "".join(map(decode, block.tolist()))
            ).encode()


def whole_split(config: RunConfig, split: str) -> Iterator[bytes]:
    """The exact text; or a line for each image, with its path and class; or for each puzzle, with its solution."""
    split = {"val": "valid", "validation": "valid", "training": "train"}.get(split.lower(), split.lower())
    if split not in _SPLITS:
        raise Error(f"--show must be train or valid, not {split!r}")
    if own_tasks.is_custom(own_tasks.settled(config)):
        raise Error("--show prints text or images, and cannot know what a task of your own reads")
    if isinstance(config, VisionConfig):
        names, splits = _images(config)
        for index, label in enumerate(splits[split].labels):
            yield f"{splits[split].item(index)}\t{names[label]}\n".encode(errors="surrogateescape")
        return
    if isinstance(config, ReasoningConfig):
        if split == "train" and not config.dataset.path:
            raise Error("puzzles are made afresh without end; --show=valid prints those that stay")
        data = PuzzleData(origins.for_training(config)[0].dataset)
        examples = data.epoch() if split == "train" else data.validation()
        yield from (f"{_puzzle_line(config, example)}\n".encode() for example in examples)
        return
    assert isinstance(config, LanguageConfig)
    if not config.dataset.is_synthetic:
        parts = config.dataset.each_part()
        for name, found in _corpora(config).items():
            if split == "valid" or not name or parts[name].weight:
                yield from _spelled(found.tokenizer, found.train if split == "train" else found.valid)
    elif split == "train":
        raise Error(f"{config.dataset.type} examples are made afresh without end; --show=valid prints those that stay")
    else:
        rows = Synthetic(config.dataset, config.training.block_size)
        yield from (rows.tokenizer.decode(row["tokens"]).encode() + b"\n" for row in rows.validation(1))

"""The paper's translation stream, from files whose lines are aligned: <F:en>source<T:fr>target…"""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from bdh.errors import Error
from bdh.language.text.config import DatasetConfig
from bdh.language.text.documents import ANSWER, FIRST, Piece
from bdh.language.text.records import MAX_RECORD
from bdh.language.text.repeats import Tally
from bdh.runtime.encodings import open_text


def _sentences(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding, whole_lines=True) as file:
        for number, line in enumerate(file.lines(MAX_RECORD), 1):
            if len(line) > MAX_RECORD:
                raise Error(f"{path}, line {number}: longer than the limit of {MAX_RECORD:,} characters; split it")
            yield line.removesuffix("\n")


def _aligned(paths: Sequence[Path], encoding: str | None) -> Iterator[tuple[str, ...]]:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(contextlib.closing(_sentences(path, encoding))) for path in paths]  # type: ignore[type-var]
        for count, lines in enumerate(itertools.zip_longest(*files)):
            if None in lines:
                longer = next(path for path, line in zip(paths, lines, strict=True) if line is not None)
                raise Error(f"{paths[lines.index(None)]} ends after {count} lines, but {longer} goes on; align them")
            yield lines


def tags(config: DatasetConfig) -> list[str]:
    return [f"<{side}:{name}>" for name in config.languages for side in "FT"]


def pieces(paths: Sequence[Path], config: DatasetConfig, tally: Tally) -> Iterator[Piece]:
    """`paths` has a file for each language in turn, perhaps several times over.

    Each line pairs the first language with another, in either direction, by draws that depend on no seed. All are
    one document, or under `answers_only` each is its own, and ends with a line break. A group of files counts as one.
    """
    names, draws, sizes, start = config.languages, random.Random(0), tally.sizes, FIRST
    groups = (paths[first : first + len(names)] for first in range(0, len(paths), len(names)))
    rows = ((number, lines) for number, group in enumerate(groups) for lines in _aligned(group, config.encoding))
    for number, lines in itertools.islice(rows, config.max_records):
        sizes += [0] * (number + 1 - len(sizes))
        sizes[number] += sum(map(len, lines))
        other = 1 + int(draws.random() * (len(names) - 1))
        source, target = (0, other) if draws.random() < 0.5 else (other, 0)
        if config.target_language:
            target = names.index(config.target_language)
            source = 0 if target else other
        prompt = f"<F:{names[source]}>{lines[source]}<T:{names[target]}>"
        if not tally.keeps("\n".join(lines)):
            continue
        if not config.answers_only:
            yield prompt + lines[target], start
            start = 0
        elif lines[source].strip() and lines[target].strip():
            yield from [(prompt, FIRST), (lines[target] + "\n", ANSWER)]

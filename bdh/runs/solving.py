"""`bdh solve`: a reasoning model's answers to typed puzzles and to files of them."""

import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp

from bdh.errors import Error
from bdh.reasoning import files
from bdh.reasoning.files import Line
from bdh.reasoning.maze import Maze
from bdh.reasoning.rules import Rules
from bdh.reasoning.trained import ReasoningModel
from bdh.runtime.files import replacing
from bdh.training.loggers.files import encode
from bdh.training.run_folder import PathLike

logger = logging.getLogger(__name__)

_AT_ONCE = 512  # puzzles between printing


def _lines(given: str, rules: Rules) -> list[Line]:
    if os.path.isfile(path := os.path.expanduser(given)):
        return list(files.lines(Path(path), rules))
    if re.search(r"/|\.[a-z]{2,}$", given, re.IGNORECASE) or len(given) < 9:
        raise Error(f"{given} is neither a file nor a {rules.name}")
    return [files.typed(given, rules, "the argument")]


def verdicts(model: object, given: Sequence[str], rounds: int | None, output: PathLike | None) -> Iterator[str]:
    """A line for each puzzle: the answer, a tab, and whether it obeys the rules."""
    if not isinstance(model, ReasoningModel):
        raise Error("solve needs a reasoning run, such as one of the presets sudoku and maze")
    if output and Path(output).suffix.lower() != ".gif":
        raise Error(f"--output must end in .gif, not {Path(output).name}")
    rules, right = model._rules, 0
    lines = [line for each in given for line in _lines(each, rules)]
    # A maze's answer is judged by its length too. A Sudoku's needs no solution.
    solutions = [files.solved(line, rules) if isinstance(rules, Maze) else line.puzzle for line in lines]
    answers = itertools.chain.from_iterable(
        model._answers([line.puzzle for line in lines[first : first + _AT_ONCE]], rounds)
        for first in range(0, len(lines), _AT_ONCE)
    )
    for line, answer, solution in zip(lines, answers, solutions, strict=True):
        obeys = bool(rules.obeyed(*(jnp.asarray(board)[None] for board in (line.puzzle, answer, solution)))[0])
        right += obeys
        yield f"{rules.spell(line.text, answer)}\t{'solved' if obeys else 'wrong'}"
    logger.info("%s of %s answers obey the rules (%.1f%%)", f"{right:,}", f"{len(lines):,}", 100 * right / len(lines))
    if output:
        with replacing(Path(output).expanduser()) as draft:
            draft.write_bytes(encode(model._animation(lines[0].puzzle, rounds))[1])
        logger.info("%s shows the %spuzzle", output, "first " * (len(lines) > 1))

"""Reading the files in which puzzles are published: a puzzle a line, among any other fields."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from bdh.errors import Error
from bdh.reasoning.rules import Board, Malformed, Rules
from bdh.runtime.cache import cache_entry, cache_folder, digest, stamp
from bdh.runtime.encodings import open_text

_VERSION = 1  # of the cache
_SHORTEST = 25  # characters of a field that is taken for a board
_LONGEST = 1 << 20  # of a line
_ROUNDED = re.compile(r"\d[.,]\d*E\+[78]\d", re.IGNORECASE)


class Line(NamedTuple):
    place: str
    text: str  # the puzzle as it is written
    puzzle: Board
    solution: Board | None


class Boards(NamedTuple):
    puzzles: UInt8[np.ndarray, "count cells"]
    solutions: UInt8[np.ndarray, "count cells"]


def _boards_in(line: str, rules: Rules) -> list[str]:
    """The long fields that are mostly made of the puzzle's signs, so that a typing error is not passed over."""
    fields = (field for field in re.split(rules.separators, line) if len(field) >= _SHORTEST)
    return [f for f in fields if not f.strip(rules.alphabet) or sum(map(f.count, rules.alphabet)) > 0.8 * len(f)]


def lines(path: Path, rules: Rules) -> Iterator[Line]:
    """Blank lines, comments, and anything above the first puzzle, such as a header, are passed over."""
    began, header = False, set[str]()
    try:
        with open_text(path, None) as file:
            for number, line in enumerate(file.lines(_LONGEST), 1):
                line, place = line.removesuffix("\n"), f"{path}, line {number}"
                boards = _boards_in(line.partition("#")[0] if "#" not in rules.alphabet else line, rules)
                if boards := [each for each in boards if each.strip("# ")]:
                    began, puzzle, solution = True, *_parsed(place, boards, rules)
                    yield Line(
                        place, min(boards, key=lambda text: sum(map(text.count, "123456789oO"))), puzzle, solution
                    )
                elif _ROUNDED.search(line):
                    raise Error(f"{place}: a spreadsheet has rounded this puzzle to a number; use the original file")
                elif not began:
                    header.add(line)
                elif line.strip(' \t,;`"') and not line.lstrip().startswith("#") and line not in header:
                    raise Error(f"{place}: there is no {rules.name} in {line[:60]!r}; a puzzle takes one line")
    except Error as error:  # the cure for an encoding is an option of text
        raise Error(re.sub("set dataset.encoding.*", "save it as UTF-8", str(error))) from error
    if not began:
        raise Error(f"{path} holds no {rules.name}; a puzzle takes one line, with a sign for each cell")


def _parsed(place: str, boards: list[str], rules: Rules) -> tuple[Board, Board | None]:
    try:
        return rules.parse(boards)
    except Malformed as error:
        raise Error(f"{place}: this {rules.name} {error}") from error


def typed(text: str, rules: Rules, place: str) -> Line:
    """A puzzle by itself, on one line or as a grid."""
    bare = re.sub(r"[\r\n]" if " " in rules.alphabet else r"[\s|+-]", "", text)
    return Line(place, bare, *_parsed(place, [bare or "?"], rules))


def solved(line: Line, rules: Rules) -> Board:
    try:
        return rules.solution(line.puzzle) if line.solution is None else line.solution
    except Malformed as error:
        raise Error(f"{line.place}: this {rules.name} {error}") from error


def read(path: Path, rules: Rules, cache_dir: str | None) -> Boards:
    """Each with its solution, which is searched for once if the file lacks it."""
    if not path.is_file():
        raise Error(f"{path} does not exist")
    family, version = (
        cache_folder(cache_dir) / "puzzles" / digest([_VERSION, rules.name, path.resolve()]),
        stamp([path]),
    )
    with cache_entry(family, version, ["boards.npy"]) as draft:
        if draft is not None:
            found = [(line.puzzle.tobytes(), solved(line, rules).tobytes()) for line in lines(path, rules)]
            sides = ([np.frombuffer(board, np.uint8) for board in side] for side in zip(*found, strict=True))
            np.save(draft / "boards.npy", np.stack([rules.resized(side) for side in sides]))
    return Boards(*np.load(family / version / "boards.npy", "r"))

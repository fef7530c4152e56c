"""The generators and the rules, against a plain backtracking solver and networkx; and the published files."""

import gzip
import itertools
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import bdh
from bdh.reasoning import files
from bdh.reasoning.config import PuzzlesConfig
from bdh.reasoning.data import PuzzleData
from bdh.reasoning.maze import GOAL, START, WALL, Maze
from bdh.reasoning.sudoku import Sudoku
from bdh.training.lineage import Lineage

PEERS = [
    [
        b
        for b in range(81)
        if b != a and (a // 9 == b // 9 or a % 9 == b % 9 or (a // 27, a % 9 // 3) == (b // 27, b % 9 // 3))
    ]
    for a in range(81)
]


def completions(board):
    options = {a: set(range(1, 10)) - {board[b] for b in PEERS[a]} for a in range(81) if not board[a]}
    if not options:
        yield board
        return
    cell = min(options, key=lambda a: len(options[a]))
    for digit in options[cell]:
        yield from completions([*board[:cell], digit, *board[cell + 1 :]])


def generated(rules, count):
    return [rules.generate(np.random.default_rng(seed)) for seed in range(count)]


def spelled(rules, count):
    texts = [("".join(rules.signs[cell] for cell in puzzle), answer) for puzzle, answer in generated(rules, count)]
    return [(text, rules.spell(text, answer)) for text, answer in texts]


def test_a_generated_sudoku_has_one_solution_and_needs_its_clues():
    for puzzle, solution in generated(Sudoku(), 3):
        board = puzzle.tolist()
        assert list(completions(board)) == [(solution + 1).tolist()] == [(Sudoku().solution(puzzle) + 1).tolist()]
        for clue in np.flatnonzero(puzzle)[::12]:
            assert len(list(itertools.islice(completions([*board[:clue], 0, *board[clue + 1 :]]), 2))) == 2


def test_a_sudokus_answer_is_judged_by_rows_columns_and_boxes():
    [(puzzle, solution)] = generated(Sudoku(), 1)
    grid, latin = solution.reshape(9, 9), np.add.outer(range(9), range(9)) % 9
    in_a_row, in_a_column = grid.copy(), grid.copy()
    in_a_row[0, :2], in_a_column[:2, 0] = grid[0, 1::-1], grid[1::-1, 0]
    answers = np.stack([grid, in_a_row, in_a_column, latin]).reshape(4, 81)
    assert Sudoku().obeyed(puzzle[None], answers, None).tolist() == [True, False, False, False]


def ways(puzzle, side):
    graph = nx.grid_2d_graph(side, side)
    graph.remove_nodes_from([divmod(cell, side) for cell in np.flatnonzero(puzzle == WALL).tolist()])
    ends = (divmod(puzzle.tolist().index(end), side) for end in (START, GOAL))
    return [sorted(row * side + column for row, column in way[1:-1]) for way in nx.all_shortest_paths(graph, *ends)]


@pytest.mark.parametrize(("side", "loops"), [(9, 0), (9, 1), (15, 1)])
def test_a_generated_maze_has_one_shortest_way_and_no_other_answer_passes(side, loops):
    rules = Maze(side, loops)
    for puzzle, solution in generated(rules, 10):
        assert ways(puzzle, side) == [np.flatnonzero(solution).tolist()]
        flipped = solution ^ np.eye(side * side, dtype=np.uint8)[rules.undecided(puzzle)]
        assert rules.obeyed(puzzle[None], solution[None], solution[None])[0]
        assert not rules.obeyed(np.tile(puzzle, (len(flipped), 1)), flipped, solution[None]).any()


def test_any_of_several_shortest_ways_passes_and_a_longer_one_does_not():
    def board(text):
        return np.array([char == "o" for char in text], np.uint8)[None]

    known, texts = board(".oo..o..."), [".oo..o...", "...oo..o.", "...o..oo.", ".o.....o.", ".o.oo..o."]
    puzzle, _ = Maze().parse(["S       G"])
    assert [bool(Maze().obeyed(puzzle[None], board(text), known)[0]) for text in texts] == [True] * 3 + [False] * 2


SUDOKUS = spelled(Sudoku(), 3)
LAYOUTS = {
    "extreme": "source,question,answer,rating\n" + "".join(f"puzzles4_forum,{q},{a},12\n" for q, a in SUDOKUS),
    "kaggle": "quizzes,solutions\n" + "".join(f"{q.replace('.', '0')},{a}\n" for q, a in SUDOKUS),
    "kaggle's other": "id,puzzle,solution,clues,difficulty\n" + "".join(f"1,{q},{a},24,2.2\n" for q, a in SUDOKUS),
    "list": "# Three puzzles\r\n3\r\n" + "".join(f"{q} # hard\r\n\r\n" for q, _ in SUDOKUS),
    "rated": "".join(f"00067abbc891 {q.replace('.', '0')}  7.2\n" for q, _ in SUDOKUS),
    "spreadsheet": "\ufeffMy puzzles;\nAnswer;Question\n" + "".join(f'"{a}";"{q}"\n;\n' for q, a in SUDOKUS),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_sudokus_are_read_as_they_come(layout):
    Path("p.gz").write_bytes(gzip.compress(LAYOUTS[layout].encode()))
    puzzles, solutions = files.read(Path("p.gz"), Sudoku(), "cache")
    assert [*zip(puzzles.tolist(), solutions.tolist(), strict=True)] == [
        (puzzle.tolist(), solution.tolist()) for puzzle, solution in generated(Sudoku(), 3)
    ]


def test_mazes_keep_their_spaces_and_may_differ_in_size():
    rows = [*spelled(Maze(9), 4), *spelled(Maze(5), 1)]
    assert any(q.startswith(" ") for q, _ in rows)
    Path("m.csv").write_text("source,question,answer,rating\n" + "".join(f"maze,{q},{a},9\n" for q, a in rows))
    Path("bare.txt").write_text("# Mazes\n" + "".join(f"{q}\n" for q, _ in rows))
    for name in ("m.csv", "bare.txt"):
        puzzles, solutions = files.read(Path(name), Maze(), "cache")
        assert solutions[:4].tolist() == [solution.tolist() for _, solution in generated(Maze(9), 4)]
        assert ways(puzzles[4], 9) == [np.flatnonzero(solutions[4]).tolist()]


QUESTION, ANSWER = SUDOKUS[0]


@pytest.mark.parametrize(
    ("rules", "line", "message"),
    [
        (Sudoku(), QUESTION[1:], "has 80 cells"),
        (Sudoku(), "x" + QUESTION[1:], "has 'x'"),
        (Sudoku(), "1........1" + "." * 71, "digit 1 twice in column 1"),
        (Sudoku(), "12345678." + "........9" + "." * 63, "no solution"),
        (Sudoku(), f"{QUESTION},{SUDOKUS[1][1]}", "clue that its solution lacks"),
        (Sudoku(), "4.3002E+78,8.6437E+80", "spreadsheet"),
        (Sudoku(), "1 2 3", "there is no Sudoku"),
        (Maze(), "S #  " * 4 + "  # G", "4 S and 1 G"),
        (Maze(), "S #  " + "  #  " * 3 + "  # G", "no way leads"),
        (Maze(), "S" + " " * 24 + "G", "no square"),
        (Maze(), "S G" + " " * 22 + "," + "S G  ooo" + " " * 17, "no shortest path"),
    ],
)
def test_a_bad_puzzle_is_named_by_its_line(rules, line, message):
    Path("p.txt").write_text(f"title\n{spelled(rules, 1)[0][0]}\n{line}\n")
    with pytest.raises(bdh.Error, match=f"p.txt, line 3: .*{message}"):
        files.read(Path("p.txt"), rules, "cache")


def puzzles_of(examples):
    return {example["puzzle"].tobytes() for example in examples}


def sides(**options):
    data = PuzzleData(PuzzlesConfig(type="maze", cache_dir="cache", **options))
    return data, puzzles_of(data.epoch()[:2000]), puzzles_of(data.validation())


def test_no_puzzle_both_trains_and_validates():
    lines = [f"{q}\n" for q, _ in spelled(Maze(), 120)]
    Path("few.txt").write_text("".join(lines[:80] * 2))
    Path("all.txt").write_text("".join(lines))
    (data, train, valid), (_, more_train, more_valid) = sides(path="few.txt"), sides(path="all.txt")
    assert len(train) + len(valid) == 80 and valid and train < more_train and valid < more_valid
    assert sides(path="all.txt", validation_files=("few.txt",))[1] == (more_train | more_valid) - train - valid
    trained = Lineage().after(data.extents, "")
    assert sides(path="all.txt", whole=True, lineage=trained)[2] == (more_train | more_valid) - train

    _, train, valid = sides(side=5)  # of which there are so few that chance would repeat them
    assert len(valid) > 200 and not train & valid


def test_a_folders_test_split_is_left_alone():
    lines = [f"{q}\n" for q, _ in spelled(Maze(), 60)]
    Path("d").mkdir()
    Path("d/train.csv").write_text("".join(lines[:50]))
    Path("d/test.csv").write_text("not read")
    assert sides(path="d")[1:] == sides(path="d/train.csv")[1:]


def test_a_mazes_loss_is_a_hinge_that_makes_dropping_the_way_dear():
    scores, on_way = np.float32([[9, 3, 0, -3, 0, -3, 3]]), np.array([[1, 1, 1, 1, 0, 0, 0]])
    logits = np.stack([0 * scores, scores], -1)
    assert float(Maze().loss(logits, on_way)) == pytest.approx((0 + 0 + 10 + 20 + 0.5 + 0 + 1) / 7)

"""Only seeds of one experiment are averaged, and the table shows what does not compare."""

import json
import shutil
from pathlib import Path

import pytest

import bdh
from bdh.runs.training import _code_of
from bdh.training import stored_code
from tests.helpers import DATA


@pytest.fixture
def copy(_language_run):
    """Another seed of one run, with changes to its files."""

    def make(seed, config=None, data=None, start=None, losses=None, total=4):
        folder = Path(shutil.copytree(_language_run, f"runs/{seed}", ignore=shutil.ignore_patterns("checkpoints")))
        changes = {"config.json": {"seed": seed, **(config or {})}, "data.json": data, "starts.jsonl": start}
        for name, values in {**changes, "run.json": {"total_steps": total}}.items():
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | (values or {})))
        lines = [
            {"step": step, "split": split, "loss": loss, "perplexity": 1}
            for step, loss in enumerate(losses or [5, 4, 3, 2], 1)
            for split in ("train", "valid")
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return folder

    return make


def columns(*names):
    return sorted((tuple(row[name] for name in names) for row in bdh.compare("runs").rows), key=str)


def test_a_run_that_was_killed_is_not_one_that_stopped_early(copy):
    for seed, losses in enumerate(([5, 4, 3, 2], [5, 4, 4.5], [5, 4])):
        copy(seed, {"training.early_stopping_patience": 1}, losses=losses)
    assert columns("unfinished at step", "seeds", "loss") == [(2, 1, 4), (None, 2, 3.25)]


@pytest.mark.parametrize("losses", [[5, 4, 3, None], [5, 4, 9, 30], [90, 90, 90, 90]])
def test_a_diverged_run_is_marked_even_alone(copy, losses):
    copy(0, losses=losses)
    assert columns("diverged") == [(True,)]
    copy(1)
    assert columns("diverged", "seeds") == [(None, 1), (True, 1)]


@pytest.mark.parametrize(
    ("start", "column"),
    [
        ({"task_code": "a"}, "code"),
        ({"first_weights": "a"}, "first_weights"),
        ({"lengthened_from": 2}, "lengthened from"),
    ],
)
def test_other_experiments_with_one_config_are_not_seeds(copy, start, column):
    copy(0), copy(1), copy(2, start=start)
    assert sorted(seeds for _, seeds in columns(column, "seeds")) == [1, 2]


def test_a_resumed_run_records_that_it_was_lengthened(_language_run):
    bdh.train({"training.max_iters": 5}, shutil.copytree(_language_run, "runs/longer"))
    assert columns("lengthened from") == [([4],)]


def test_tasks_and_lambdas_are_known_by_their_code():
    def task(scale, seed):
        class Mine:
            def loss(self):
                return scale

        made = Mine()
        made.seed = seed
        return made

    assert _code_of(task(1, 0)) == _code_of(task(1, 1)) != _code_of(task(2, 0))
    for name, function in {"a": lambda x: x, "b": lambda x: -x}.items():
        Path(name, "code/activation").mkdir(parents=True)
        Path(name, "code/activation/lambda.pickle").write_bytes(stored_code.capture(function, "key").content)
    assert stored_code.digest_of(Path("a")) != stored_code.digest_of(Path("b"))


def test_the_table_shows_other_data_and_other_objectives(copy):
    copy(0), copy(1, {"model.n_layer": 3}, {"held_out": "other"})
    assert len({*columns("validation data")}) == len({*columns("loss compares within")}) == 2
    shutil.copytree(DATA / "format_1" / "mae", "runs/mae")
    assert [[loss is None for loss in pair] for pair in columns("language loss", "mae loss")] == [
        [0, 1],
        [0, 1],
        [1, 0],
    ]
    with pytest.raises(bdh.Error, match="language and mae measure other things"):
        bdh.compare("runs").plot()

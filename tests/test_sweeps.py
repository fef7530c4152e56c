"""Sweeps, and the tables and plots that compare runs."""

import csv
import dataclasses
import io
import json
import re
import shutil
import statistics
from pathlib import Path

import pytest
import scipy.stats
from PIL import Image

import bdh
from bdh.cli import main
from bdh.runs import training
from tests.helpers import DATA, TINY

pytestmark = pytest.mark.thorough

RATES = "--vary=optimizer.learning_rate=0.01,0.03"


@pytest.fixture(autouse=True)
def _tiny_json():
    Path("tiny.json").write_text(json.dumps(TINY))


@pytest.fixture
def started(monkeypatch):
    """The names of the runs that a sweep starts. They do not train, and those of two layers fail."""
    names = []

    def train(config, folder, place):
        names.append(folder.path.name)
        if "n_layer=2" in folder.path.name:
            raise MemoryError("too large")
        return dataclasses.make_dataclass("Run", ["metrics"])({})

    monkeypatch.setattr(training, "train_as_stated", train)
    return names


def sweep(*flags):
    return main(["sweep", "-c", "tiny.json", "--workdir=sweep", *flags])


def test_a_sweep_is_its_runs_and_compares_as_they_do(capsys):
    assert sweep(RATES, "--seeds=2", "--index=3") == 0
    last = Path("sweep/optimizer.learning_rate=0.03,seed=1")
    assert list(Path("sweep").iterdir()) == [last]
    assert sweep(RATES, "--seeds=2") == 0
    assert len((last / "starts.jsonl").read_text().splitlines()) == 1
    bdh.train(bdh.load_config(TINY, {"optimizer.learning_rate": 0.03, "seed": 1}), "alone")
    assert Path("alone/metrics.jsonl").read_bytes() == (last / "metrics.jsonl").read_bytes()

    capsys.readouterr()
    assert main(["compare", "sweep", "--format=csv", "--plot=curves.png", "--x=flops"]) == 0
    printed = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    assert [row["optimizer.learning_rate"] for row in rows] == ["0.01", "0.03"]
    assert list(rows[0])[1:6] == ["seeds", "loss", "loss_std", "loss_seed_0", "loss_seed_1"]
    for row in rows:
        files = Path("sweep").glob(f"*={row['optimizer.learning_rate']},*/metrics.jsonl")
        losses = [json.loads(file.read_text().splitlines()[-1])["loss"] for file in files]
        assert float(row["loss"]) == pytest.approx(statistics.mean(losses))
        assert float(row["loss_std"]) == pytest.approx(statistics.stdev(losses))
        assert (int(row["tokens"]), int(row["parameters"])) == (12 * 4 * 16, 3 * 16 * 32 + 2 * 16 * 30)
    assert "warning" not in printed.err
    assert Image.open("curves.png").width > 500


def test_a_failed_run_does_not_stop_the_others(started, capsys):
    assert sweep("--vary=model.n_layer=2,1", "--vary=model.alibi_slopes=[1,0.5],[1,0]") == 2
    assert len(set(started)) == 4
    assert not re.search(r"[\[\]]", "".join(started))
    assert "2 of 4 runs failed" in capsys.readouterr().err


def test_a_task_of_a_slurm_array_takes_its_own_run(started, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert sweep(RATES, "--seeds=2", "--config.seed=5") == 0
    assert started == ["optimizer.learning_rate=0.03,seed=5"]
    assert sweep(RATES, "--index=all") == 0
    assert len(started) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary=model.n_head=2,3"], "model.n_head=3: model.n_head (3) must divide"),
        (["--vary=model.n_heads=2,4"], "did you mean model.n_head?"),
        (["--vary=model.n_head"], "not of the form key=a,b"),
        (["--vary=model.dropout=0.1,0.10"], "are the same config"),
        ([RATES, RATES], "twice"),
        (["--vary=seed=1,2", "--seeds=2"], "when seed is varied"),
        ([RATES, "--index=2"], "runs 0 to 1"),
        ([RATES, "--seeds=1000000"], "the limit is"),
    ],
)
def test_a_mistake_is_found_before_any_run_starts(flags, message, started, capsys):
    assert sweep(*flags) == 2
    assert message in capsys.readouterr().err
    assert started == []


def test_configs_may_have_names(started):
    bdh.sweep(TINY, "sweep", vary={"config": {"wide": {"model.n_embd": 32}, "stock": {}}})
    assert started == ["config=wide,seed=0", "config=stock,seed=0"]


def write_run(name, losses, changes=None, data="d", vocabulary="v", total=20):
    folder = Path(name)
    folder.mkdir(parents=True)
    steps = [10 * (index + 1) for index in range(len(losses))]
    lines = {
        "run.json": [{"task": "language", "data": data, "total_steps": total, "format_version": 1}],
        "config.json": [bdh.load_config(changes or {}).to_dict()],
        "vocab.json": [vocabulary],
        "starts.jsonl": [{"step": 0, "parameters": 1234}],
        "metrics.jsonl": [
            {"step": s, "split": "valid", "loss": loss, "bits_per_byte": 1}
            for s, loss in zip(steps, losses, strict=True)
        ],
        "costs.jsonl": [{"step": s, "tokens": 100 * s, "flops": 1e9 * s, "seconds": s / 4} for s in steps],
    }
    for file, records in lines.items():
        (folder / file).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_every_format_and_the_plot():
    write_run("runs/a", [3, 1], {"training.log_frequency": 7})
    write_run("runs/b", [5, 2], {"seed": 1})
    write_run("runs/deep/c", [4, 0.5], {"model.n_layer": 10})
    comparison = bdh.compare("runs", "runs/a")
    assert comparison.table() == (
        "model.n_layer  seeds           loss  loss by seed  parameters  tokens  GFLOPs  seconds\n"
        "4                  2  1.500 ± 0.707   1.000 2.000       1,234   2,000    20.0     5.00\n"
        "10                 1          0.500         0.500       1,234   2,000    20.0     5.00\n"
    )
    assert bdh.compare("runs", columns=["model.n_layer=L", "loss"]).table("markdown").splitlines() == [
        "| L   |          loss |",
        "| --- | ------------: |",
        "| 4   | 1.500 ± 0.707 |",
        "| 10  |     **0.500** |",
    ]
    for x, places in {"step": [10, 20], "tokens": [1000, 2000], "FLOPs": [1e10, 2e10], "time": [2.5, 5]}.items():
        [axes] = comparison.plot(x).axes
        assert [line.get_xydata().T.tolist() for line in axes.lines] == [[places, [4, 1.5]], [places, [4, 0.5]]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(4 + 2**0.5)


def test_a_users_text_stays_text():
    text = '=1+1 | <b>$\\frac$ 50% "a"\nb'
    for name, note in {"a": text, "b": "plain"}.items():
        write_run(f"runs/{name}", [2, 1], {"task.note": note})
    comparison = bdh.compare("runs")
    assert list(csv.reader(io.StringIO(comparison.table("csv"))))[1][0] == "'" + text
    assert r'| =1+1 \| \<b\>\$\\frac\$ 50% "a"\\nb |' in comparison.table("markdown")
    assert r"\textless{}b\textgreater{}\$\textbackslash{}frac\$ 50\%" in comparison.table("latex")
    assert len(comparison.table().splitlines()) == 3
    comparison.plot().savefig("plot.png")  # TeX would fail on it


@pytest.mark.parametrize(
    ("other", "message", "rows"),
    [
        ({"data": "e"}, "validation data", 2),
        ({"data": "e", "vocabulary": "w"}, "bits_per_byte", 2),
        ({"total": 50}, "unfinished at step", 2),
        ({"changes": {"training.block_size": 8}}, "loss compares within", 2),
        ({}, "the setting and the seed of", 1),
    ],
)
def test_runs_that_do_not_compare_are_reported(other, message, rows, capsys):
    write_run("runs/a", [2, 1])
    write_run("runs/b", [4, 3], **other)
    comparison = bdh.compare("runs")
    assert [row["seeds"] for row in comparison.rows] == [1] * rows
    assert message in (comparison.table() if rows > 1 else capsys.readouterr().err)


def test_released_runs_compare_without_their_costs(capsys):
    for name in ("language", "transformer"):
        shutil.copytree(DATA / "format_1" / name, f"runs/{name}")
    rows = bdh.compare("runs").rows
    assert {row["model.type"]: row["parameters"] > 1000 for row in rows} == {"bdh": True, "transformer": True}
    assert "model.shifted_heads" not in rows[0]
    assert main(["compare", "absent"]) == 2
    assert "does not exist" in capsys.readouterr().err


def write_seeds():
    """The variant wins with each seed, by far less than the seeds differ."""
    for seed, loss in enumerate([1.0, 2.0, 3.0]):
        write_run(f"runs/a{seed}", [4, loss], {"seed": seed, "optimizer.learning_rate": 0.01})
        changes = {"seed": seed, "optimizer.learning_rate": 3e-5, "optimizer.ema": 0.9}
        write_run(f"runs/b{seed}", [4, loss - 0.01 * (seed + 1)], changes)


def test_a_paired_difference_and_its_interval():
    write_seeds()
    first, second = bdh.compare("runs", baseline="ema=None").rows
    interval = scipy.stats.ttest_rel([0.99, 1.98, 2.97], [1, 2, 3]).confidence_interval()
    assert (second["loss_diff_low"], second["loss_diff"], second["loss_diff_high"]) == pytest.approx(
        (interval.low, -0.02, interval.high)
    )
    assert (second["loss_wins"], first["loss_diff"], first["loss_by_seed"]) == (3, None, {"0": 1, "1": 2, "2": 3})
    assert bdh.compare("runs", metrics=["loss:max"], baseline="a0").rows[1]["loss_wins"] == 0


def test_a_table_and_a_figure_for_a_paper(capsys):
    write_seeds()
    flags = ["--baseline=2", "--labels=Ours & more,Plain", "--columns=optimizer.ema=EMA,loss,loss_diff,flops"]
    assert main(["compare", "runs", "--format=latex", "--plot=curves.pdf", *flags]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        r"\begin{tabular}{llrrr}",
        r"\toprule",
        r"model & EMA & loss & $\Delta$ loss {[}95\%{]} & GFLOPs \\",
        r"\midrule",
        r"Plain & -- & 2.000 $\pm$ 1.000 & -- & 20.0 \\",
        r"Ours \& more & 0.9 & \textbf{1.980} $\pm$ 0.990 & $-$0.020 {[}$-$0.045, +0.005{]} & 20.0 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert b"/FontFile2" in Path("curves.pdf").read_bytes() and b"Type3" not in Path("curves.pdf").read_bytes()
    legend = bdh.compare("runs", labels={"ema=0.9": "Ours", "a1": "Plain"}).plot().axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["Ours", "Plain"]


def test_what_does_not_compare_is_neither_bold_nor_paired_nor_hidden():
    write_seeds()
    for seed in range(3):
        write_run(f"runs/c{seed}", [4, 0.1], {"seed": seed}, data="other")
    comparison = bdh.compare("runs", columns=["loss"], labels=["a", "b", "c"])
    [row] = [row for row in comparison.rows if row["loss"] == 0.1]
    table = comparison.table("markdown")
    assert row["loss_diff"] is None and "**0.1" not in table and "loss compares within" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["bleu"]}, "log no bleu, but loss"),
        ({"columns": ["flop"]}, "did you mean flops"),
        ({"labels": ["a"]}, "1 labels for these 2 rows"),
        ({"baseline": "n_layer=4"}, "fits 2 rows"),
    ],
)
def test_a_mistaken_choice_is_named(options, message):
    write_seeds()
    with pytest.raises(bdh.Error, match=message):
        bdh.compare("runs", **options)


def test_fine_tunes_pool_by_their_parents_seeds_keep_the_sweeps_order_and_are_tested():
    parents = [str(trial.workdir) for trial in bdh.sweep(TINY, "parents", seeds=2)]
    bdh.sweep(TINY, "tuned", vary={"optimizer.learning_rate": [0.03, 0.01], "training.init_from": parents})
    Path("test.txt").write_text("4 dragons hatch")
    runs = sorted(Path("tuned").iterdir())
    rows = bdh.compare(runs, test="test.txt", metrics=["test/loss", "grad_norm"]).rows
    assert [(row["optimizer.learning_rate"], row["seeds"]) for row in rows] == [(0.03, 2), (0.01, 2)]
    scores = [bdh.load(run).score("4 dragons hatch").loss for run in runs[:2]]
    assert sorted(rows[1]["test/loss_by_seed"].values()) == pytest.approx(sorted(scores), 1e-4)
    assert rows[1]["test/loss_pairs"] == 2 and rows[1]["grad_norm"] > 0

    bdh.train({"training.max_iters": 16}, parents[1])
    bdh.train(bdh.load_config(TINY, {"training.init_from": parents[1], "seed": 5}), "tuned/later")
    assert sorted(row["seeds"] for row in bdh.compare("tuned").rows) == [1, 2, 2]

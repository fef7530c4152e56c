"""The commands that train, and those that prepare for it or sum it up."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from bdh.cli.command import CONFIG, TRUST, command, flag, workdir
from bdh.config.values import quoted_list
from bdh.errors import Error, first_line

_WORKDIR = workdir("the run folder", required=False)
_TRAINING = (*CONFIG, _WORKDIR, TRUST)


@command("train", *_TRAINING, lists_presets=True)
def train(flags: argparse.Namespace) -> None:
    """Train a model, or resume the run in --workdir."""
    _train(flags, None)


@command("vision", *_TRAINING, lists_presets=True)
def vision(flags: argparse.Namespace) -> None:
    """Train a vision model, or resume the run in --workdir."""
    _train(flags, "vision")


def _train(flags: argparse.Namespace, kind: str | None) -> None:
    from bdh.runs import configs, training
    from bdh.training.run_folder import RunFolder

    folder = None if flags.workdir is None else RunFolder(flags.workdir)
    training.train_as_stated(configs.stated(flags.sources, kind, trust_code=flags.trust_code, resumed=folder), folder)


@command(
    "plan",
    *_TRAINING,
    flag("device", "t4, l4, a100-40, a100-80, h100, v5e or v6e; this machine's by default"),
    lists_presets=True,
)
def plan(flags: argparse.Namespace) -> None:
    """Print a run's parameters, FLOPs, micro-batches and memory, without training."""
    from bdh.runs import configs, planning

    _without_workdir(flags)
    print(planning.plan(configs.compose(flags.sources, trust_code=flags.trust_code), flags.device))


@command(
    "data",
    *_TRAINING,
    flag("show", "train or valid: print that whole split, as text or as each image's path and class"),
    lists_presets=True,
)
def show_data(flags: argparse.Namespace) -> None:
    """Show what a run would read, without training."""
    from bdh.runs import configs, data

    _without_workdir(flags)
    config = configs.compose(flags.sources, trust_code=flags.trust_code)
    if flags.show is None:
        print(data.summary(config))
    else:
        sys.stdout.buffer.writelines(data.whole_split(config, flags.show))
        sys.stdout.flush()


@command(
    "sweep",
    *CONFIG,
    workdir("the folder that gets the run folders"),
    TRUST,
    flag("vary", "the values of one option; repeatable", action="append", metavar="KEY=A,B"),
    flag("seeds", "runs of each setting, from the config's seed on", type=int),
    flag("index", "train only this run, from 0, or all; $SLURM_ARRAY_TASK_ID or else all by default"),
    lists_presets=True,
)
def sweep(flags: argparse.Namespace) -> None:
    """Train every combination of the --vary values, or resume that."""
    from bdh.runs import comparing, sweeps

    index = flags.index or os.environ.get("SLURM_ARRAY_TASK_ID", "all")
    if index.lower() != "all" and not index.isdecimal():
        raise Error(f"--index must be a number from 0, or all, not {index!r}")
    trials = sweeps.sweep(
        flags.sources,
        flags.workdir,
        vary=sweeps.parse_vary(flags.vary or ()),
        seeds=flags.seeds,
        index=int(index) if index.isdecimal() else None,
        trust_code=flags.trust_code,
    )
    if not index.isdecimal() and (done := [trial.workdir for trial in trials if not trial.error]):
        with contextlib.suppress(Error):  # such as for runs without a common metric; `bdh compare` says why
            print(comparing.compare(done).table("terminal"), end="")
    if failed := [f"\n{trial.workdir.name}: {first_line(trial.error)}" for trial in trials if trial.error]:
        raise Error(f"{len(failed)} of {len(trials)} runs failed; the same command tries them again{''.join(failed)}")


@command(
    "compare DIR…",
    flag("format", "terminal (the default), csv, markdown or latex", default="terminal"),
    flag("metric", "any that is logged, such as train/grad_norm or f1:max; repeatable", action="append", metavar="A,B"),
    flag("columns", "those to show; name=Heading renames one", metavar="A,B"),
    flag("labels", "a name for each row, in place of its config keys", metavar="A,B"),
    flag("baseline", "a label, key=value, or a row's number from 1; the first row by default"),
    flag("test", "a file or folder on which every run is scored", metavar="DATA"),
    TRUST,
    flag("plot", "also draw the curves of the first metric, as .png, .pdf or .svg", metavar="FILE"),
    flag("x", "the plot's axis: step (the default), tokens, flops or seconds"),
)
def compare(flags: argparse.Namespace) -> None:
    """Print a table of runs: a row for each setting, as a mean over its seeds."""
    from bdh.runs import comparing
    from bdh.runtime.files import replacing

    def names(text: str | None) -> list[str]:
        return quoted_list(text or "") or [name.strip() for name in (text or "").split(",") if name.strip()]

    if flags.x and not flags.plot:
        raise Error("--x is the axis of a plot; give --plot too")
    format = flags.plot and comparing.plot_format(flags.plot)
    comparison = comparing.compare(
        *flags.words[1:],
        metrics=[name for each in flags.metric or () for name in names(each)],
        columns=names(flags.columns),
        labels=names(flags.labels),
        baseline=flags.baseline,
        test=flags.test,
        trust_code=flags.trust_code,
    )
    table = comparison.table(flags.format)
    if flags.plot:
        figure = comparison.plot(flags.x or "step")
        with replacing(Path(flags.plot).expanduser()) as draft:
            figure.savefig(draft, format=format, dpi=200)
    print(table, end="")


@command("features", *CONFIG)
def features(flags: argparse.Namespace) -> None:
    """Store the teacher's features of a distill config's images."""
    from bdh.runs import preparation

    print(*preparation.write_teacher_features(flags.sources), sep="\n")


@command("build-vocab", *CONFIG, _WORKDIR)
def build_vocab(flags: argparse.Namespace) -> None:
    """Tokenize the dataset, write its vocabulary, and exit."""
    from bdh.runs import preparation

    _without_workdir(flags)
    path, tokenizer = preparation.write_vocabulary(flags.sources)
    print(f"{tokenizer.vocab_size} tokens: {path}")


def _without_workdir(flags: argparse.Namespace) -> None:
    """These commands take the flags of `bdh train`, so that one word turns that into them."""
    if flags.workdir is not None:
        print(f"warning: {flags.words[0]} writes no run, so it ignores --workdir", file=sys.stderr)

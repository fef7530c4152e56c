"""What each `bdh` command does with its flags. A docstring is its help, and each imports only what it needs."""

import argparse
import json
import os
import sys

from bdh.errors import Error, first_line


def train(flags: argparse.Namespace, kind: str | None = None) -> None:
    """Train a model, or resume the run in --workdir."""
    from bdh.runs import configs, training
    from bdh.training.run_folder import RunFolder

    folder = None if flags.workdir is None else RunFolder(flags.workdir)
    training.train_as_stated(configs.stated(flags.sources, kind, trust_code=flags.trust_code, resumed=folder), folder)


def plan(flags: argparse.Namespace) -> None:
    """Print a run's parameters, FLOPs, micro-batches and memory, without training."""
    from bdh.runs import configs, planning

    if flags.workdir is not None:
        print("warning: plan writes nothing, so it ignores --workdir", file=sys.stderr)
    print(planning.plan(configs.compose(flags.sources, trust_code=flags.trust_code), flags.device))


def show_data(flags: argparse.Namespace) -> None:
    """Show what a run would read, without training."""
    from bdh.runs import configs, data

    if flags.workdir is not None:
        print("warning: data writes no run, so it ignores --workdir", file=sys.stderr)
    config = configs.compose(flags.sources, trust_code=flags.trust_code)
    if flags.show is None:
        print(data.summary(config))
    else:
        sys.stdout.buffer.writelines(data.whole_split(config, flags.show))
        sys.stdout.flush()


def sweep(flags: argparse.Namespace) -> None:
    """Train every combination of the --vary values, or resume that."""
    from bdh.runs import sweeps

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
    if failed := [f"\n{trial.workdir.name}: {first_line(trial.error)}" for trial in trials if trial.error]:
        raise Error(f"{len(failed)} of {len(trials)} runs failed; the same command tries them again{''.join(failed)}")


def compare(flags: argparse.Namespace) -> None:
    """Print a table of runs: a row for each setting, as a mean over its seeds."""
    from bdh.runs import comparing

    if flags.x and not flags.plot:
        raise Error("--x is the axis of a plot; give --plot too")
    comparison = comparing.compare(*flags.words[1:])
    table = comparison.table(flags.format or "terminal")
    if flags.plot:
        comparing.save_plot(comparison.plot(flags.x or "step"), flags.plot)
    print(table, end="")


def grow(flags: argparse.Namespace) -> None:
    """Make a run with more neurons and the same logits."""
    from bdh.runs import resizing

    print(resizing.grow(flags.words[1], flags.workdir, flags.multiplier, flags.step or "latest"))


def prune(flags: argparse.Namespace) -> None:
    """Make a run without another's silent neurons."""
    from bdh.runs import analyses, resizing

    text = analyses.given_text(flags.text, flags.text_file)
    print(resizing.prune(flags.words[1], flags.workdir, flags.multiplier, text, flags.step or "latest"))


def vision(flags: argparse.Namespace) -> None:
    """Train a vision model, or resume the run in --workdir."""
    train(flags, "vision")


def look(flags: argparse.Namespace) -> None:
    """Draw where a saccade model looks in a photo, and what it makes of it."""
    from bdh.runs import looking

    _start_runtime(flags)
    photo, trusted = flags.words[1], flags.trust_code
    print(looking.draw_gaze(flags.workdir, photo, flags.output, flags.glimpses, flags.step or "latest", trusted))


def embed(flags: argparse.Namespace) -> None:
    """Write the features of images, in files or folders, to an .npz."""
    from bdh.runs import labelling

    _start_runtime(flags)
    model = labelling.vision_model(flags.workdir, flags.step or "latest", flags.trust_code)
    print(labelling.write_embeddings(model, flags.words[1:], flags.output))


def predict(flags: argparse.Namespace) -> None:
    """Print the class of each image, in files or folders, with its probability."""
    from bdh.runs import labelling

    _start_runtime(flags)
    model = labelling.vision_model(flags.workdir, flags.step or "latest", flags.trust_code)
    for line in labelling.predictions(model, flags.words[1:]):
        print(line)


def features(flags: argparse.Namespace) -> None:
    """Store the teacher's features of a distill config's images."""
    from bdh.runs import preparation

    print(*preparation.write_teacher_features(flags.sources), sep="\n")


def build_vocab(flags: argparse.Namespace) -> None:
    """Tokenize the dataset, write its vocabulary, and exit."""
    from bdh.runs import preparation

    path, tokenizer = preparation.write_vocabulary(flags.sources)
    print(f"{tokenizer.vocab_size} tokens: {path}")


def _start_runtime(flags: argparse.Namespace) -> None:
    """A command owns its process, so it may tune the allocator and cache programs. `bdh.load` may not."""
    from bdh.runs import configs
    from bdh.runtime import process

    process.start(configs.runtime_of(flags.sources))


def generate(flags: argparse.Namespace) -> None:
    """Stream text from a language run."""
    from bdh.runs import loading

    _start_runtime(flags)
    lm = loading.open_language_run(flags.workdir, flags.step or "latest", flags.sources, trust_code=flags.trust_code)
    for piece in lm.stream():
        print(piece, end="", flush=True)
    print()


def evaluate(flags: argparse.Namespace) -> None:
    """Print a run's metrics over its whole validation split, as JSON."""
    from bdh.runs import evaluating

    record = evaluating.evaluate(
        flags.workdir, flags.step or "latest", flags.sources, flags.baselines, trust_code=flags.trust_code
    )
    print(json.dumps(record))


def analyze(flags: argparse.Namespace) -> None:
    """Write report.html, a look inside a run."""
    from bdh.runs import analyses

    _start_runtime(flags)
    text = analyses.given_text(flags.text, flags.text_file)
    print(analyses.analyze(flags.workdir, text, flags.step or "latest", trust_code=flags.trust_code))


def merge(flags: argparse.Namespace) -> None:
    """Make a run with the neurons of two others."""
    from bdh.runs import analyses

    _, first, second = flags.words
    print(analyses.merge(first, second, flags.workdir, flags.step or "latest", trust_code=flags.trust_code))


def import_weights(flags: argparse.Namespace) -> None:
    """Turn an official .pt or .safetensors file into a run."""
    from bdh.runs import exchange

    print(exchange.import_weights(flags.words[1], flags.n_layer, flags.workdir, flags.sources).path)


def export_weights(flags: argparse.Namespace) -> None:
    """Write a run as one safetensors file: for the official code, or whole."""
    from bdh.runs import exchange

    format = (flags.format or "official").lower()
    print(
        exchange.export_weights(
            flags.workdir, flags.step or "latest", flags.output, format, trust_code=flags.trust_code
        )
    )


def benchmark(flags: argparse.Namespace) -> None:
    """Measure speed and memory on this machine."""
    from bdh.benchmark import report

    report.run(flags.cases and flags.cases.split(","), flags.repeats, flags.backend)


def check(flags: argparse.Namespace) -> None:
    """Check parity, train briefly and benchmark on this machine's device, into a Markdown file."""
    from bdh.benchmark.check import run

    print(run(flags.output, flags.cases and flags.cases.split(","), flags.repeats, flags.backend))

"""The commands that take a trained model."""

import argparse
import json

from bdh.cli.command import CONFIG, TRUST, command, flag, workdir

_STEP = flag("step", "latest (the default), best, or a number", default="latest")
_MODEL = (workdir("the run folder, an exported file, or a hub repository that holds one"), TRUST, _STEP)
_RAW = flag("raw", "the weights as they were trained, and not their average", action="store_true")
_NEW = workdir("a new run folder")
_TEXT = (
    flag("text", "what a language model reads; its own data by default"),
    flag("text_file", "a file that holds that text", metavar="FILE"),
)
_SAMPLING = ("prompt", "max_tokens", "temperature", "top_k", "top_p", "seed")


@command(
    "generate",
    *CONFIG,
    *_MODEL,
    _RAW,
    *(flag(name, f"sets generation.{name}", sets=f"generation.{name}") for name in _SAMPLING),
    flag("stop", "end before this text; repeatable", sets="generation.stop", action="append", metavar="TEXT"),
)
def generate(flags: argparse.Namespace) -> None:
    """Stream text from a language run."""
    from bdh.runs import loading

    _start_runtime(flags)
    lm = loading.open_language_run(flags.workdir, flags.step, flags.sources, raw=flags.raw, trust_code=flags.trust_code)
    for piece in lm.stream():
        print(piece, end="", flush=True)
    print()


@command(
    "evaluate [DATA]",
    *CONFIG,
    *_MODEL,
    _RAW,
    flag("baselines", "vision: also probe each rollout length, pixels, and no training", action="store_true"),
    flag("include_trained", "score what the model has trained on too", action="store_true"),
)
def evaluate(flags: argparse.Namespace) -> None:
    """Print a run's metrics over its validation split, or over all of DATA, as JSON."""
    from bdh.runs import evaluating

    more = {"data": next(iter(flags.words[1:]), None), "include_trained": flags.include_trained, "raw": flags.raw}
    print(
        json.dumps(
            evaluating.evaluate(
                flags.workdir, flags.step, flags.sources, flags.baselines, **more, trust_code=flags.trust_code
            )
        )
    )


@command("analyze", *_MODEL, *_TEXT)
def analyze(flags: argparse.Namespace) -> None:
    """Write report.html, a look inside a run."""
    from bdh.runs import analyses

    _start_runtime(flags)
    text = analyses.given_text(flags.text, flags.text_file)
    print(analyses.analyze(flags.workdir, text, flags.step, trust_code=flags.trust_code))


@command(
    "predict PHOTO…",
    *_MODEL,
    flag("top_k", "how many classes for each image; 1 by default", type=int, default=1),
    flag("format", "text (the default), or csv", default="text"),
)
def predict(flags: argparse.Namespace) -> None:
    """Print the class of each image, in files or folders, with its probability."""
    from bdh.runs import labelling

    _start_runtime(flags)
    model = labelling.vision_model(flags.workdir, flags.step, flags.trust_code)
    for line in labelling.predictions(model, flags.words[1:], flags.top_k, flags.format.lower()):
        print(line)


@command(
    "embed FOLDER…",
    *_MODEL,
    flag("output", "an .npz file, which gets paths and features", required=True, metavar="FILE"),
)
def embed(flags: argparse.Namespace) -> None:
    """Write the features of images, in files or folders, to an .npz."""
    from bdh.runs import labelling

    _start_runtime(flags)
    model = labelling.vision_model(flags.workdir, flags.step, flags.trust_code)
    print(labelling.write_embeddings(model, flags.words[1:], flags.output))


@command(
    "look PHOTO",
    *_MODEL,
    flag("glimpses", "how many; as in training by default", type=int),
    flag("output", "a .png, or an animated .gif; PHOTO's name with -gaze.png by default", metavar="FILE"),
)
def look(flags: argparse.Namespace) -> None:
    """Draw where a saccade model looks in a photo, and what it makes of it."""
    from bdh.runs import looking

    _start_runtime(flags)
    photo, trusted = flags.words[1], flags.trust_code
    print(looking.draw_gaze(flags.workdir, photo, flags.output, flags.glimpses, flags.step, trusted))


@command(
    "solve PUZZLE…",
    *_MODEL,
    _RAW,
    flag("rounds", "how long it thinks; the last of training.eval_rounds by default", type=int),
    flag("output", "also draw the first puzzle's beliefs, round by round, as a .gif", metavar="FILE"),
)
def solve(flags: argparse.Namespace) -> None:
    """Answer a Sudoku or a maze, or a file of them, and say which answers obey the rules."""
    from bdh.runs import loading, solving

    _start_runtime(flags)
    model = loading.load(flags.workdir, flags.step, raw=flags.raw, trust_code=flags.trust_code)
    for line in solving.verdicts(model, flags.words[1:], flags.rounds, flags.output):
        print(line)


@command("merge RUN_A RUN_B", _NEW, TRUST, _STEP)
def merge(flags: argparse.Namespace) -> None:
    """Make a run with the neurons of two others."""
    from bdh.runs import analyses

    _, first, second = flags.words
    print(analyses.merge(first, second, flags.workdir, flags.step, trust_code=flags.trust_code))


@command(
    "grow RUN", _NEW, _STEP, flag("multiplier", "the new model.mlp_internal_dim_multiplier", required=True, type=int)
)
def grow(flags: argparse.Namespace) -> None:
    """Make a run with more neurons and the same logits."""
    from bdh.runs import resizing

    print(resizing.grow(flags.words[1], flags.workdir, flags.multiplier, flags.step))


@command("prune RUN", _NEW, _STEP, flag("multiplier", "the new model.mlp_internal_dim_multiplier", type=int), *_TEXT)
def prune(flags: argparse.Namespace) -> None:
    """Make a run without another's silent neurons."""
    from bdh.runs import analyses, resizing

    text = analyses.given_text(flags.text, flags.text_file)
    print(resizing.prune(flags.words[1], flags.workdir, flags.multiplier, text, flags.step))


@command("import FILE", *CONFIG, _NEW, flag("n_layer", "how many layers the weights were trained with", type=int))
def import_weights(flags: argparse.Namespace) -> None:
    """Turn an official .pt or .safetensors file into a run."""
    from bdh.runs import exchange

    print(exchange.import_weights(flags.words[1], flags.n_layer, flags.workdir, flags.sources).path)


@command(
    "export",
    *_MODEL,
    _RAW,
    flag("output", "a .safetensors file, or for transformers a new folder", required=True, metavar="PATH"),
    flag("format", "official (the default); native, which bdh.load takes; or transformers", default="official"),
)
def export_weights(flags: argparse.Namespace) -> None:
    """Write a run for the official code, for bdh.load, or for Hugging Face's transformers."""
    from bdh.runs import exchange

    format = flags.format.lower()
    print(
        exchange.export_weights(
            flags.workdir, flags.step, flags.output, format, raw=flags.raw, trust_code=flags.trust_code
        )
    )


def _start_runtime(flags: argparse.Namespace) -> None:
    """A command owns its process, so it may tune the allocator and cache programs. `bdh.load` may not."""
    from bdh.runs import configs
    from bdh.runtime import process

    process.start(configs.runtime_of(flags.sources))

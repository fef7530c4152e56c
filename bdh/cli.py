"""The `bdh` command: its flags, help and exit codes."""

import argparse
import dataclasses
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from bdh import commands
from bdh.config.files import preset_summaries
from bdh.config.values import Text
from bdh.errors import Error
from bdh.training.signals import OWNS_PROCESS

_CONFIG = ("config", "backend")
_RUN = ("workdir", "trust_code")
_SAMPLING = ("prompt", "max_tokens", "temperature", "top_k", "top_p", "seed")

_FLAGS: dict[str, dict[str, Any]] = {
    "config": {"action": "append", "metavar": "FILE", "help": "a .py, .toml or .json file, or a preset; repeatable"},
    "workdir": {"metavar": "DIR", "help": "the run folder"},
    "backend": {"help": "auto, cpu, cuda, rocm or tpu"},
    "step": {"help": "latest (the default), best, or a number"},
    **{name: {"help": f"sets generation.{name}"} for name in _SAMPLING},
    "stop": {"action": "append", "metavar": "TEXT", "help": "end before this text; repeatable"},
    "vary": {"action": "append", "metavar": "KEY=A,B", "help": "the values of one option; repeatable"},
    "seeds": {"type": int, "help": "runs of each setting, from the config's seed on"},
    "index": {"help": "train only this run, from 0, or all; $SLURM_ARRAY_TASK_ID or else all by default"},
    "show": {"help": "train or valid: print that whole split, as text or as each image's path and class"},
    "format": {},
    "plot": {"metavar": "FILE", "help": "also draw the validation curves, as .png, .pdf or .svg"},
    "x": {"help": "the plot's axis: step (the default), tokens, flops or seconds"},
    "multiplier": {"type": int, "help": "the new model.mlp_internal_dim_multiplier"},
    "trust_code": {"action": "store_true", "help": "run the code of your own parts that a run folder keeps"},
    "device": {"help": "t4, l4, a100-40, a100-80, h100, v5e or v6e; this machine's by default"},
    "baselines": {"action": "store_true", "help": "vision: also probe each rollout length, pixels, and no training"},
    "text": {"help": "what a language model reads; its validation split by default"},
    "text_file": {"metavar": "FILE", "help": "a file that holds that text"},
    "n_layer": {"type": int, "help": "how many layers the weights were trained with"},
    "glimpses": {"type": int, "help": "how many; as in training by default"},
    "output": {"metavar": "FILE"},
    "cases": {"help": "names, with commas between them; the quick ones by default"},
    "repeats": {"type": int, "help": "timed rounds of each case"},
}


@dataclasses.dataclass(frozen=True)
class _Command:
    run: Callable[[argparse.Namespace], None]
    flags: tuple[str, ...]
    required: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()  # a last one that ends in … may repeat
    help: dict[str, str] = dataclasses.field(default_factory=dict)  # of flags that mean something else here
    trains: bool = False  # whether its help lists the presets


_MODEL = {"workdir": "the run folder, an exported file, or a hub repository that holds one"}
_NEW = {"workdir": "a new run folder"}

_COMMANDS = {
    "train": _Command(commands.train, (*_CONFIG, *_RUN), trains=True),
    "vision": _Command(commands.vision, (*_CONFIG, *_RUN), trains=True),
    "plan": _Command(commands.plan, (*_CONFIG, *_RUN, "device"), trains=True),
    "data": _Command(commands.show_data, (*_CONFIG, *_RUN, "show"), trains=True),
    "sweep": _Command(
        commands.sweep,
        (*_CONFIG, *_RUN, "vary", "seeds", "index"),
        ("workdir",),
        help={"workdir": "the folder that gets the run folders"},
        trains=True,
    ),
    "compare": _Command(
        commands.compare,
        ("format", "plot", "x"),
        (),
        ("DIR…",),
        {"format": "terminal (the default), csv, markdown or latex"},
    ),
    "features": _Command(commands.features, _CONFIG),
    "build-vocab": _Command(commands.build_vocab, (*_CONFIG, "workdir")),
    "generate": _Command(commands.generate, (*_CONFIG, *_RUN, "step", *_SAMPLING, "stop"), ("workdir",), help=_MODEL),
    "evaluate": _Command(commands.evaluate, (*_CONFIG, *_RUN, "step", "baselines"), ("workdir",), help=_MODEL),
    "analyze": _Command(commands.analyze, (*_RUN, "step", "text", "text_file"), ("workdir",), help=_MODEL),
    "predict": _Command(commands.predict, (*_RUN, "step"), ("workdir",), ("PHOTO…",), _MODEL),
    "embed": _Command(
        commands.embed,
        (*_RUN, "step", "output"),
        ("workdir", "output"),
        ("FOLDER…",),
        {**_MODEL, "output": "an .npz file, which gets paths and features"},
    ),
    "look": _Command(
        commands.look,
        (*_RUN, "step", "glimpses", "output"),
        ("workdir",),
        ("PHOTO",),
        {**_MODEL, "output": "a .png, or an animated .gif; PHOTO's name with -gaze.png by default"},
    ),
    "merge": _Command(commands.merge, (*_RUN, "step"), ("workdir",), ("RUN_A", "RUN_B"), _NEW),
    "grow": _Command(commands.grow, ("workdir", "step", "multiplier"), ("workdir", "multiplier"), ("RUN",), _NEW),
    "prune": _Command(
        commands.prune, ("workdir", "step", "multiplier", "text", "text_file"), ("workdir",), ("RUN",), _NEW
    ),
    "import": _Command(commands.import_weights, (*_CONFIG, "workdir", "n_layer"), ("workdir",), ("FILE",), _NEW),
    "export": _Command(
        commands.export_weights,
        (*_RUN, "step", "output", "format"),
        ("workdir", "output"),
        help={"output": "a .safetensors file", "format": "official (the default), or native, which bdh.load takes"},
    ),
    "benchmark": _Command(commands.benchmark, ("backend", "cases", "repeats")),
    "check": _Command(commands.check, ("backend", "cases", "repeats", "output"), help={"output": "a Markdown file"}),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see {self.prog} --help")


def _parser(name: str | None) -> _Parser:
    """The parser of one command, or one that knows every flag, to find the command among them.

    A flag may stand before the command or between its operands. argparse's subparsers allow neither.
    """
    if name is None:
        listing = "\n".join(f"  {name:<13}{command.run.__doc__}" for name, command in _COMMANDS.items())
        usage, description = "bdh COMMAND [flags]", f"commands:\n{listing}\n\n`bdh COMMAND --help` lists its flags."
    else:
        command = _COMMANDS[name]
        usage, description = " ".join(["bdh", name, *command.operands, "[flags]"]), command.run.__doc__ or ""
        description += "\n\n--config.a.b=value sets any option." if "config" in command.flags else ""
    parser = _Parser(
        f"bdh {name or ''}".strip(),
        usage,
        description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help=argparse.SUPPRESS)
    if name is None:
        parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    for flag in _COMMANDS[name].flags if name else _FLAGS:
        spellings = dict.fromkeys([f"--{flag}", f"--{flag.replace('_', '-')}", *["-c"] * (flag == "config")])
        help = _COMMANDS[name].help.get(flag, _FLAGS[flag].get("help")) if name else argparse.SUPPRESS
        parser.add_argument(*spellings, **{**_FLAGS[flag], "help": help})
    return parser


def _print_help(name: str | None) -> None:
    _parser(name).print_help()
    if name is None or _COMMANDS[name].trains:
        presets = {key: line for key, line in preset_summaries().items() if name != "vision" or "vision/" in key}
        print("\npresets, for --config:", *(f"  {key:<28}{line}" for key, line in presets.items()), sep="\n")


def _take_overrides(arguments: Sequence[str]) -> tuple[dict[str, Text], list[str]]:
    """Separates `--config.a.b=value` and `--config.a.b value` from the other arguments."""
    overrides, rest, queue = {}, [], list(arguments)
    while queue:
        argument = queue.pop(0)
        if not argument.startswith("--config."):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals:
            bare = not queue or queue[0].startswith("--") or queue[0] == "-c"
            value = "true" if bare else queue.pop(0)
        overrides[key] = Text(value)
    return overrides, rest


def _run(arguments: Sequence[str]) -> None:
    overrides, rest = _take_overrides(arguments)
    found, _ = _parser(None).parse_known_intermixed_args(rest)
    name = found.words[0] if found.words else None
    if found.version:
        return print(f"bdh {importlib.metadata.version('bdh')}")
    if name not in _COMMANDS:
        if name is None and (found.help or not arguments):
            return _print_help(None)
        raise Error(
            f"{f'unknown command {name}' if name else 'no command given'}; choose one of {', '.join(_COMMANDS)}"
        )
    command, parser = _COMMANDS[name], _parser(name)
    flags = parser.parse_intermixed_args(rest)
    if flags.help:
        return _print_help(name)
    given, repeats = len(flags.words) - 1, any(operand.endswith("…") for operand in command.operands)
    if given < len(command.operands) or (given > len(command.operands) and not repeats):
        parser.error(f"{name} takes {' '.join(command.operands) or 'only flags'}, but got {flags.words[1:]}")
    if overrides and "config" not in command.flags:
        parser.error(f"{name} takes no --config flags")
    for flag in command.required:
        if getattr(flags, flag) is None:
            parser.error(f"{name} needs --{flag}")
    for flag, key in {"backend": "runtime.backend", **{flag: f"generation.{flag}" for flag in _SAMPLING}}.items():
        if getattr(flags, flag, None) is not None:
            overrides[key] = Text(getattr(flags, flag))
    stops = {"generation.stop": flags.stop} if getattr(flags, "stop", None) else {}
    flags.sources = [*(getattr(flags, "config", None) or []), overrides | stops]
    return command.run(flags)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code: 2 for a user's mistake."""
    for stream in (sys.stdout, sys.stderr):  # generated text must not depend on the locale's repertoire
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    owned = OWNS_PROCESS.set(True)
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except Error as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if hosts := sys.modules.get("bdh.hosts"):  # not imported here, since that would load JAX
            hosts.abandon(2)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `bdh generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        OWNS_PROCESS.reset(owned)
    return 0

"""Reading a command line; help and exit codes."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from bdh.cli.command import COMMANDS
from bdh.config.files import preset_summaries
from bdh.config.values import Text
from bdh.errors import Error
from bdh.training.signals import OWNS_PROCESS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see {self.prog} --help")


def _parser(name: str | None) -> _Parser:
    """The parser of one command, or one that knows every flag, to find the command among them.

    A flag may stand before the command or between its operands. argparse's subparsers allow neither.
    """
    if name is None:
        listing = "\n".join(f"  {name:<13}{command.run.__doc__}" for name, command in COMMANDS.items())
        usage, description = "bdh COMMAND [flags]", f"commands:\n{listing}\n\n`bdh COMMAND --help` lists its flags."
    else:
        command = COMMANDS[name]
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
    every = {flag.name: flag for command in COMMANDS.values() for flag in command.flags.values()}
    for flag in (COMMANDS[name].flags if name else every).values():
        spellings = dict.fromkeys(
            [f"--{flag.name}", f"--{flag.name.replace('_', '-')}", *["-c"] * (flag.name == "config")]
        )
        argument: dict[str, Any] = flag.argument if name else flag.argument | {"help": argparse.SUPPRESS}
        parser.add_argument(*spellings, **argument)
    return parser


def _print_help(name: str | None) -> None:
    _parser(name).print_help()
    if name is None or COMMANDS[name].lists_presets:
        presets = {key: line for key, line in preset_summaries().items() if name != "vision" or "vision/" in key}
        print("\npresets, for --config:", *(f"  {key:<28}{line}" for key, line in presets.items()), sep="\n")


def _take_overrides(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Separates `--config.a.b=value` and `--config.a.b value` from the other arguments."""
    overrides, rest, queue = dict[str, Any](), [], list(arguments)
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
    if name not in COMMANDS:
        if name is None and (found.help or not arguments):
            return _print_help(None)
        raise Error(f"{f'unknown command {name}' if name else 'no command given'}; choose one of {', '.join(COMMANDS)}")
    command, parser = COMMANDS[name], _parser(name)
    flags = parser.parse_intermixed_args(rest)
    if flags.help:
        return _print_help(name)
    given, repeats = len(flags.words) - 1, any(operand.endswith("…") for operand in command.operands)
    least = sum(not operand.startswith("[") for operand in command.operands)
    if given < least or (given > len(command.operands) and not repeats):
        parser.error(f"{name} takes {' '.join(command.operands) or 'only flags'}, but got {flags.words[1:]}")
    if overrides and "config" not in command.flags:
        parser.error(f"{name} takes no --config flags")
    for flag in command.flags.values():
        if (value := getattr(flags, flag.name)) is None and flag.required:
            parser.error(f"{name} needs --{flag.name}")
        if value is not None and flag.sets:
            overrides[flag.sets] = Text(value) if isinstance(value, str) else value
    flags.sources = [*(getattr(flags, "config", None) or []), overrides]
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
        if hosts := sys.modules.get("bdh.runtime.hosts"):  # not imported here, since that would load JAX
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

"""Declaring a command, and the flags that several have."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

Run = Callable[[argparse.Namespace], None]


class Flag(NamedTuple):
    name: str
    argument: dict[str, Any]  # for argparse
    required: bool = False
    sets: str | None = None  # the config key that it is short for


def flag(name: str, help: str, *, required: bool = False, sets: str | None = None, **argument: Any) -> Flag:
    return Flag(name, {"help": help, **argument}, required, sets)


class Command(NamedTuple):
    run: Run  # its docstring is the help
    flags: dict[str, Flag]
    operands: tuple[str, ...]  # a last one may repeat if it ends in …, or be left out if it is in brackets
    lists_presets: bool


COMMANDS: dict[str, Command] = {}


def command(usage: str, *flags: Flag, lists_presets: bool = False) -> Callable[[Run], Run]:
    """`usage` is the command's name and its operands."""

    def register(run: Run) -> Run:
        name, *operands = usage.split()
        COMMANDS[name] = Command(run, {each.name: each for each in flags}, tuple(operands), lists_presets)
        return run

    return register


BACKEND = flag("backend", "auto, cpu, cuda, rocm or tpu", sets="runtime.backend")
CONFIG = (
    flag("config", "a .py, .toml or .json file, or a preset; repeatable", action="append", metavar="FILE"),
    BACKEND,
)
TRUST = flag("trust_code", "let a run folder run its code, fetch its data and follow its links", action="store_true")


def workdir(help: str, required: bool = True) -> Flag:
    return flag("workdir", help, required=required, metavar="DIR")

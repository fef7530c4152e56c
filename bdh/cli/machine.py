"""The commands that measure this machine."""

import argparse

from bdh.cli.command import BACKEND, command, flag

_TIMING = (
    BACKEND,
    flag("cases", "names, with commas between them; the quick ones by default"),
    flag("repeats", "timed rounds of each case", type=int),
)


@command("benchmark", *_TIMING)
def benchmark(flags: argparse.Namespace) -> None:
    """Measure speed and memory on this machine."""
    from bdh.benchmark import report

    report.run(flags.cases and flags.cases.split(","), flags.repeats, flags.backend)


@command("check", *_TIMING, flag("output", "a Markdown file", metavar="FILE"))
def check(flags: argparse.Namespace) -> None:
    """Check parity, train briefly and benchmark on this machine's device, into a Markdown file."""
    from bdh.benchmark.check import run

    print(run(flags.output, flags.cases and flags.cases.split(","), flags.repeats, flags.backend))

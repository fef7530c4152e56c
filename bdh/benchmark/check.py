"""`bdh check`: everything that we want to know of a new device, in one Markdown file."""

import datetime
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bdh.benchmark import report
from bdh.errors import Error
from bdh.runtime.files import write_atomically


def _checks(backend: str) -> list[tuple[str, str, bool]]:
    rows = []
    command = [sys.executable, "-m", "bdh.benchmark.parity", backend]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith('["'):
                rows.append(json.loads(line))
                print(*rows[-1][:2], sep=": ", file=sys.stderr)
    if process.returncode:
        rows.append(("the remaining checks", f"ended with exit code {process.returncode}", False))
    return rows


def run(output: str | None, cases: Sequence[str] | None, repeats: int | None, backend: str | None) -> Path:
    """Writes the file whatever fails, and then raises if a check did."""
    path = Path(output or "bdh-check.md").expanduser()
    if path.exists():
        raise Error(f"{path} exists; move it, or choose another --output")
    report.check_request(cases, repeats)
    machine = report.find_machine(backend)
    cases = cases or ["tiny", "small", *["official"] * (machine.platform != "cpu"), "decode"]
    rows = _checks(machine.platform)
    lines = [
        f"## {machine.devices} × {machine.device}\n",
        f"From `bdh check` on {datetime.date.today()}. Errors are relative to plain autodiff in float32 on the CPU.\n",
        "| Check | Result | Passed |\n|---|---|---|",
        *(f"| {check} | {result} | {'yes' if passed else '**no**'} |" for check, result, passed in rows),
        "\n" + report.measure(cases, repeats, machine),
    ]
    write_atomically(path, "\n".join(lines))
    if failed := [check for check, _, passed in rows if not passed]:
        raise Error(f"{len(failed)} of the checks failed, such as {failed[0]}; see {path}")
    return path

"""Writes docs/config.md from the option dataclasses: python docs/make_config_reference.py"""

import itertools
from collections.abc import Iterator
from pathlib import Path

from bdh.config.options import Field, walk
from bdh.config.values import describe
from bdh.runs.kinds import KINDS
from bdh.training.config import RunConfig

INTRODUCTION = """# Config reference

`docs/make_config_reference.py` generates this page from the dataclasses. The defaults are the built-in
ones, over which `configs/base.py`, `configs/vision/base.py` or `configs/sudoku.py` always applies.
[Training](training.md#configs) explains layering and flags. A key marked † may change when a run resumes.
"""


def row(key: str, field: Field, free: bool) -> str:
    rules = field.rules
    values = describe(field.type).removeprefix("one of ") + (f", {rules.check.wording}" if rules.check else "")
    only = f" Only for type {', '.join(rules.only)}." if rules.only else ""
    return f"| `{key.rpartition('.')[2]}`{' †' * free} | `{field.default!r}` | {values} | {rules.help}{only} |"


def section(title: str, options: list[tuple[str, Field, bool]]) -> Iterator[str]:
    def table_of(option: tuple[str, Field, bool]) -> str:
        return option[0].rpartition(".")[0]

    yield f"## {title}\n"
    for table, members in itertools.groupby(sorted(options, key=table_of), table_of):
        yield f"### `{table}`\n" if table else "### Top level\n"
        yield "| Key | Default | Values | Meaning |\n|---|---|---|---|"
        yield "\n".join(row(*member) for member in members) + "\n"


def render() -> str:
    shared = list(walk(RunConfig))
    parts = [INTRODUCTION, *section("Every run", shared)]
    for name, kind in KINDS.items():
        own = [option for option in walk(kind.schema) if option[0] not in {key for key, _, _ in shared}]
        parts += section(f"{name.capitalize()} runs", own)
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(render(), encoding="utf-8")

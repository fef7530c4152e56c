"""Rows of settings and results as text. In every format, a user's text stays text."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence

from bdh.errors import Error
from bdh.json_types import Json

_LONGEST = 60  # characters of a cell, except in csv
_HEADINGS = {"flops": "FLOPs"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "…": r"\ldots{}"}
_LATEX |= {"*": "{*}"} | {char: f"\\{char}" for char in "&%$#_{}"}


def _spelled(value: Json) -> str:
    return value if isinstance(value, str) else "None" if value is None else json.dumps(value, ensure_ascii=False)


def cell(value: Json) -> str:
    """A setting's value on one short line."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in _spelled(value)[: _LONGEST + 1])
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def plain_text(text: str) -> str:
    """For matplotlib, which takes $ for TeX, and leaves a label out of the legend if it starts with _."""
    return " " * text.startswith("_") + text.replace("$", r"\$")


def _figure(name: str, row: Mapping[str, Json]) -> str:
    value, spread = row[name], row.get(f"{name}_std")
    if value is None:
        return ""
    if f"{name}_std" in row:
        return f"{value:.3f}" + ("" if spread is None else f" ± {spread:.3f}")
    return f"{value:.3g}" if name == "flops" or value < 10 else f"{value:,.0f}"


def _csv(rows: Sequence[Mapping[str, Json]], settings: int) -> str:
    def field(value: Json) -> Json:  # a spreadsheet runs a text that starts with one of these
        if isinstance(value, int | float) and not isinstance(value, bool):
            return value
        return re.sub(r"^(?=\s*[-=+@]|[\t\r])", "'", _spelled(value))

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(field, rows[0]))
    for row in rows:
        writer.writerow("" if v is None and index >= settings else field(v) for index, v in enumerate(row.values()))
    return text.getvalue()


def _aligned(grid: list[list[str]], settings: int) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*grid, strict=True)]
    return [
        [(text.ljust if index < settings else text.rjust)(widths[index]) for index, text in enumerate(line)]
        for line in grid
    ]


def render(rows: Sequence[Mapping[str, Json]], format: str, settings: int) -> str:
    """The first `settings` columns are config values. The others are figures, and `name_std` is the spread of one."""
    if format == "csv":
        return _csv(rows, settings)
    keys, names = list(rows[0])[:settings], [name for name in list(rows[0])[settings:] if not name.endswith("_std")]
    grid = [[*map(cell, keys), *(_HEADINGS.get(name, name) for name in names)]]
    grid += [[*(cell(row[key]) for key in keys), *(_figure(name, row) for name in names)] for row in rows]
    if format == "terminal":
        lines = ["  ".join(line).rstrip() for line in _aligned(grid, settings)]
    elif format == "markdown":
        escaped = [
            [re.sub(r"([\\`*\[\]<>|&$~!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text) for text in line] for line in grid
        ]
        head, *body = _aligned(escaped, settings)
        rule = ["-" * (len(text) - 1) + ("-" if index < settings else ":") for index, text in enumerate(head)]
        lines = [f"| {' | '.join(line)} |" for line in (head, rule, *body)]
    elif format == "latex":
        escaped = [[text.translate(str.maketrans(_LATEX)) for text in line] for line in grid]  # type: ignore[arg-type]
        top, *rest = (" & ".join(line) + r" \\" for line in _aligned(escaped, settings))
        columns = "l" * settings + "r" * len(names)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", top, r"\hline", *rest, r"\hline", r"\end{tabular}"]
    else:
        raise Error(f"the format must be terminal, csv, markdown or latex, not {format!r}")
    return "\n".join(lines) + "\n"

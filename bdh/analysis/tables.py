"""Rows of settings and results as text. In every format, a user's text stays text."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bdh.errors import Error
from bdh.json_types import Json

_LONGEST = 60  # characters of a cell, except in csv
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "…": r"\ldots{}"}
_LATEX |= {"*": "{*}", "−": "$-$", "Δ": r"$\Delta$", "–": "--"} | {char: f"\\{char}" for char in "&%$#_{}"}
_PARTS = {"metric": ("", "_std"), "diff": ("", "_low", "_high")}  # the keys of a row that make one cell

Rows = Sequence[Mapping[str, Json]]


class Column(NamedTuple):
    name: str  # its key in a row
    kind: str  # setting, count or metric; or a metric's seeds, diff or wins
    heading: str | None = None
    best: frozenset[int] = frozenset()  # the rows to put in bold


def _spelled(value: Json) -> str:
    return value if isinstance(value, str) else "None" if value is None else json.dumps(value, ensure_ascii=False)


def cell(value: Json) -> str:
    """A setting's value on one short line."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in _spelled(value)[: _LONGEST + 1])
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def plain_text(text: str) -> str:
    """For matplotlib, which takes $ for TeX, and leaves a label out of the legend if it starts with _."""
    return " " * text.startswith("_") + text.replace("$", r"\$")


def _decimals(values: Sequence[float | None], digits: int, most: int) -> int:
    """For a whole column: enough for `digits` of the largest value, and no more than `most` unless that is tiny."""
    largest = max((abs(value) for value in values if value), default=1)
    wanted = digits - 1 - math.floor(math.log10(largest))
    return max(0, min(wanted, most), wanted - digits + 2)


def _settings(values: Sequence[Json], for_paper: bool) -> list[str]:
    if not for_paper:
        return list(map(cell, values))
    numbers = [value for value in values if isinstance(value, float)]
    decimals = max((len(np.format_float_positional(value, 10).partition(".")[2]) for value in numbers), default=0)
    return ["–" if v is None else f"{v:.{decimals}f}" if isinstance(v, float) else cell(v) for v in values]


def _cells(rows: Rows, column: Column, for_paper: bool) -> list[str]:
    """Its heading, and then its text in each row."""
    name, values = column.name, [row[column.name] for row in rows]
    metric = name.removesuffix("_by_seed").removesuffix(f"_{column.kind}")
    if column.kind == "setting":
        return [cell(column.heading or name), *_settings(values, for_paper)]
    if column.kind == "count":
        power = min(int(math.log10(max(filter(None, values), default=1))) // 3, 7) if name == "flops" else 0
        unit, decimals = " kMGTPEZ"[power].strip(), _decimals([v and v / 1000**power for v in values], 3, 2)
        decimals *= name in ("flops", "seconds")
        heading = f"{unit}FLOPs" if name == "flops" else name
        heading = f"{column.heading} ({unit})" if column.heading and unit else column.heading or heading
        return [cell(heading), *("" if v is None else f"{v / 1000**power:,.{decimals}f}" for v in values)]
    decimals = _decimals([row[metric] for row in rows], 4, 3)
    if column.kind == "diff":
        decimals = max(decimals, _decimals(values, 2, 6))

    def number(value: float | None, sign: str = "") -> str:
        return "–" if value is None else f"{value:{sign}.{decimals}f}".replace("-", "−" if for_paper else "-")

    def text(row: Mapping[str, Json]) -> str:
        match column.kind:
            case "seeds":
                return " ".join(map(number, row[name].values()))
            case "diff":
                return "{} [{}, {}]".format(*(number(row[name + part], "+") for part in _PARTS["diff"]))
            case "wins":
                return f"{row[name]}/{row[f'{metric}_pairs']}"
        return " ± ".join(number(row[name + part]) for part in _PARTS["metric"] if row[name + part] is not None)

    heading = {"seeds": f"{metric} by seed", "diff": f"Δ {metric} [95%]", "wins": "wins"}.get(column.kind, name)
    heading = heading.replace("_", " ").replace("test/", "test ") if for_paper else heading
    return [cell(column.heading or heading), *("" if row[name] is None else text(row) for row in rows)]


def csv_line(values: Iterable[Json]) -> str:
    def field(value: Json) -> Json:  # a spreadsheet runs a text that starts with one of these
        if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
            return value
        return re.sub(r"^(?=\s*[-=+@]|[\t\r])", "'", _spelled(value))

    csv.writer(text := io.StringIO()).writerow(map(field, values))
    return text.getvalue().removesuffix("\r\n")


def _csv(rows: Rows, columns: Sequence[Column]) -> str:
    """With a column for each number."""
    table: dict[str, list[Json]] = {}
    for name, kind, heading, _ in columns:
        if kind == "seeds":
            for seed in dict.fromkeys(seed for row in rows for seed in row[name]):
                table[f"{name.removesuffix('_by_seed')}_seed_{seed}"] = [row[name].get(seed) for row in rows]
            continue
        for part in _PARTS.get(kind, [""]):
            table[(heading or name) + part] = [
                _spelled(None) if kind == "setting" and row[name] is None else row[name + part] for row in rows
            ]
    return "".join(csv_line(line) + "\n" for line in [table, *zip(*table.values(), strict=True)])


def _marked_up(text: str, format: str, bold: bool) -> str:
    if format == "markdown":
        text = re.sub(r"([\\`*\[\]<>|&$~!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
    elif format == "latex":
        text = text.translate(str.maketrans(_LATEX))  # type: ignore[arg-type]
    mean, space, rest = text.partition(" ")
    marked = {"markdown": f"**{mean}**", "latex": rf"\textbf{{{mean}}}"}.get(format, mean)
    return marked + space + rest if bold else text


def render(rows: Rows, columns: Sequence[Column], format: str) -> str:
    if format == "csv":
        return _csv(rows, columns)
    if format not in ("terminal", "markdown", "latex"):
        raise Error(f"the format must be terminal, csv, markdown or latex, not {format!r}")
    aligned, lefts = [], [column.kind == "setting" for column in columns]
    for column, left in zip(columns, lefts, strict=True):
        heading, *cells = _cells(rows, column, for_paper=format == "latex")
        cells = [text or "–" * (format == "latex") for text in cells]
        texts = [_marked_up(text, format, row in column.best) for row, text in enumerate([heading, *cells], -1)]
        width = max(3, *map(len, texts))
        aligned.append([text.ljust(width) if left else text.rjust(width) for text in texts])
    head, *body = zip(*aligned, strict=True)
    if format == "terminal":
        lines = ["  ".join(line).rstrip() for line in (head, *body)]
    elif format == "markdown":
        rule = ["-" * (len(text) - 1) + ("-" if left else ":") for text, left in zip(head, lefts, strict=True)]
        lines = [f"| {' | '.join(line)} |" for line in (head, rule, *body)]
    else:
        top, *rest = (" & ".join(line) + r" \\" for line in (head, *body))
        begin = rf"\begin{{tabular}}{{{''.join('l' if left else 'r' for left in lefts)}}}"
        lines = [begin, r"\toprule", top, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"

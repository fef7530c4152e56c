"""Turning values from files and text from flags into an option's declared type.

A flag is text, and arrives as typed. It is a list if it is written as one, as in `["a", "b"]`. Numbers and names need
only the commas.
"""

import ast
import contextlib
import json
import numbers
import os
import re
import types
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, NewType

from bdh.config import code
from bdh.errors import Error

Name = NewType("Name", str)  # of a language or a field: in a flag, a comma ends it


class Text(str):
    """A value typed on the command line or in a variable, still to be parsed."""


_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
_LITERAL = re.compile(rf"{_NUMBER}(, ?{_NUMBER})*|\[.*\]|\(.*,.*\)|\{{.*\}}|\".*\"|'.*'", re.DOTALL)


def parse(text: str) -> Any:
    """For a key without a type: the number, truth value, list, table or quoted string that `text` spells, or itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (json.loads, ast.literal_eval) if _LITERAL.fullmatch(text) else ():
        mistakes = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*mistakes), warnings.catch_warnings(action="ignore"):
            json.dumps(value := read(text))  # which refuses Python's other literals, such as a set
            return value
    return str(text)


def quoted_list(text: str) -> list[str] | None:
    """The strings in `["a", "b"]`; None for any other text."""
    value = parse(text)
    return value if isinstance(value, list) and all(isinstance(item, str) for item in value) else None


def coerce(value: Any, kind: Any, key: str) -> Any:
    """`value` as the type `kind`, or an error that names `key`. A reference to code is loaded."""
    try:
        if not takes_code(kind):
            return _convert(value, kind)
        if isinstance(value, code.Reference) or callable(value):
            return value
        if isinstance(value, str) and all(code.split(value)):
            return code.load(str(value), key)
        return _convert(value, _built_in(kind))
    except (TypeError, ValueError, OverflowError):
        raise Error(f"{key} must be {describe(kind)}, not {value!r}") from None


def takes_code(kind: Any) -> bool:
    """Whether a type is `Literal[…] | Code` or `Code | None`."""
    return any(typing.get_origin(each) is Callable for each in typing.get_args(kind))


def _built_in(kind: Any) -> Any:
    """The type of what may stand in the place of code."""
    return type(None) if type(None) in typing.get_args(kind) else typing.get_args(kind)[0]


def takes_text(kind: Any) -> bool:
    return kind is str or (not takes_code(kind) and any(map(takes_text, typing.get_args(kind))))


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        cleared = value is None or (isinstance(value, Text) and value == "None")
        return None if cleared else _convert(value, arguments[0])
    if kind in (str, Name) and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if origin is Literal and isinstance(value, str) and value.lower() in arguments:
        return value.lower()
    if origin is tuple:
        return tuple(_convert(item, arguments[0]) for item in _items(value, arguments[0]))
    if isinstance(value, Text):
        value = float(value) if kind in (int, float) else parse(value)
    if kind is type(None) and value is None:
        return None
    if origin is dict and isinstance(value, Mapping):
        return dict(value)
    if kind is bool and value in (True, False):
        return bool(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if kind is float:
            return float(value)
        if kind is int and float(value).is_integer():
            return int(value)  # type: ignore[call-overload]
    raise TypeError


def _items(value: Any, kind: Any) -> list[Any]:
    if not isinstance(value, Text):
        return list(value) if isinstance(value, list | tuple) else [value]
    if (strings := quoted_list(value)) is not None:
        return strings
    if kind is str or (kind is Name and "," not in value):
        return [value]
    listed = value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value
    return [Text(item.strip()) for item in listed.split(",") if item.strip()]


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if takes_code(kind):
        return f"{describe(_built_in(kind))}, file.py:Name or package.module:Name"
    if origin in (types.UnionType, typing.Union):
        return f"{describe(arguments[0])} or None"
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is tuple:
        return f"a list, each {describe(arguments[0])}"
    names = {int: "an integer", float: "a number", bool: "true or false", str: "a string", Name: "a name"}
    return "None" if kind is type(None) else names.get(kind, "a table")

"""Turning a live class or function into a file that a run folder can keep.

Source is preferred, since it outlives versions of Python: the module's file, or for a notebook or a script
just the definitions that are needed. Each is run and compared with the live object. What has no faithful
source, such as a closure or a lambda, is pickled.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import linecache
import site
import symtable
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path

import cloudpickle
import numpy as np

from bdh.config import code
from bdh.config.code import Code, Reference
from bdh.errors import Error, first_line

_LITERALS = (bool, int, float, complex, str, bytes, type(None))
# The instructions that stay the same whether a definition is compiled alone or within its module.
_STABLE = ("BINARY", "UNARY", "COMPARE", "IS_OP", "BUILD", "LOAD_CONST", "LOAD_SMALL", "LOAD_FAST", "STORE_FAST")


def capture(given: Code, key: str) -> Reference:
    """A reference whose `content` recreates the object, unless that comes from an installed library."""
    if isinstance(given, Reference) and given.content is not None:
        return given
    value = code.value_of(given)
    assert callable(value)
    if _installed(value) and (isinstance(given, Reference) or _is_importable(value)):
        return given if isinstance(given, Reference) else Reference.of(_import_path(value), value, None)
    expected = fingerprint(value)
    for find_source in (_module_file, _definitions):
        with contextlib.suppress(LookupError, OSError, SyntaxError, TypeError, Error):
            text, content = find_source(value)
            if fingerprint(code.load(text, key, content).value) == expected:
                return Reference.of(text, value, content)
    name = code.name_of(value).strip("<>")
    header = f"{code.PYTHON} {hashlib.sha256(expected.encode()).hexdigest()}\n"
    try:
        return Reference.of(f"{name}{code.PICKLE}:{name}", value, header.encode() + _pickled(value))
    except Exception as error:
        raise Error(f"{key}: {name} cannot be stored ({first_line(error)}); define it in a file") from error


def _module(value: object) -> types.ModuleType | None:
    return value if isinstance(value, types.ModuleType) else sys.modules.get(getattr(value, "__module__", None) or "")


def _installed(value: object) -> bool:
    module = _module(value)
    if module is None or module.__name__ == "__main__":
        return False
    if module.__name__.partition(".")[0] in ("bdh", *sys.stdlib_module_names):
        return True
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
    return any(Path(getattr(module, "__file__", None) or "").is_relative_to(folder) for folder in libraries)


def _is_importable(value: object) -> bool:
    return getattr(_module(value), getattr(value, "__name__", ""), None) is value


def _import_path(value: Callable[..., object]) -> str:
    module = "bdh" if getattr(sys.modules["bdh"], value.__name__, None) is value else value.__module__
    return f"{module}:{value.__name__}"


def _module_file(value: Callable[..., object]) -> tuple[str, bytes]:
    names = vars(_module(value))
    running = names["__name__"] == "__main__" or getattr(names.get("__spec__"), "_initializing", False)
    if running or not _is_importable(value):  # it is the script that trains, so running it again would train again
        raise LookupError(value)
    if "__source__" in names:
        return f"{Path(names['__file__']).name.removesuffix('.py')}.py:{value.__name__}", names["__source__"]
    return _import_path(value), Path(names["__file__"]).read_bytes()


def _functions(value: object) -> Iterator[types.FunctionType]:
    """A function, or the methods written in a class, without their decorators."""
    for member in vars(value).values() if isinstance(value, type) else [value]:
        for attribute in ("fget", "func", "__func__", "wrapped"):  # properties and static methods; the last is Flax's
            member = getattr(member, attribute, member)
            member = getattr(member, "fget", member)
        function = inspect.unwrap(member) if callable(member) else member
        if isinstance(function, types.FunctionType) and function.__code__.co_name == function.__name__:
            generated = function.__name__ in ("__init__", "__eq__", "__hash__", "__repr__", "__new__")
            if not (generated and function.__code__.co_filename == "<string>") and not _installed(function):
                yield function


def _statement(value: Callable[..., object]) -> tuple[str, dict[str, object]]:
    """The top-level `def` or `class` that made `value`, and the globals that it saw.

    It is found through a function's code, since `inspect` cannot find a class in a notebook's cell.
    """
    for function in _functions(value):
        lines = linecache.getlines(function.__code__.co_filename)
        for node in ast.parse("".join(lines)).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == value.__name__:
                first = min(each.lineno for each in (node, *node.decorator_list))
                if first <= function.__code__.co_firstlineno <= (node.end_lineno or first):
                    return "".join(lines[first - 1 : node.end_lineno]).rstrip() + "\n", function.__globals__
    raise LookupError(value)


def _globals_used(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _globals_used(child)


def _definitions(value: Callable[..., object]) -> tuple[str, bytes]:
    """A file with the definition of `value`, after the imports, constants and definitions that it uses."""
    seen: set[str] = set()
    heading: list[str] = []
    definitions: list[str] = []

    def add(name: str, found: object) -> None:
        if name in seen:
            return
        seen.add(name)
        if isinstance(found, types.ModuleType):
            heading.append(f"import {found.__name__}" + f" as {name}" * (name != found.__name__))
        elif callable(found) and _installed(found) and _is_importable(found):
            module, own_name = code.split(_import_path(found))
            heading.append(f"from {module} import {own_name}" + f" as {name}" * (name != own_name))
        elif callable(found):
            statement, names = _statement(found)
            for used in _globals_used(symtable.symtable(statement, name, "exec")):
                if used in names and not used.startswith("__"):
                    add(used, names[used])
            definitions.append(statement)
        else:
            heading.append(f"{name} = {found!r}")

    name = code.name_of(value)
    add(name, value)
    return f"{name}.py:{name}", "\n\n".join(["".join(f"{line}\n" for line in sorted(heading)), *definitions]).encode()


def _pickled(value: object) -> bytes:
    module = _module(value)
    if module is None or _installed(module):
        return cloudpickle.dumps(value)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def fingerprint(value: object, within: tuple[object, ...] = ()) -> str:
    """What an object computes, as far as its code and the values that this uses can tell."""
    if any(value is outer for outer in within):
        return "…"

    def of(*parts: object) -> str:
        return f"({', '.join(fingerprint(part, (*within, value)) for part in parts)})"

    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, list | tuple | dict):
        return of(*(value.items() if isinstance(value, dict) else value))
    if isinstance(value, types.CodeType):
        steps = [(op.opname, op.argval) for op in dis.get_instructions(value) if op.opname.startswith(_STABLE)]
        return of(value.co_names, *steps)
    if isinstance(value, functools.partial):
        return of(value.func, value.args, value.keywords)
    if isinstance(value, types.ModuleType) or (_installed(value) and _is_importable(value)):
        return value.__name__  # type: ignore[attr-defined]
    if isinstance(value, type):
        constants = {name: each for name, each in vars(value).items() if name[0] != "_" and not callable(each)}
        return of(value.__bases__, constants, *_functions(value))
    if isinstance(value, types.FunctionType) and not hasattr(value, "__wrapped__"):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return of(value.__code__, value.__defaults__, value.__kwdefaults__, cells, used)
    if callable(value):
        return (
            of(value.__wrapped__) if hasattr(value, "__wrapped__") else of(type(value), getattr(value, "__dict__", 0))
        )
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    return type(value).__name__


def _names(compiled: types.CodeType) -> Iterator[str]:
    for op in dis.get_instructions(compiled):
        if op.opname == "LOAD_GLOBAL":
            yield op.argval
        elif isinstance(op.argval, types.CodeType):
            yield from _names(op.argval)

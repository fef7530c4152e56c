"""Options whose value is the user's own code: `file.py:Name`, `package.module:Name`, or the object itself."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import io
import platform
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bdh.errors import Error, first_line
from bdh.migration import Unpickler

Code = str | Callable[..., object]

PICKLE = ".pickle"
PYTHON = ".".join(platform.python_version_tuple()[:2])  # a pickled function runs only on the version that made it


class Reference(str):
    """A name such as "mine.py:Decaying", with the object that it stood for when it was read.

    Attributes:
        value: the class or function.
        content: the file that defines it, or None for an installed library's.
    """

    value: Callable[..., object]
    content: bytes | None

    @classmethod
    def of(cls, text: str, value: Callable[..., object], content: bytes | None) -> "Reference":
        reference = cls(text)
        reference.value, reference.content = value, content
        return reference

    def __eq__(self, other: object) -> bool:  # jit must not take an edited file for the one that it has compiled
        return super().__eq__(other) is True and getattr(other, "value", self.value) is self.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __deepcopy__(self, memo: object) -> "Reference":
        return self


class Inert(str):
    """A `task.type` that looks like a reference, but is only an option of a task that was given as an object."""


def value_of(code: Code) -> Code:
    """The class or function behind a reference. A built-in part's name stays as it is."""
    return code.value if isinstance(code, Reference) else code


def name_of(code: Code) -> str:
    return str(code) if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)


def parameters(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)


def needs(function: Callable[..., object], name: str) -> bool:
    parameter = inspect.signature(function).parameters[name]
    return parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD


def with_options(
    function: Callable[..., Any], offered: Mapping[str, object], options: Mapping[str, object], key: str, table: str
) -> Callable[..., Any]:
    """`function` with all `options`, and what it names of the `offered`. The two keys are for messages."""
    names, signature = parameters(function), inspect.signature(function)
    given = {name: value for name, value in offered.items() if name in names} | dict(options)
    try:
        signature.bind_partial(**given)
        signature.bind(**given)
    except TypeError as error:
        takes = ", ".join(name for name in names if name not in offered) or "none"
        raise Error(f"{table} does not suit {key}: {error}; its options are {takes}") from error
    return functools.partial(function, **given)


def split(text: str) -> tuple[str, str]:
    """The file or module, and the name in it."""
    place, _, name = text.rpartition(":")
    return place.strip(), name.strip()


def names_file(text: str) -> bool:
    return split(text)[0].lower().endswith((".py", PICKLE))


def load(text: str, key: str, content: bytes | None = None) -> Reference:
    """Runs the code that `text` names, or `content` in its place. `key` is the option, for messages."""
    place, name = split(text)
    path = Path(place).expanduser()
    if content is None and names_file(text):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise Error(f"{key}: {place} cannot be read: {error.strerror}") from error
    try:
        if content is None:
            with _importing_from(Path.cwd()):
                module: object = importlib.import_module(place)
        elif place.endswith(PICKLE):
            module = types.SimpleNamespace(**{name: _unpickle(content)})
        elif names_file(text):
            with _importing_from(path.parent.resolve()):
                module = _execute(content, str(path), "")
        else:
            module = _execute(content, place, place.rpartition(".")[0])
    except Exception as error:
        raise Error(f"{key}: {place} cannot be loaded: {type(error).__name__}: {first_line(error)}") from error
    try:
        value = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [each for each, found in vars(module).items() if callable(found) and not each.startswith("_")]
        raise Error(f"{key}: {place} defines no {name}; it has {', '.join(own[-8:]) or 'nothing'}") from None
    if not callable(value):
        raise Error(f"{key}: {text} is a {type(value).__name__}, not a class or function")
    return Reference.of(text, value, content)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """As under `python file.py` or `python -m`, though a file there never hides an installed package."""
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _execute(source: bytes, filename: str, package: str) -> types.ModuleType:
    """One module for each content, so that an unchanged file gives the same classes and an edited one new ones."""
    name = f"_bdh_code_{hashlib.sha256(package.encode() + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)  # dataclasses look their module up while it runs
        vars(module).update(__file__=filename, __package__=package, __source__=source)
        try:
            exec(compile(source, filename, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@functools.cache
def _unpickle(content: bytes) -> object:
    header, _, data = content.partition(b"\n")
    if (version := header.split()[0].decode()) != PYTHON:
        raise ValueError(f"it was pickled by Python {version}; use that, or give the option again as file.py:Name")
    return Unpickler(io.BytesIO(data)).load()


def same_content(first: bytes, second: bytes, text: str) -> bool:
    """Whether two files for the reference `text` hold the same code. A pickle's first line has its fingerprint."""
    lines = 1 if split(text)[0].endswith(PICKLE) else None
    return first.splitlines()[:lines] == second.splitlines()[:lines]

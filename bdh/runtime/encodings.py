"""Opening a file as text, so that the same text reads the same however it was saved."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import xopen

from bdh.errors import Error, first_line

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
BLOCK = 1 << 16  # characters

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ARCHIVE = re.compile(rb"(?P<zip>PK\x03\x04)|(?P<rar>Rar!\x1a)|(?P<tar>.{257}ustar(\x00|  \x00))", re.DOTALL)
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")  # xopen goes by the first three letters alone
_SHORT_ZEROS = re.compile(rb"(?<!\x00)\x00{1,3}(?!\x00)")  # the high bytes of UTF-16 and UTF-32
_CURE = "set dataset.encoding to the file's encoding (such as cp1252 or utf-16-le), or to raw with the byte tokenizer"


class Text:
    """A decoded file whose line ends are all LF. CRLF written through a Windows text stream is CR CR LF."""

    def __init__(self, file: IO[str], raw: bool = False, lone_cr: str = "\n") -> None:
        self._file, self._raw, self._lone_cr, self._held = file, raw, lone_cr, ""

    def read(self, size: int = BLOCK) -> str:
        """About `size` characters; none only at the end."""
        fresh = self._file.read(size)
        block, self._held = self._held + fresh, ""
        if self._raw or "\r" not in block:
            return block
        if len(fresh) == size and block.endswith("\r"):
            cut = len(block) - 1 - block.endswith("\r\r")
            block, self._held = block[:cut], block[cut:]
        return block.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", self._lone_cr)

    def lines(self, limit: int) -> Iterator[str]:
        """With their ends. One that is longer than `limit` may come in pieces, the first of them longer too."""
        parts, size = list[str](), 0
        while block := self.read():
            found = io.StringIO(block, newline="\n").readlines()
            rest = "" if block.endswith("\n") else found.pop()
            if found:
                yield "".join([*parts, found[0]])
                yield from found[1:]
                parts, size = [], 0
            parts.append(rest)
            if (size := size + len(rest)) > limit:
                yield "".join(parts)
                parts, size = [], 0
        if size:
            yield "".join(parts)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked if they are compressed."""
    try:
        # Without its name, so that the content decides: browsers unpack a download and keep its .gz.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            plain = _TEXT_LIKE_BZIP2.match(file.peek(10))
            yield file if plain else cast(io.BufferedReader, xopen.xopen(file, "rb", threads=0))
    except Exception as error:
        # Each codec has an exception of its own, named after it.
        if isinstance(error, OSError | EOFError) or re.search("lzma|zstd|zlib|isal|gzip", repr(type(error)).lower()):
            raise Error(f"{path} cannot be read: {first_line(error)}") from error
        raise


def head_of(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(4096)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None, whole_lines: bool = False) -> Iterator[Text]:
    """The file's text, without a byte order mark and with LF line ends. "raw" changes no byte.

    With `whole_lines`, a lone CR is a space in a file that has LFs, since it would shift the lines' numbers.
    """
    head = head_of(path)
    with open_bytes(path) as file:
        if encoding == "raw":
            yield Text(io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="\n"), raw=True)
            return
        encoding = _choose(path, head, encoding)
        try:
            lone_cr = " " if whole_lines and b"\n" in head else "\n"
            yield Text(io.TextIOWrapper(file, encoding, newline="\n"), lone_cr=lone_cr)
        except UnicodeError as error:
            name = encoding.removesuffix("-sig")
            raise Error(f"{path}, {_locate(path, encoding)}: not valid {name}; {_CURE}") from error


def _choose(path: Path, head: bytes, encoding: str | None) -> str:
    """A byte order mark is evidence about this very file, so it outranks the option."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if archive := _ARCHIVE.match(head):
        raise Error(f"{path} is a {archive.lastgroup} archive; unpack it, and name the folder")
    zeros = len(_SHORT_ZEROS.findall(head))
    if encoding is None and zeros > max(len(head) / 33, min(2, len(head) / 4)):
        raise Error(f"{path} has a zero byte every few bytes, so it is not UTF-8 text; {_CURE}")
    return encoding or "utf-8"


def _locate(path: Path, encoding: str) -> str:
    """Reads the file again to find its first undecodable byte."""
    decoder = codecs.getincrementaldecoder("utf-8" if encoding == "utf-8-sig" else encoding)()
    line, offset = 1, 0
    with open_bytes(path) as file:
        while True:
            block = file.read(1 << 16)
            offset += len(block)
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeDecodeError as error:
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
                return f"line {line}, byte {offset - len(error.object) + error.start}"
            except UnicodeError:
                return "byte 0"
            if not block:
                return f"byte {offset}"

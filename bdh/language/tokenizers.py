"""Tokenizers: characters, bytes, learned subwords, or a pretrained one. Each is saved in a run as vocab.json."""

import abc
import base64
import codecs
import contextlib
import copy
import dataclasses
import itertools
import json
import logging
import operator
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import sentencepiece
from etils import epath
from jaxtyping import Int, Integer

from bdh.config import Check, Options, option
from bdh.errors import Error, first_line, import_extra
from bdh.json_types import Json
from bdh.runtime.download import model_file

logger = logging.getLogger(__name__)

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

Decoder = Callable[[int], str]
TokenIds = Integer[np.ndarray, " T"]


@dataclasses.dataclass(frozen=True)
class TokenizerConfig(Options):
    prefix = "dataset.tokenizer."

    type: Literal["char", "byte", "pretrained", "subword"] = option(
        "char", "What a token is. Subwords are learned from the training text."
    )
    include_unknown: bool = option(True, "Reserve a token for characters outside the vocabulary.", only=("char",))
    add_special_tokens: bool = option(False, "Append bos, eos and pad to the 256 ids.", only=("byte",))
    vocab_path: str | None = option(
        None, "A vocab.json under cache_dir, read if present and written if not.", only=("char", "subword")
    )
    name: str | None = option(None, "A Hugging Face name, a folder or a tokenizer.json.", only=("pretrained",))
    vocab_size: int = option(
        4000,
        "The most tokens to learn, the 256 bytes included.",
        Check(lambda x: 260 <= x <= 1_000_000, "from 260 to 1,000,000"),
        only=("subword",),
    )

    def validate(self) -> None:
        if self.type == "pretrained" and not self.name:
            raise Error(f"a pretrained tokenizer needs {self.prefix}name, such as openai-community/gpt2")


class Tokenizer(abc.ABC):
    vocab_size: int
    unused: tuple[int, ...] = ()  # ids that training never predicts, so sampling leaves them out
    lossy = False  # whether text that it cannot spell passes

    @abc.abstractmethod
    def encode_pieces(self, pieces: Sequence[str]) -> tuple[TokenIds, Sequence[int]]:
        """The ids of all pieces, joined, and how many each piece has. Text that it cannot spell is an error."""

    @abc.abstractmethod
    def decoder(self) -> Decoder:
        """A function from each next id to the text that it completes. It never splits a character."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int] | TokenIds) -> str: ...

    @abc.abstractmethod
    def byte_lengths(self) -> Int[np.ndarray, " V"]:
        """The UTF-8 bytes that each id stands for."""

    @abc.abstractmethod
    def to_json(self) -> str: ...

    @abc.abstractmethod
    def end_token(self) -> int:
        """The id that ends a document or an answer, where the data marks those."""

    def leading_spaces(self) -> Int[np.ndarray, " V"] | None:
        """The spaces that each id begins with; None if a space is always a token of its own."""
        return None

    def reader(self, growing: bool = False, lossy: bool = False) -> "Tokenizer":
        """A copy for reading one text."""
        twin = copy.copy(self)
        twin.lossy = lossy
        return twin

    def encode(self, text: str) -> TokenIds:
        """For a prompt, in which a character that it cannot spell does little harm."""
        return self.reader(lossy=True).encode_pieces([text])[0].astype(np.int32)


class CharTokenizer(Tokenizer):
    """One token a code point: pad, bos, eos, optionally unk, then characters by first appearance."""

    def __init__(self, chars: Sequence[str], bos: int = 1, eos: int = 2, pad: int = 0, unk: int | None = None) -> None:
        self.chars, self.bos, self.eos, self.pad, self.unk = list(chars), bos, eos, pad, unk
        self.unused = (bos, eos, pad) if unk is None else (bos, eos, pad, unk)
        self.growing = False  # whether new characters join the vocabulary
        self._ids = np.full(0x110000, -1, np.int32)
        plain = [index for index in range(len(self.chars)) if index not in self.unused]
        self._ids[[ord(self.chars[index]) for index in plain]] = plain

    @classmethod
    def empty(cls, include_unknown: bool) -> "CharTokenizer":
        return cls("\0\1\2\3", unk=3) if include_unknown else cls("\0\1\2")

    @property
    def is_empty(self) -> bool:
        return len(self.chars) == len(self.unused)

    def reader(self, growing: bool = False, lossy: bool = False) -> "CharTokenizer":
        twin = CharTokenizer(self.chars, self.bos, self.eos, self.pad, self.unk)
        twin.growing, twin.lossy = growing, lossy
        if lossy:
            twin._ids[[ord(self.chars[index]) for index in self.unused]] = self.unused
        return twin

    @property
    def vocab_size(self) -> int:  # type: ignore[override]
        return len(self.chars)

    def encode_pieces(self, pieces: Sequence[str]) -> tuple[TokenIds, Sequence[int]]:
        points = np.frombuffer("".join(pieces).encode("utf-32-le", "surrogatepass"), np.uint32)
        ids = self._ids.take(points)
        if len(ids) and ids.min() < 0:
            strangers = [chr(point) for point in dict.fromkeys(points[ids < 0].tolist())]
            if self.growing:
                self._ids[[ord(char) for char in strangers]] = len(self.chars) + np.arange(len(strangers))
                self.chars += strangers
                ids = self._ids.take(points)
            elif self.lossy and self.unk is not None:
                ids[ids < 0] = self.unk
            else:
                raise Error(
                    f"the characters {''.join(strangers[:20])!r} are not in the vocabulary, so a score would leave "
                    "them out; remove them, or fine-tune on text that has them"
                )
        return ids, [len(piece) for piece in pieces]

    def encode(self, text: str) -> TokenIds:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        ids = self._ids.take(points)
        if strangers := "".join(map(chr, np.unique(points[ids < 0]).tolist())):
            fate = "are left out" if self.unk is None else "become the unknown token"
            logger.warning("The characters %r are not in the vocabulary and %s", strangers[:20], fate)
        return ids[ids >= 0] if self.unk is None else np.where(ids < 0, np.int32(self.unk), ids)

    def decoder(self) -> Decoder:
        return lambda token: "\ufffd" if token == self.unk else self.chars[token]

    def decode(self, ids: Sequence[int] | TokenIds) -> str:
        return "".join(map(self.decoder(), np.asarray(ids).tolist()))

    def byte_lengths(self) -> Int[np.ndarray, " V"]:
        lengths = np.array([len(char.encode("utf-8", "surrogatepass")) for char in self.chars])
        return np.where(np.arange(len(lengths)) == self.eos, 0, lengths)

    def end_token(self) -> int:
        return self.eos

    def to_json(self) -> str:
        return json.dumps({name: getattr(self, name) for name in ("chars", "bos", "eos", "pad", "unk")}, indent=2)


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are UTF-8 bytes, as in the official model. Bos, eos and pad may follow."""

    def __init__(self, add_special_tokens: bool = False) -> None:
        self.unused = (256, 257, 258) if add_special_tokens else ()
        self.vocab_size = 256 + len(self.unused)

    def encode_pieces(self, pieces: Sequence[str]) -> tuple[TokenIds, Sequence[int]]:
        encoded = [piece.encode("utf-8", "surrogateescape") for piece in pieces]  # raw bytes pass through
        return np.frombuffer(b"".join(encoded), np.uint8), [len(piece) for piece in encoded]

    def decoder(self) -> Decoder:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: utf8.decode(bytes([token])) if token < 256 else ""

    def decode(self, ids: Sequence[int] | TokenIds) -> str:
        return bytes(token for token in np.asarray(ids).tolist() if token < 256).decode("utf-8", "replace")

    def byte_lengths(self) -> Int[np.ndarray, " V"]:
        return (np.arange(self.vocab_size) < 256).astype(int)

    def end_token(self) -> int:
        """Without special tokens, a byte that UTF-8 never has, so that any byte model can be fine-tuned."""
        return 257 if self.unused else 0xFF

    def to_json(self) -> str:
        return json.dumps({"type": "byte", "add_special_tokens": bool(self.unused)}, indent=2)


class SubwordTokenizer(Tokenizer):
    """A SentencePiece model that keeps text exactly. What it has no subword for, it spells in bytes."""

    _SPACE = "▁"  # SentencePiece's sign for one

    def __init__(self, model: bytes) -> None:
        self._model, self._inner = model, sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size, self.unused = len(self._inner), (self._inner.unk_id(), self._inner.eos_id())
        self._bytes = [self._spelling(token) for token in range(self.vocab_size)]
        self._sign = [self._inner.piece_to_id(f"<0x{byte:02X}>") for byte in self._SPACE.encode()]

    def _spelling(self, token: int) -> bytes:
        piece = "" if token in self.unused else self._inner.id_to_piece(token)
        return bytes.fromhex(piece[3:5]) if self._inner.is_byte(token) else piece.replace(self._SPACE, " ").encode()

    def encode_pieces(self, pieces: Sequence[str]) -> tuple[TokenIds, Sequence[int]]:
        encoded = []
        for piece in pieces:  # the sign itself goes as bytes, or it would come back as a space
            parts = (self._inner.encode(part.encode()) for part in piece.split(self._SPACE))
            encoded.append([token for part in parts for token in (*self._sign, *part)][len(self._sign) :])
        return np.array([token for ids in encoded for token in ids], np.int32), [len(ids) for ids in encoded]

    def decoder(self) -> Decoder:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: utf8.decode(self._bytes[token])

    def decode(self, ids: Sequence[int] | TokenIds) -> str:
        return b"".join(self._bytes[token] for token in np.asarray(ids).tolist()).decode("utf-8", "replace")

    def byte_lengths(self) -> Int[np.ndarray, " V"]:
        return np.array([len(spelling) for spelling in self._bytes])

    def leading_spaces(self) -> Int[np.ndarray, " V"]:
        return np.array([len(spelling) - len(spelling.lstrip(b" ")) for spelling in self._bytes])

    def end_token(self) -> int:
        return self._inner.eos_id()

    def to_json(self) -> str:
        return json.dumps({"type": "subword", "sentencepiece": base64.b64encode(self._model).decode()})


class PretrainedTokenizer(Tokenizer):
    """A tokenizer.json of the `tokenizers` library."""

    def __init__(self, definition: dict[str, Json]) -> None:
        library = import_extra("tokenizers", "tokenizers", "a pretrained tokenizer")
        self._definition, self._stream = definition, library.decoders.DecodeStream
        parsed = library.Tokenizer.from_str(json.dumps({**definition, "truncation": None, "padding": None}))
        self._compiled = hasattr(parsed, "compile")  # the interface of tokenizers 1.0 and later
        self._inner = parsed.compile() if self._compiled else parsed
        self.vocab_size = max(self._inner.get_vocab().values()) + 1
        self._is_byte_level = "ByteLevel" in json.dumps(definition.get("decoder"))

    def for_running_text(self) -> "PretrainedTokenizer":
        """Llama's and others begin each text with a space, which would go before every record and continuation."""
        parts = {name: self._definition.get(name) for name in ("normalizer", "pre_tokenizer", "decoder")}
        return PretrainedTokenizer(self._definition | {name: _without_first_space(parts[name]) for name in parts})

    def encode_pieces(self, pieces: Sequence[str]) -> tuple[TokenIds, Sequence[int]]:
        encode = self._inner.encode_batch if self._compiled else self._inner.encode_batch_fast
        encoded = [each.ids for each in encode(list(pieces), add_special_tokens=False)]
        for piece, ids in () if self.lossy else zip(pieces, encoded, strict=True):
            _check_kept(piece, self._inner.decode(ids, skip_special_tokens=False))
        return np.array([token for ids in encoded for token in ids], np.int32), [len(ids) for ids in encoded]

    def decoder(self) -> Decoder:
        if self._compiled:
            bound = self._stream(self._inner, skip_special_tokens=False)
            return lambda token: bound.step(token) or ""
        stream = self._stream(skip_special_tokens=False)
        return lambda token: stream.step(self._inner, token) or ""

    def decode(self, ids: Sequence[int] | TokenIds) -> str:
        return self._inner.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    def byte_lengths(self) -> Int[np.ndarray, " V"]:
        """Exact for byte-level and SentencePiece vocabularies; WordPiece does not keep spaces, so it assumes one."""
        word_piece = self._definition["model"].get("type") == "WordPiece"
        lengths = np.zeros(self.vocab_size, int)
        for token, index in self._inner.get_vocab().items():
            if word_piece:
                token = token[2:] if token.startswith("##") else " " + token
            spelled = re.sub(r"^<0x[0-9A-F]{2}>$", "?", token).replace("▁", " ")
            lengths[index] = len(token) if self._is_byte_level else len(spelled.encode())
        with contextlib.suppress(Error):
            lengths[self.end_token()] = 0
        return lengths

    def leading_spaces(self) -> Int[np.ndarray, " V"]:
        counts, sign = np.zeros(self.vocab_size, int), "Ġ" if self._is_byte_level else "▁"
        for token, index in self._inner.get_vocab().items():
            counts[index] = len(token) - len(token.lstrip(f"{sign} "))
        return counts

    def end_token(self) -> int:
        vocabulary = self._inner.get_vocab()
        for name in _END_TOKENS:
            if name in vocabulary:
                return vocabulary[name]
        raise Error(f"this tokenizer has no token to end a document with, such as {', '.join(_END_TOKENS)}")

    def to_json(self) -> str:
        return json.dumps({"type": "pretrained", "tokenizer": self._definition})


def _check_kept(text: str, returned: str) -> None:
    """Unicode has several spellings for an accent, and SentencePiece two for a space."""
    if text != returned:
        text, returned = (unicodedata.normalize("NFC", each).replace("▁", " ").lstrip(" ") for each in (text, returned))
    if text != returned:
        same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, text, returned)))
        before, after = (each[max(same - 10, 0) : same + 10] for each in (text, returned))
        raise Error(
            f"this tokenizer's vocabulary loses text: {before!r} comes back as {after!r}; use one that keeps all, "
            "such as openai-community/gpt2 or dataset.tokenizer.type=subword"
        )


def _without_first_space(part: Json) -> Json:
    """A part of a tokenizer.json that neither puts a space before a text nor takes that off again."""
    if isinstance(part, list):
        return [kept for kept in map(_without_first_space, part) if kept is not None]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend" or (part.get("type"), part.get("content")) == ("Strip", " "):
        return None
    changes: dict[str, Json] = {"Metaspace": {"prepend_scheme": "never"}, "ByteLevel": {"add_prefix_space": False}}
    kept = {name: _without_first_space(value) for name, value in part.items() if name != "add_prefix_space"}
    return kept | changes.get(part.get("type", ""), {})


def read_tokenizer(path: Path | epath.Path) -> Tokenizer:
    """Opens a vocab.json, ours or burn_dragon's, or a tokenizer.json."""
    try:
        return parse_tokenizer(path.read_bytes(), path)
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from error


def parse_tokenizer(text: str | bytes, path: Path | epath.Path) -> Tokenizer:
    try:
        values = json.loads(text)
        if "model" in values:
            return PretrainedTokenizer(values)
        if values.get("type") == "pretrained":
            return PretrainedTokenizer(values["tokenizer"])
        if values.get("type") == "subword":
            return SubwordTokenizer(base64.b64decode(values["sentencepiece"]))
        if values.get("type") == "byte":
            return ByteTokenizer(values["add_special_tokens"])
        chars, special = values["chars"], [values["bos"], values["eos"], values["pad"], values.get("unk")]
        plain = [char for index, char in enumerate(chars) if index not in special]
        if len(set(plain)) != len(plain) or any(len(char) != 1 for char in chars):
            raise ValueError("chars must be distinct single characters")
        if any(index not in range(len(chars)) for index in special[: 3 if special[3] is None else 4]):
            raise ValueError("bos, eos, pad and unk must be positions in chars")
        return CharTokenizer(chars, *special)
    except Error:
        raise
    except Exception as error:  # `tokenizers` raises bare Exceptions
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise Error(f"{path} is not a usable vocabulary: {cause}") from error


def make_tokenizer(config: TokenizerConfig, vocabulary: Path | None) -> Tokenizer | None:
    """The configured tokenizer. Without a `vocabulary` file, a char one is empty, and subwords give None."""
    if config.type == "byte":
        return ByteTokenizer(config.add_special_tokens)
    if config.name:
        path = Path(config.name).expanduser()
        if not path.is_file() and path.suffix.lower() == ".json":
            raise Error(f"{config.prefix}name: {path} does not exist")
        found = read_tokenizer(path if path.is_file() else model_file(config.name, "tokenizer.json"))
        return found.for_running_text() if isinstance(found, PretrainedTokenizer) else found
    if vocabulary is None or not vocabulary.exists():
        return CharTokenizer.empty(config.include_unknown) if config.type == "char" else None
    tokenizer = read_tokenizer(vocabulary)
    if not isinstance(tokenizer, CharTokenizer if config.type == "char" else SubwordTokenizer):
        raise Error(f"{vocabulary} is not a {config.type} vocabulary; point {config.prefix}vocab_path at another file")
    if config.type == "subword" and tokenizer.vocab_size > config.vocab_size:
        raise Error(f"{vocabulary} has {tokenizer.vocab_size} tokens, more than {config.prefix}vocab_size")
    return tokenizer

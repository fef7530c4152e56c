"""Files of token ids, as nanoGPT writes them: little-endian integers of 16 bits or more, without a header."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt

from bdh.errors import Error
from bdh.language.tokenizers import Tokenizer
from bdh.runtime.encodings import head_of, open_bytes


def holds_text(path: Path) -> bool:
    """For a .bin file, whose name does not tell."""
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(head_of(path))
    except UnicodeError:
        return False


def uncovered(path: Path, cause: str) -> Error:
    return Error(
        f"{path} holds token ids, {cause}; name their tokenizer, as in dataset.tokenizer.type=pretrained with "
        "dataset.tokenizer.name=openai-community/gpt2, or a dataset.tokenizer.vocab_path. For text, set dataset.format"
    )


def _width(head: bytes, vocab_size: int) -> int:
    """The most bytes an id at which all are in the vocabulary. Narrow ids pass for wide ones only if half are zero."""
    fitting = (n for n in (8, 4) if head and not len(head) % n and 0 < np.frombuffer(head, f"<u{n}").max() < vocab_size)
    return next(fitting, 2)


def blocks(path: Path, tokenizer: Tokenizer, wide: bool) -> Iterator[UInt[np.ndarray, " tokens"]]:
    if getattr(tokenizer, "is_empty", False):
        raise uncovered(path, "from which no vocabulary can be built")
    with open_bytes(path) as file:
        data = file.read(1 << 22)
        width = _width(data, max(tokenizer.vocab_size, 1 << 16)) if wide else 2
        while data:
            if len(data) % width:
                raise Error(f"{path} ends within an id, so it is not uint{8 * width} token ids; set dataset.format")
            if (ids := np.frombuffer(data, f"<u{width}")).max() >= tokenizer.vocab_size:
                raise uncovered(path, f"such as {ids.max()}, but the tokenizer has only {tokenizer.vocab_size}")
            yield ids
            data = file.read(1 << 22)

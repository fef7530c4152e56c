"""Files of token ids, as nanoGPT writes them: little-endian uint16, without a header."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import UInt16

from bdh.errors import Error
from bdh.language.text.encodings import head_of, open_bytes
from bdh.language.tokenizers import Tokenizer


def holds_text(path: Path) -> bool:
    """For a .bin file, whose name does not tell."""
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(head_of(path))
    except UnicodeError:
        return False


def uncovered(path: Path, cause: str) -> Error:
    return Error(
        f"{path} holds uint16 token ids, {cause}; name their tokenizer, as in dataset.tokenizer.type=pretrained with "
        "dataset.tokenizer.name=openai-community/gpt2, or a dataset.tokenizer.vocab_path. For text, set dataset.format"
    )


def blocks(path: Path, tokenizer: Tokenizer) -> Iterator[UInt16[np.ndarray, " tokens"]]:
    if getattr(tokenizer, "growing", False):
        raise uncovered(path, "from which no vocabulary can be built")
    with open_bytes(path) as file:
        while data := file.read(1 << 22):
            if len(data) % 2:
                raise Error(f"{path} has an odd number of bytes, so it is not uint16 token ids; set dataset.format")
            if (ids := np.frombuffer(data, "<u2")).max() >= tokenizer.vocab_size:
                raise uncovered(path, f"such as {ids.max()}, but the tokenizer has only {tokenizer.vocab_size}")
            yield ids

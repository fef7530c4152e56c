"""Each of our tokenizers as the two files that transformers' `AutoTokenizer` opens."""

import base64
import json
from typing import Any

import sentencepiece

from bdh.language.tokenizers import ByteTokenizer, CharTokenizer, PretrainedTokenizer, Tokenizer

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SIGNS = ("bos", "eos", "pad", "unk")


def tokenizer_files(tokenizer: Tokenizer, end: int | None) -> tuple[dict[str, Any], dict[str, Any], int]:
    """tokenizer.json, tokenizer_config.json, and the id that pads. `end` is the id that ends a text, if any does."""
    stored, pretrained = json.loads(tokenizer.to_json()), isinstance(tokenizer, PretrainedTokenizer)
    if pretrained:
        definition = stored["tokenizer"] | dict.fromkeys(("truncation", "padding", "post_processor"))
        names = {token["id"]: token["content"] for token in definition.get("added_tokens", ()) if token["special"]}
        pad = next((id for id in (end, *names) if id is not None and id in names), tokenizer.vocab_size)
        names |= {pad: names.get(pad, "<pad>")}
    else:
        if isinstance(tokenizer, CharTokenizer):
            names = {stored[sign]: f"<{sign}>" for sign in _SIGNS if stored[sign] is not None}
            definition = _definition(tokenizer.chars, names, {"type": "Fuse"}, unk_token=names.get(stored["unk"]))
        elif isinstance(tokenizer, ByteTokenizer):
            names = {id: f"<{sign}>" for id, sign in zip(tokenizer.unused, _SIGNS, strict=False)} or {0xFF: "<eos>"}
            definition = _definition(_byte_signs(), names, _BYTE_LEVEL) | {"pre_tokenizer": _BYTE_LEVEL}
        else:
            definition, names = _subwords(base64.b64decode(stored["sentencepiece"]))
        pad = next((id for id, name in names.items() if name == "<pad>"), tokenizer.end_token())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": names[pad],
        **({"eos_token": names[end]} if end in names else {}),
        "padding_side": "left",
        "split_special_tokens": not pretrained,  # to ours, the text "<eos>" is five characters
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return definition, settings, pad


def _definition(pieces: list[str], special: dict[int, str], decoder: dict[str, Any], **model: Any) -> dict[str, Any]:
    vocabulary = {piece: id for id, piece in (dict(enumerate(pieces)) | special).items()}
    return {
        "version": "1.0",
        "added_tokens": [_added(id, name, special=True) for id, name in special.items()],
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], **model},
    }


def _added(id: int, content: str, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": special, **flags}


def _byte_signs() -> list[str]:
    """GPT-2's spelling of the bytes: printable ones as themselves, and the others from U+0100 on."""
    others = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return [chr(256 + others.index(byte) if byte in others else byte) for byte in range(256)]


def _subwords(model: bytes) -> tuple[dict[str, Any], dict[int, str]]:
    """SentencePiece merges the pair whose result has the highest score. Only line breaks and tags have none."""
    inner = sentencepiece.SentencePieceProcessor(model_proto=model)
    names = {inner.unk_id(): "<unk>", inner.eos_id(): "<eos>"}
    pieces = [inner.id_to_piece(id).replace("▁", " ") for id in range(len(inner))]
    first_byte = inner.piece_to_id("<0x00>")
    learned = dict.fromkeys(pieces[first_byte + 256 :])  # in the order of their scores
    cuts = ([piece[:at], piece[at:]] for piece in learned for at in range(1, len(piece)))
    merges = [[left, right] for left, right in cuts if left in learned and right in learned]
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    definition = _definition(pieces, names, decoder, merges=merges, byte_fallback=True)
    definition["added_tokens"] += [_added(id, pieces[id], False) for id in range(first_byte) if id not in names]
    return definition, names

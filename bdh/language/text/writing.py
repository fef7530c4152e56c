"""Tokenizing a source, streaming, into the files of a cache entry."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bdh.errors import Error
from bdh.language.text import copies, documents, parallel, repeats, token_files
from bdh.language.text.documents import ANSWER, END, FIRST, Piece
from bdh.language.text.sources import Source
from bdh.language.tokenizers import Tokenizer

CONTENTS = ("tokens.bin", "starts.bin", "answers.bin", "twins.bin", "vocab.json", "corpus.json")

_BATCH = 1 << 20  # characters tokenized at once
_SEAM = 8  # a piece's flag: the validation split begins with it


class TooNarrow(Exception):
    """A growing vocabulary has outgrown 16 bits."""


def pieces(source: Source, paths: list[Path], tally: repeats.Tally | None = None) -> Iterator[Piece]:
    config, tally = source.config, tally or source.tally(paths)
    if config.text:
        return documents.counted(documents.text_pieces(config.text), tally.sizes)
    return (parallel.pieces if config.type == "parallel" else documents.file_pieces)(paths, config, tally)


def holds_ids(source: Source, paths: list[Path]) -> bool:
    return bool(paths) and all(documents.format_of(path, source.config) == "tokens" for path in paths)


def _length(piece: Piece) -> int:
    """An end token counts as a character."""
    return len(piece[0]) + bool(piece[1] & END)


def _with_seam(stream: Iterator[Piece], place: int, cuts: bool) -> Iterator[Piece]:
    """Flags the piece that has this character. If it `cuts`, that piece begins there, and so does a token."""
    for text, flags in stream:
        if place < (length := _length((text, flags))):
            if cuts and place:
                yield text[:place], flags & ~END
                text, flags = text[place:], flags & END
            yield text, flags | _SEAM
            break
        place -= length
        yield text, flags
    yield from stream


def _batches(stream: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in stream:
        batch.append(piece)
        size += len(piece[0])
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    source: Source, paths: list[Path], tokenizer: Tokenizer, tally: repeats.Tally, seam: float | None
) -> Iterator[tuple[np.ndarray, Sequence[int], Sequence[int], int]]:
    """The ids of some pieces, each one's length and flags, and their characters."""
    config = source.config
    if holds_ids(source, paths):
        if config.marks_ends or config.template or config.text_fields or config.max_records:
            raise Error(f"{paths[0]} holds token ids, which have no records; unset the dataset options for those")
        for path in paths:
            tally.sizes.append(0)
            for index, ids in enumerate(token_files.blocks(path, tokenizer, wide=config.lineage.rules > 1)):
                tally.sizes[-1] += len(ids)
                yield ids, [len(ids)], [FIRST * (index == 0)], len(ids)
        return
    stream = pieces(source, paths, tally)
    if seam is not None:
        stream = _with_seam(stream, int(seam * sum(map(_length, pieces(source, paths)))), not config.has_answers)
    for batch in _batches(stream):
        texts, flags = zip(*batch, strict=True)
        try:
            yield *tokenizer.encode_pieces(texts), flags, sum(map(len, texts))
        except UnicodeError as error:
            raise Error(f"dataset.text is not valid Unicode: {error}") from error


def write(folder: Path, source: Source, tokenizer: Tokenizer, dtype: np.dtype, seam: float | None) -> None:
    """A token begins at the share `seam` of the characters.

    corpus.json has each split's end, the seam's token, the characters and tokens up to some `marks`, and of each file
    its key and its size. twins.bin has the records that recur.
    """
    config, content = source.config, hashlib.blake2b(digest_size=16)
    ends, marks, files, tallies, cut = [], [(0, 0)], [], [], None
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "starts.bin").open("wb") as starts,
        (folder / "answers.bin").open("wb") as answers,
    ):
        for paths in (source.train, *filter(None, [source.validation])):
            tallies.append(source.tally(paths))
            for ids, lengths, flags, characters in _encoded(source, paths, tokenizer, tallies[-1], seam):
                if config.marks_ends:
                    ended = np.bitwise_and(flags, END) > 0
                    ids = np.insert(ids.astype(np.int32), np.cumsum(lengths)[ended], tokenizer.end_token())
                    lengths, characters = (lengths + ended).tolist(), characters + int(ended.sum())
                if tokenizer.vocab_size - 1 > np.iinfo(dtype).max:
                    raise TooNarrow
                data = ids.astype(dtype, copy=False).data
                tokens.write(data)
                content.update(data)
                stops, bits = marks[-1][1] + np.cumsum(lengths, dtype=np.int64), np.asarray(flags, np.uint8)
                spans = np.stack([stops - lengths, stops], 1)
                starts.write(spans[bits & FIRST > 0, 0].tobytes())
                answered = spans[bits & ANSWER > 0].tobytes()
                answers.write(answered)
                content.update(answered)
                cut = next(iter(spans[bits & _SEAM > 0, 0].tolist()), cut)
                marks.append((marks[-1][0] + characters, marks[-1][1] + len(ids)))
            ends.append(marks[-1][1])
            files.append(_described(source, paths, tallies[-1].sizes))
    if not ends[0]:
        raise Error(f"the dataset holds no text ({', '.join(map(str, source.train[:3]))})")
    notes = {"dtype": dtype.str, "ends": ends, "content": content.hexdigest(), "seam": cut, "marks": marks}
    (folder / "vocab.json").write_bytes(tokenizer.to_json().encode())
    (folder / "corpus.json").write_text(json.dumps(notes | {"files": files, "records": len(tallies[0].records) // 3}))
    repeats.recurring(tallies).tofile(folder / "twins.bin")


def _described(source: Source, paths: list[Path], sizes: list[int]) -> list[tuple[str, int, int]]:
    """Each file's key, where its text starts within the split, and its size. Parallel files share the last two."""
    config, starts = source.config, np.cumsum([0, *sizes]).tolist()
    if config.text:
        return [(copies.key_of(config.text[: copies.HEAD].encode(errors="surrogatepass")), 0, sizes[0])]
    groups = (index // (len(config.languages) or 1) for index in range(len(paths)))
    return [
        (copies.file_key(path), starts[group], sizes[group]) if group < len(sizes) else ("", starts[-1], 0)
        for path, group in zip(paths, groups, strict=True)
    ]

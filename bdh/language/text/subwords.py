"""Learning a subword vocabulary from a corpus, with SentencePiece."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence

import sentencepiece

from bdh.errors import Error, first_line
from bdh.language.tokenizers import SubwordTokenizer

SAMPLE = 20_000_000  # characters to learn from, at most
_LINE = re.compile(r"[^\n]{1,1000}")  # SentencePiece passes over longer ones


def sample(texts: Iterable[str], size: int, budget: float, tags: Sequence[str]) -> Iterator[str]:
    """Lines of about `budget` characters, from all over the first `size`."""
    seen = taken = 0
    cuts = re.compile("|".join(map(re.escape, ["\n", *tags])))
    for text in texts:
        for match in _LINE.finditer(cuts.sub("\n", text[: size - seen])):
            passed, line = match.start(), match[0]
            if budget >= size or taken * size <= (seen + passed) * budget:
                taken += len(line)
                yield line
        if (seen := seen + len(text)) >= size:
            return


def learn(sampled: Iterable[str], vocab_size: int, tags: Sequence[str] = ()) -> SubwordTokenizer:
    """Byte-pair encoding of these lines. A line break and each of the `tags` is a token."""
    model, reserved = io.BytesIO(), ["\n", *tags]
    lines = list(sampled)
    if not lines:
        raise Error("the dataset holds no text to learn subwords from")
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            user_defined_symbols=reserved,
            bos_id=-1,
            minloglevel=2,
            # These keep the text exactly as it is.
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise Error(f"dataset.tokenizer.vocab_size must be at least {needed[1]} for this text") from error
        raise Error(f"SentencePiece cannot learn from this text: {first_line(error)}") from error
    return SubwordTokenizer(model.getvalue())

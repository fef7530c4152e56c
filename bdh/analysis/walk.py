"""Reading a text piece by piece with every neuron in view, in memory that does not grow with the text."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from bdh.errors import Error
from bdh.language.model import BDH, Activity
from bdh.language.trained import LanguageModel
from bdh.layer.context import State
from bdh.layer.edits import Edit, with_edit
from bdh.training.task import Variables

_PIECE = 64  # tokens


class Piece(NamedTuple):
    first: int  # its first token's place in the text
    logits: np.ndarray  # (T, V)
    x: np.ndarray  # (L, T, n)
    y: np.ndarray


def bdh_model(lm: LanguageModel) -> BDH:
    model = getattr(lm, "model", lm)
    if not (isinstance(lm, LanguageModel) and isinstance(model, BDH)):
        raise Error(f"this needs the neurons of a BDH language run from bdh.load, not a {type(model).__name__}")
    return model


def token_ids(lm: LanguageModel, text: str) -> np.ndarray:
    bdh_model(lm)
    if not isinstance(text, str):
        raise Error(f"a text must be a string, not a {type(text).__name__}")
    ids = lm.tokenizer.encode(text)
    if len(ids) < 2:
        raise Error(f"analysis needs texts of at least two tokens, and {text!r} has {len(ids)}")
    return ids


def spellings(lm: LanguageModel, ids: np.ndarray) -> list[str]:
    """The text that each token completes; empty for the first bytes of a character."""
    return list(map(lm.tokenizer.decoder(), ids.tolist()))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _inspect(model: BDH, variables: Variables, tokens: Array, state: State) -> tuple[Array, State, Activity]:
    return model.bind(variables).inspect(tokens, state)


def pieces(lm: LanguageModel, ids: np.ndarray, edit: Edit | None = None) -> Iterator[Piece]:
    model, variables = bdh_model(lm), with_edit(lm.variables, edit)
    state, padded = model.initial_state(1), np.pad(ids, (0, _PIECE))
    for first in range(0, len(ids), _PIECE):
        logits, state, activity = _inspect(model, variables, padded[None, first : first + _PIECE], state)
        real = len(ids) - first
        yield Piece(first, np.asarray(logits)[0, :real], *(np.asarray(each)[0, :, :real] for each in activity))

"""Neurons that answer to one short string, chosen on one half of a text and measured on the other."""

import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from bdh.analysis import walk
from bdh.language.trained import LanguageModel

_LONGEST, _LEAST_COUNT, _MOST_ENDINGS = 3, 6, 500  # tokens of an ending; its count in the first half; endings tried
_EXAMPLES, _CONTEXT = 5, 30

Ending = tuple[int, ...]


class Selective(NamedTuple):
    """A neuron and what it answers to. All but those two come from the half of the text that did not choose it.

    Attributes:
        neuron: its number; neuron i of head h is h·N + i.
        ending: the text that has just been read when it is most active.
        correlation: between its y and whether the text so far ends thus.
        there: its mean y after that ending.
        elsewhere: its mean y after all other tokens.
        examples: its highest peaks, wherever they are: the y, the text before, and the token.
    """

    neuron: int
    ending: str
    correlation: float
    there: float
    elsewhere: float
    examples: list[tuple[float, str, str]]


def _marks(ids: list[int], endings: list[Ending], places: range) -> Bool[np.ndarray, "endings T"]:
    numbers, marks = {ending: row for row, ending in enumerate(endings)}, np.zeros((len(endings), len(places)), bool)
    for column, place in enumerate(places):
        marks[[numbers[ending] for ending in _endings_at(ids, place) if ending in numbers], column] = True
    return marks


def _endings_at(ids: list[int], place: int) -> list[Ending]:
    return [tuple(ids[start : place + 1]) for start in range(max(0, place + 1 - _LONGEST), place + 1)]


def _chosen(lm: LanguageModel, ids: list[int], count: int) -> dict[int, Ending]:
    """The pairs with the highest correlation, in which no neuron and no ending comes twice."""
    counts = collections.Counter(ending for place in range(len(ids)) for ending in _endings_at(ids, place))
    endings = [ending for ending, times in counts.most_common(_MOST_ENDINGS) if _LEAST_COUNT <= times < len(ids)]
    if not endings:
        return {}
    joint, total, squares = np.zeros((3, 1), np.float32)
    for piece in walk.pieces(lm, np.array(ids)):
        y = piece.y.max(0)
        joint = joint + _marks(ids, endings, range(piece.first, piece.first + len(y))) @ y
        total, squares = total + y.sum(0, float), squares + np.square(y).sum(0, float)
    share = np.array([counts[ending] for ending in endings])[:, None] / len(ids)
    spread = np.sqrt(share * (1 - share) * np.maximum(squares - total**2 / len(ids), 1e-30) * len(ids))
    correlations, chosen = (joint - share * total) / spread, dict[int, Ending]()
    while len(chosen) < count and correlations.max() > 0:
        row, neuron = np.unravel_index(correlations.argmax(), correlations.shape)
        chosen[int(neuron)] = endings[row]
        correlations[row] = correlations[:, neuron] = 0
    return chosen


def selective_neurons(lm: LanguageModel, text: str, count: int = 12) -> list[Selective]:
    """Finds neurons whose y, the largest in any round, says that the text ends in certain tokens, up to three.

    Args:
        lm: a BDH language model, from `bdh.load`.
        text: its first half chooses the neurons, and its second half measures them. It takes some thousand tokens.
        count: the most to return.

    Returns:
        The neurons, in the order of the first half. One whose ending is not in the second is left out.

    Example:
        >>> import bdh
        >>> found = bdh.analysis.selective_neurons(bdh.load("run"), "3 dragons hatch. " * 20, count=2)
        >>> [each.ending in "3 dragons hatch. 3 " and each.there > each.elsewhere for each in found]
        [True, True]
    """
    first, second = np.array_split(walk.token_ids(lm, text), 2)
    chosen, tokens, found = _chosen(lm, first.tolist(), count), walk.spellings(lm, second), []
    activity = np.concatenate([piece.y.max(0)[:, list(chosen)] for piece in walk.pieces(lm, second)]).T
    marks = _marks(second.tolist(), list(chosen.values()), range(len(second)))
    for (neuron, ending), y, marked in zip(chosen.items(), activity, marks, strict=True):
        if marked.any() and not marked.all():
            peaks = [place for place in np.argsort(-y, kind="stable")[:_EXAMPLES] if y[place] > 0]
            examples = [(float(y[at]), "".join(tokens[max(0, at - _CONTEXT) : at]), tokens[at]) for at in peaks]
            figures = np.corrcoef(y, marked)[0, 1] if y.std() else 0, y[marked].mean(), y[~marked].mean()
            correlation, there, elsewhere = map(float, figures)
            spelled = lm.tokenizer.decode(np.array(ending))
            found.append(Selective(neuron, spelled, correlation, there, elsewhere, examples))
    return found

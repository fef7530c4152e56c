"""Sparsity, surprise, and what each neuron answers to, along one text."""

import dataclasses

import numpy as np
from scipy.special import log_softmax

from bdh.analysis import walk
from bdh.errors import Error
from bdh.language.trained import LanguageModel
from bdh.layer.edits import Edit

_PEAKS = 5  # kept for each neuron


@dataclasses.dataclass(frozen=True, repr=False)
class Reading:
    """What a model did on a text of T tokens.

    Attributes:
        tokens: the text that each token completes.
        surprise: (T,) nats; NaN for the first token, which nothing predicts.
        x_density: (layers, T, heads) the share of x that is non-zero.
        y_density: the same for y.
        peaks: (n, 5) each neuron's largest y in any layer, over the tokens, largest first.
        peak_places: (n, 5) those tokens' places.

    Example:
        >>> import bdh
        >>> lm = bdh.load("run")
        >>> reading = bdh.analysis.read(lm, "3 dragons hatch")
        >>> reading.tokens[:3], reading.surprise.shape
        (['3', ' ', 'd'], (15,))
    """

    tokens: list[str]
    surprise: np.ndarray
    x_density: np.ndarray
    y_density: np.ndarray
    peaks: np.ndarray
    peak_places: np.ndarray

    def strongest(self, count: int = 12) -> list[int]:
        """Finds the neurons with the highest peaks, on average.

        Args:
            count: the most to return.

        Returns:
            Their numbers, strongest first. A neuron that never fired is left out.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> reading = bdh.analysis.read(lm, "3 dragons hatch")
            >>> first, second = reading.strongest(2)
            >>> bool(reading.peaks[first].mean() >= reading.peaks[second].mean())
            True
        """
        strength = self.peaks.mean(1)
        return [neuron for neuron in np.argsort(-strength)[:count].tolist() if strength[neuron] > 0]

    def contexts(self, neuron: int, width: int = 30) -> list[tuple[float, str, str]]:
        """Shows where in the text a neuron peaked.

        Args:
            neuron: its number; neuron i of head h is h·N + i.
            width: how many tokens of context to give.

        Returns:
            For each of at most five peaks, highest first: its y, the text before it, and the token itself.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> reading = bdh.analysis.read(lm, "3 dragons hatch")
            >>> [neuron] = reading.strongest(1)
            >>> y, before, token = reading.contexts(neuron)[0]
            >>> y > 0, "3 dragons hatch".startswith(before + token)
            (True, True)
        """
        if not 0 <= neuron < len(self.peaks):
            raise Error(f"there is no neuron {neuron}; the model has {len(self.peaks)}")
        return [
            (value, "".join(self.tokens[max(0, place - width) : place]), self.tokens[place])
            for value, place in zip(self.peaks[neuron].tolist(), self.peak_places[neuron].tolist(), strict=True)
            if value > 0
        ]


def read(lm: LanguageModel, text: str, *, edit: Edit | None = None) -> Reading:
    """Records a model's surprise and its neurons' activity along a text, carrying the state throughout.

    Args:
        lm: a BDH language model, from `bdh.load`.
        text: at least two tokens, and of any length.
        edit: changes x or y, as in `generate`.

    Returns:
        The figures for each token, and each neuron's peaks.

    Example:
        >>> import bdh
        >>> lm = bdh.load("run")
        >>> reading = bdh.analysis.read(lm, "3 dragons hatch")
        >>> layers, tokens, heads = reading.y_density.shape
        >>> layers, tokens
        (2, 15)
    """
    ids, config = walk.token_ids(lm, text), lm.model.config
    surprise, densities = [np.array([np.nan], np.float32)], []
    peaks = np.zeros((config.n_embd * config.mlp_internal_dim_multiplier, _PEAKS), np.float32)
    places = np.zeros(peaks.shape, int)
    for first, logits, x, y in walk.pieces(lm, ids, edit):
        targets = ids[first + 1 : first + 1 + len(logits)]
        surprise.append(-log_softmax(logits, -1)[np.arange(len(targets)), targets])
        densities.append([(each != 0).reshape(*x.shape[:2], config.n_head, -1).mean(-1) for each in (x, y)])
        peaks = np.hstack([peaks, y.max(0).T])
        places = np.hstack([places, np.tile(first + np.arange(len(logits)), (len(places), 1))])
        best = np.argsort(-peaks, 1, kind="stable")[:, :_PEAKS]
        peaks, places = np.take_along_axis(peaks, best, 1), np.take_along_axis(places, best, 1)
    x_density, y_density = np.concatenate(densities, 2)
    return Reading(walk.spellings(lm, ids), np.concatenate(surprise), x_density, y_density, peaks, places)

"""The searching gaze: it scores every place and width on a coarse overview, and draws its fixations from those scores.

A draw lowers the scores around it, so the next goes elsewhere. Since it is a distribution, it can want two places at
once, where a regressed centre would settle between them. `types.py` names the axes; O is the overview's side.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from bdh.layer import kernels
from bdh.vision import stem
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.foveation import sigma_of, width_of
from bdh.vision.saccade.policy import ActionInputs
from bdh.vision.stem import Dense

_FEATURES = 32
_WINDOW = 7  # cells a side that a score sees
_GAIN, _INHIBITION = 4.0, 8.0  # in nats of a score


def choices(config: VisionConfig) -> Float[Array, "choices 3"]:
    """The actions to draw from: row by row, each cell's centre at each of `gaze_sigmas`."""
    side, widths = config.mode.overview_size, [width_of(sigma) for sigma in config.mode.gaze_sigmas]
    centres = stem.cell_centres(side, side).reshape(-1, 2).repeat(len(widths), 0)
    return jnp.column_stack([centres, np.tile(widths, side**2)])


class SearchingGaze(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(
        self, overviews: Float[Array, "B O O C"], sides: Float[Array, "B 2"], inputs: ActionInputs, *, explore: bool
    ) -> tuple[Float[Array, "K R E 3"], Float[Array, "K R"], Float[Array, ""]]:
        """Actions, their log-probabilities, and a draw's mean entropy. `sides` are each view's over its shorter one."""
        (glimpses, rollouts, eyes, _), options = inputs.noise.shape, choices(self.config)
        overviews -= jnp.median(overviews, (1, 2), keepdims=True)  # or the padding stands out, and can draw the gaze
        hidden = kernels.relu(Dense(_FEATURES, "float32", role="default")(stem.neighbourhoods(overviews, _WINDOW)))
        learned = Dense(len(self.config.mode.gaze_sigmas), "float32", nn.initializers.zeros, role="default")(hidden)
        by_width = _GAIN * learned + _log_contrast(overviews, self.config).reshape(learned.shape)
        scores, sides = (each.reshape(len(sides), -1).repeat(rollouts // len(sides), 0) for each in (by_width, sides))
        strength, reach = jnp.exp(self.param("inhibition", nn.initializers.zeros, (2,)))

        def fixate(scores: Array, given: ActionInputs) -> tuple[Array, PyTree]:
            log_probs = jax.nn.log_softmax(scores)
            index = _drawn(log_probs, jax.scipy.special.ndtr(given.noise[:, 0])) if explore else log_probs.argmax(-1)
            index = jnp.where(given.forced[0], _squared_distances(given.actions, options).argmin(-1), index)
            action = options[index]
            radius = reach * self.config.mode.fovea_radius_scale * sigma_of(action[:, 2:])
            scores -= _INHIBITION * strength * jnp.exp(-_squared_distances(action[:, :2], options, sides / radius) / 2)
            entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, -1)
            return scores, (action, jnp.take_along_axis(log_probs, index[:, None], -1)[:, 0], entropy)

        def eye_by_eye(leaf: Array) -> Array:
            return jnp.broadcast_to(leaf, inputs.noise.shape).swapaxes(1, 2).reshape(-1, rollouts, 3)

        in_turn = jax.tree.map(eye_by_eye, inputs)
        in_turn = in_turn._replace(forced=in_turn.forced[:, :1, 0])
        _, (actions, log_prob, entropy) = jax.lax.scan(fixate, scores, in_turn)
        actions = actions.reshape(glimpses, eyes, rollouts, 3).swapaxes(1, 2)
        return actions, log_prob.reshape(glimpses, eyes, -1).sum(1), entropy.mean()


def _log_contrast(overviews: Float[Array, "B O O C"], config: VisionConfig) -> Float[Array, "B O O widths"]:
    """Where an untrained gaze goes. Blank glimpses would teach the classifier nothing, so no reward could start."""
    places = (np.arange(overviews.shape[1]) + 0.5) / overviews.shape[1]
    blurs = jax.nn.softmax(-np.square(np.divide.outer(places[:, None] - places, config.mode.gaze_sigmas)) / 2, 1)
    contrast = jnp.tanh(2 * abs(overviews).mean(-1))  # saturating, so that a large thing outdoes a bright one
    return _GAIN * jnp.log(jnp.einsum("yiw,bij,xjw->byxw", blurs, contrast, blurs) + 1e-3)


def _squared_distances(points: Array, options: Array, scales: Array | None = None) -> Float[Array, "R choices"]:
    """Along the axes that `points` has. They are added in turn, since a CPU is slow to sum so short an axis."""
    scales = jnp.ones_like(points) if scales is None else scales
    gaps = (scales[:, axis, None] * (points[:, axis, None] - options[:, axis]) for axis in range(points.shape[1]))
    return functools.reduce(jnp.add, map(jnp.square, gaps))


def _drawn(log_probs: Float[Array, "R choices"], uniform: Float[Array, " R"]) -> Array:
    """By the inverse of the distribution function, which takes one random number and not one for each choice."""
    totals = jnp.cumsum(jnp.exp(log_probs), -1)
    return (totals < uniform[:, None] * totals[:, -1:]).sum(-1)

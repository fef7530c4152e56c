"""Where the eyes look next. An action is (x, y, width), each in [0, 1]; `types.py` names the axes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logit
from jaxtyping import Bool, Float, Key

from bdh.layer import kernels
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.canvas import LastGlimpse
from bdh.vision.saccade.foveation import sigma_of, width_of
from bdh.vision.saccade.types import Actions, State
from bdh.vision.stem import Dense

_SMALL = nn.initializers.normal(0.01)


class ActionInputs(NamedTuple):
    """The exploration noise and the forced actions."""

    noise: Float[Array, "K R E 3"]  # standard normal, or zeros for the policy's mean
    actions: Float[Array, "K R E 3"]  # taken in place of the policy's
    forced: Bool[Array, "K 1 1 1"]  # where `actions` applies
    log_prob: Float[Array, "K R"] | None = None  # if the searching gaze has chosen all of `actions`


def fixed_actions(glimpses: int, eyes: int) -> Float[np.ndarray, "K E 3"]:
    """The cells of an even grid. Of the sigmas tried, 0.295 of a cell reconstructs best."""
    count = glimpses * eyes
    rows, actions = round(math.sqrt(count)), []
    for row, cells in enumerate(map(len, np.array_split(np.arange(count), rows))):
        width = min(width_of(0.295 / math.sqrt(rows * cells)), 1)
        actions += [((cell + 0.5) / cells, (row + 0.5) / rows, width) for cell in range(cells)]
    return np.array(actions, np.float32).reshape(glimpses, eyes, 3)


def planned_actions(config: VisionConfig, glimpses: int) -> Float[np.ndarray, "K E 3"]:
    """The fixed actions, over again if there are more glimpses than in training."""
    planned = fixed_actions(config.mode.num_glimpses, config.mode.num_eyes)
    return planned[np.arange(glimpses) % len(planned)]


def draw_action_inputs(
    config: VisionConfig, keys: Key[Array, " B"], *, group_size: int, glimpses: int, explore: bool
) -> ActionInputs:
    """What `mode.gaze` needs for `group_size` rollouts of each image."""
    eyes = config.mode.num_eyes

    def draw(distribution: Callable[..., Array]) -> Array:
        drawn = jax.vmap(lambda key: distribution(key, (group_size, glimpses, eyes, 3)))(keys)
        return drawn.reshape(-1, glimpses, eyes, 3).swapaxes(0, 1)

    noise = draw(jax.random.normal) * explore
    actions = draw(jax.random.uniform)
    if config.mode.gaze == "fixed":
        actions = jnp.broadcast_to(planned_actions(config, glimpses)[:, None], actions.shape)
    return ActionInputs(noise=noise, actions=actions, forced=jnp.full((glimpses, 1, 1, 1), not config.mode.learns_gaze))


def gaussian_log_prob(action: Array, mean: Array, log_std: Array) -> Array:
    """Of the detached action. Scoring mean + noise as it stands would cancel the gradient to the mean."""
    z = (stop_gradient(action) - mean) * jnp.exp(-log_std)
    return -0.5 * z * z - log_std - 0.5 * math.log(2 * math.pi)


class RelativePolicy(nn.Module):
    """Moves and zooms from the last gaze, in steps that scale with its width. Untrained, the gaze stays put.

    So centring on a target is the same function of the glimpse at every place and zoom.
    """

    @nn.compact
    def __call__(self, state: State) -> Actions:
        hidden = kernels.relu(Dense(state.summary.shape[-1], "float32", name="hidden")(state.summary))
        move = 0.25 * Dense(3, "float32", _SMALL, role="default", name="move")(hidden)
        reach = 4 * sigma_of(state.actions[..., 2:])  # near the middle, a move of 1 is then one sigma
        move = jnp.concatenate([reach * move[..., :2], move[..., 2:]], -1)
        return jax.nn.sigmoid(logit(jnp.clip(state.actions, 0.01, 0.99)) + move)


class PointingPolicy(nn.Module):
    """Scores the samples of the last glimpse, and looks at their weighted centre, as widely as they are spread.

    The summary can move the gaze from there. Untrained, all scores are equal and the gaze stays put.
    Pointing makes the answer the same function of the glimpse wherever the target lies, which takes
    far fewer rollouts to learn than coordinates regressed from a vector.
    """

    @nn.compact
    def __call__(self, state: State) -> Actions:
        last: LastGlimpse = state.memory
        size = last.coordinates.shape[-1]
        gentle = 1 / state.summary.shape[-1]  # or the noise in d weights' gradients would outrun the signal
        by_token = Dense(1, "float32", _SMALL, role="default", name="token_score")(last.tokens)
        grid = math.isqrt(by_token.shape[2])
        by_token = by_token.reshape(-1, grid, grid).repeat(size // grid, 1).repeat(size // grid, 2)
        hidden = kernels.relu(Dense(16, "float32", role="default", name="sample_features")(last.pixels))
        scores = (
            4 * Dense(1, "float32", _SMALL, role="default", name="sample_score")(hidden).reshape(by_token.shape)
            + gentle * by_token
        )
        attention = jax.nn.softmax(scores.reshape(len(scores), -1)).reshape(*last.coordinates.shape[:2], size, size)
        shares, coordinates = jnp.stack([attention.sum(2), attention.sum(3)], 2), jnp.clip(last.coordinates, 0.02, 0.98)
        centre = jnp.sum(shares * coordinates, -1)
        variance = jnp.sum(shares * jnp.square(coordinates - centre[..., None]), -1).mean(-1, keepdims=True)
        pointed = jnp.concatenate([logit(centre), 0.75 * jnp.log((variance + 0.04**2) / 0.25**2)], -1)
        move = Dense(3, "float32", _SMALL, role="default", name="move")(state.summary)
        return jax.nn.sigmoid(pointed + gentle * move)


class AnchoredPolicy(nn.Module):
    """Shifts a planned gaze. Where all of an image matters, every side pulls alike and the others stay put."""

    @nn.compact
    def __call__(self, state: State, anchor: Float[Array, "E 3"]) -> Actions:
        move = Dense(3, "float32", _SMALL, role="default", name="move")(state.summary) / state.summary.shape[-1]
        return jax.nn.sigmoid(logit(jnp.clip(anchor, 0.01, 0.99)) + move)

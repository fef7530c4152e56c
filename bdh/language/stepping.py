"""How a sampler takes a model from one token to the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bdh.core import decoding, positions
from bdh.core.numerics import current_device, layer_norm, product_dtype
from bdh.core.types import Settings, Weights
from bdh.language.model import BDH, TokenModel
from bdh.training.task import Variables

BURST = 16  # tokens sampled between trips to the host

Pick = Callable[[Array, Array], Array]  # a token's number in the burst and its logits (B, V), to tokens (B,)


class Stepper:
    """Calls the model on each token."""

    def __init__(self, model: TokenModel) -> None:
        self._model = model

    def arrange(self, variables: Variables, rows: int) -> Any:
        """What `burst` takes as weights."""
        return variables

    def burst(self, weights: Any, state: Any, newest: Array, count: Array, pick: Pick) -> tuple[Any, Array]:
        """Feeds `newest` (B,) and then its own picks. Gives the state before the last pick, and `count` picks."""

        def step(index: Array, token: Array, state: Any) -> tuple[Array, Any]:
            logits, state = self._model.bind(weights)(token[:, None], state)
            return logits[:, 0], state

        return _feed_back(step, state, newest, count, pick)


class _BDHStepper(Stepper):
    """The same function through `core/decoding.py`."""

    def __init__(self, model: BDH) -> None:
        super().__init__(model)
        config = model.config
        self._slopes = config.alibi_slopes or positions.default_slopes(config.n_head)
        self._arrange = jax.jit(decoding.arrange, static_argnums=(1, 2))

    def _plan(self, variables: Variables, rows: int) -> tuple[Weights, Settings, bool]:
        config, weights = self._model.config, Weights(**variables["params"]["layer"])
        dtype, neurons = product_dtype(config.dtype), weights.encoder.shape[-1]
        s = Settings("causal", config.rotary_embedding, config.relu_threshold, 0.0, dtype, False, neurons, False)
        return weights, s, decoding.worth_skipping(current_device().platform, rows, weights)

    def arrange(self, variables: Variables, rows: int) -> Any:
        return variables, self._arrange(*self._plan(variables, rows))

    def burst(self, weights: Any, state: Any, newest: Array, count: Array, pick: Pick) -> tuple[Any, Array]:
        variables, arranged = weights
        model, (_, s, skip) = self._model.bind(variables), self._plan(variables, len(newest))
        frequencies, slopes = variables["constants"]["layer"]["frequencies"], jnp.asarray(self._slopes, jnp.float32)
        burst, recent = decoding.begin(state, jnp.arange(BURST) < count, frequencies, slopes, s)

        def step(index: Array, token: Array, recent: Any) -> tuple[Array, Any]:
            v = layer_norm(model.embedded(token[:, None], None)[:, 0])
            v, recent = decoding.step(arranged, v, index, burst, recent, s, skip)
            return model.readout(v), recent

        recent, tokens = _feed_back(step, recent, newest, count, pick)
        return decoding.end(burst, recent, count, s), tokens


def _feed_back(step: Callable[..., Any], memory: Any, newest: Array, count: Array, pick: Pick) -> tuple[Any, Array]:
    def one(index: Array, running: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        memory, token, tokens = running
        logits, memory = step(index, token, memory)
        token = pick(index, logits)
        return memory, token, tokens.at[:, index].set(token)

    memory, _, tokens = jax.lax.fori_loop(0, count, one, (memory, newest, jnp.zeros((len(newest), BURST), jnp.int32)))
    return memory, tokens


def make_stepper(model: TokenModel) -> Stepper:
    return _BDHStepper(model) if isinstance(model, BDH) and model.config.fused_kernels else Stepper(model)

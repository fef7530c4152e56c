"""How a sampler takes a model from one token to the next."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.language.model import BDH, TokenModel
from bdh.layer import stock
from bdh.layer.kernels import layer_norm
from bdh.layer.shortcuts import burst
from bdh.layer.stack import make_block
from bdh.training.task import Variables

BURST = 16  # tokens sampled between trips to the host

Pick = Callable[[Int[Array, ""], Float[Array, "B V"]], Int[Array, " B"]]  # from a token's number in the burst
Step = Callable[[Int[Array, ""], Int[Array, " B"], PyTree], tuple[Float[Array, "B V"], PyTree]]


class Stepper:
    """Calls the model on each token."""

    def __init__(self, model: TokenModel) -> None:
        self._model = model

    def arrange(self, variables: Variables, rows: int) -> PyTree:
        """What `burst` takes as weights."""
        return variables

    def burst(
        self, weights: PyTree, state: PyTree, newest: Int[Array, " B"], count: Int[Array, ""], pick: Pick
    ) -> tuple[PyTree, Int[Array, "B BURST"]]:
        """Feeds `newest` and then its own picks. Gives the state before the last pick, and `count` picks."""

        def step(index: Array, token: Array, state: PyTree) -> tuple[Array, PyTree]:
            logits, state = self._model.bind(weights)(token[:, None], state)
            return logits[:, 0], state

        return _feed_back(step, state, newest, count, pick)


class _BurstStepper(Stepper):
    """The stock model, by its shortcut, unless the variables hold an edit."""

    _arrange = staticmethod(jax.jit(burst.arrange, static_argnums=(1, 2)))

    def arrange(self, variables: Variables, rows: int) -> PyTree:
        return variables, None if "edits" in variables else self._arrange(
            variables["params"]["layer"], self._model.config, rows
        )

    def burst(self, weights: PyTree, state: PyTree, newest: Array, count: Array, pick: Pick) -> tuple[PyTree, Array]:
        (variables, arranged), config = weights, self._model.config
        if arranged is None:
            return super().burst(variables, state, newest, count, pick)
        model, block = self._model.bind(variables), make_block(config, parent=None)
        fixed, caches = burst.begin(
            config, state, jnp.arange(BURST) < count, variables["constants"]["layer"]["frequencies"]
        )

        def step(index: Array, token: Array, caches: list[burst.Cache]) -> tuple[Array, list[burst.Cache]]:
            v = layer_norm(model.embedded(token[:, None], None)[:, 0])
            v, caches = burst.token(block, arranged, fixed, index, v, caches)
            return model.readout(v), caches

        caches, tokens = _feed_back(step, caches, newest, count, pick)
        return burst.end(config, fixed, caches, count), tokens


def _feed_back(step: Step, state: PyTree, newest: Array, count: Array, pick: Pick) -> tuple[PyTree, Array]:
    def one(index: Array, running: tuple[PyTree, Array, Array]) -> tuple[PyTree, Array, Array]:
        state, token, tokens = running
        logits, state = step(index, token, state)
        token = pick(index, logits)
        return state, token, tokens.at[:, index].set(token)

    state, _, tokens = jax.lax.fori_loop(0, count, one, (state, newest, jnp.zeros((len(newest), BURST), jnp.int32)))
    return state, tokens


def make_stepper(model: TokenModel) -> Stepper:
    """A subclass of `BDH` may have changed anything, so it is called as it is."""
    implemented = type(model) is BDH and not stock.departures(model.config, **burst.SERVES)
    return _BurstStepper(model) if implemented and model.config.fused_kernels else Stepper(model)

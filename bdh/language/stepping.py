"""How a sampler takes a model from one token to the next."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.language.model import BDH, TokenModel
from bdh.layer import decoding
from bdh.layer.chips import current_chip
from bdh.layer.numerics import layer_norm
from bdh.layer.types import Settings, Weights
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


class _DecodingStepper(Stepper):
    """The stock model, on the decoding path."""

    _arrange = staticmethod(jax.jit(decoding.arrange, static_argnums=(1, 2)))

    def _plan(self, variables: Variables, rows: int) -> tuple[Weights, Settings, bool]:
        weights, settings = Weights(**variables["params"]["layer"]), self._model.config.settings()
        return weights, settings, decoding.worth_skipping(current_chip().platform, rows, weights, settings)

    def arrange(self, variables: Variables, rows: int) -> PyTree:
        return variables, self._arrange(*self._plan(variables, rows))

    def burst(self, weights: PyTree, state: PyTree, newest: Array, count: Array, pick: Pick) -> tuple[PyTree, Array]:
        variables, arranged = weights
        model, (_, settings, skip) = self._model.bind(variables), self._plan(variables, len(newest))
        frequencies = variables["constants"]["layer"]["frequencies"]
        burst, caches = decoding.begin(state, jnp.arange(BURST) < count, frequencies, settings)

        def step(index: Array, token: Array, caches: list[decoding.Cache]) -> tuple[Array, list[decoding.Cache]]:
            v = layer_norm(model.embedded(token[:, None], None)[:, 0])
            v, caches = decoding.DecodingPath(settings, burst, index, skip=skip).layers(arranged, v, caches)
            return model.readout(v), caches

        caches, tokens = _feed_back(step, caches, newest, count, pick)
        return decoding.end(burst, caches, count, settings), tokens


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
    implemented = type(model) is BDH and not model.config.departures(**decoding.IMPLEMENTS)
    return _DecodingStepper(model) if implemented and model.config.fused_kernels else Stepper(model)

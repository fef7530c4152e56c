"""The general path: any parts, and all heads at once. Fast paths are tested against it.

Without `fused_kernels` all of its gradients come from autodiff, so forward mode works too.
"""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from bdh.layer import attention, dropout, kernels
from bdh.layer.equations import Heads, HeadsOutput
from bdh.layer.memory import sequence
from bdh.layer.numerics import einsum
from bdh.layer.stack import SequencePath
from bdh.layer.types import LayerOutput, Noise, Weights, density_samples

Watcher = Callable[[Literal["x", "y"], Float[Array, "B T H N"]], Float[Array, "B T H N"]]


class GeneralPath(SequencePath):
    """x and y are (B, T, H, N)."""

    watcher: Watcher | None = None

    def watch(self, name: Literal["x", "y"], values: Array) -> Array:
        return values if self.watcher is None else self.watcher(name, values)

    def layer_norm(self, x: Array) -> Array:
        return kernels.layer_norm(x) if self.settings.options.fused_kernels else super().layer_norm(x)

    def sum_over_heads(
        self, through: Callable[[Heads], HeadsOutput], weights: Weights, state: PyTree, noise: Noise | None
    ) -> LayerOutput:
        s, by_token = self.settings, self.tokens.positions.shape
        multiply, (count, width, neurons) = kernels.Products(s.dtype, s.options.fused_kernels), weights.encoder.shape

        def encoder(v: Float[Array, "B T d"]) -> Float[Array, "B T H N"]:
            side_by_side = weights.encoder.swapaxes(0, 1).reshape(width, -1)
            return multiply(v.reshape(-1, width), side_by_side).reshape(*by_token, count, neurons)

        def encoder_v(a: Float[Array, "B T H d"], _: Array) -> Float[Array, "B T H N"]:
            drive = multiply(a.reshape(-1, count, width).swapaxes(0, 1), weights.encoder_v)
            return drive.swapaxes(0, 1).reshape(*by_token, count, neurons)

        def decoder(y: Float[Array, "B T H N"]) -> Float[Array, "B T d"]:
            return multiply(y.reshape(-1, count * neurons), weights.decoder.reshape(-1, width)).reshape(*by_token, -1)

        def drop(y: Array) -> Array:
            if noise is None:
                return y
            return y * dropout.keep_factor(noise.tokens[..., None, None], noise.neurons, s.options.dropout)

        def memory(x: Array, v: Array) -> tuple[Array, PyTree]:
            return self._attend(x, v, weights.bias) if s.memory is None else self._remember(weights, state, x, v)

        heads = Heads(encoder=encoder, memory=memory, encoder_v=encoder_v, dropout=drop, decoder=decoder)
        update, after, x, y = through(heads)
        firing = jnp.stack([(density_samples(each, 1) != 0).sum((2, 3), jnp.float32) for each in (x, y)], -1)
        return LayerOutput(s.sum_over_shards(update), after, firing)

    def _remember(
        self, weights: Weights, state: PyTree, x: Float[Array, "B T H N"], v: Float[Array, "B T d"]
    ) -> tuple[Float[Array, "B T H d"], PyTree]:
        s = self.settings
        assert s.memory is not None
        rule = s.memory.clone(neurons=x.shape[-1])  # this device's
        a, state = sequence.run(
            rule,
            {**(weights.memory or {}), **({} if s.options.own_memory else {"constants": self.constants})},
            sequence.initial_states(rule, len(x)) if state is None else state,
            (x, v, self.tokens),
            chunk_size=self.plan.chunk,
            for_cpu=s.options.fused_kernels and not self.plan.batched,
        )
        return s.sum_over_shards(a), state

    def _attend(
        self, x: Float[Array, "B T H N"], v: Float[Array, "B T d"], bias: Float[Array, "H T T"] | None
    ) -> tuple[Float[Array, "B T H d"], None]:
        weights = attention.normalized(einsum("bihn,bjhn->bhij", x, x, self.settings.dtype), self.settings, bias)
        return einsum("bhij,bjd->bihd", weights, v, self.settings.dtype), None

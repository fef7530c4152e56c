"""All the layers over a batch of sequences, on any path."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from bdh.layer import dropout, equations
from bdh.layer.types import LayerOutput, Noise, Settings, Tokens, Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How the work is cut. No field changes the result."""

    chunk: int
    batched: bool  # whether heads and rows go into batched products, as accelerators want, or come one by one
    recompute: bool  # whether the backward pass makes the N-wide arrays anew


class SequencePath(equations.Path):
    """A path for one call's tokens. Whatever all layers share, it prepares once."""

    def __init__(self, settings: Settings, plan: Plan, tokens: Tokens, constants: Mapping[str, Array]) -> None:
        super().__init__(settings)
        self.plan, self.tokens, self.constants = plan, tokens, constants

    def layer(self, weights: Weights, v: Float[Array, "B T d"], state: PyTree, noise: Noise | None) -> LayerOutput:
        def run(weights: Weights, v: Array, state: PyTree, noise: Noise | None) -> LayerOutput:
            return equations.layer(self, weights, v, state, noise)

        return (jax.checkpoint(run) if self.plan.recompute else run)(weights, v, state, noise)

    def layers(
        self, weights: Sequence[Weights], v: Float[Array, "B T d"], state: PyTree, noise: Noise | None, jit: bool = True
    ) -> LayerOutput:
        """`weights` has one entry for all layers, or one for each. The state's arrays begin with (B, L).

        With `jit` the layer is traced and differentiated once for all rounds.
        """
        depth, layer = self.settings.options.n_layer, jax.jit(self.layer) if jit else self.layer

        def one(v: Array, index: Array | int, own: Weights | None) -> tuple[Array, PyTree]:
            before = jax.tree.map(lambda leaf: leaf[:, index], state)
            v, after, firing = layer(own or weights[0], v, before, noise and dropout.for_layer(noise, index))
            return v, (after, firing)

        if self.plan.recompute:  # in a loop, XLA cannot hold several layers' recomputed arrays and gradients at once
            stacked = jax.tree.map(lambda *each: jnp.stack(each), *weights) if len(weights) > 1 else None
            v, scanned = jax.lax.scan(lambda v, own: one(v, *own), v, (jnp.arange(depth), stacked))
            # Not a transpose, whose layout XLA would give to a run's whole carry, at the price of a copy of that.
            states, firing = jax.tree.map(lambda leaf: jnp.stack(jnp.unstack(leaf), 1), scanned)
        else:
            outputs = []
            for index, own in enumerate(list(weights) * (depth // len(weights))):
                v, output = one(v, index, own)
                outputs.append(output)
            states, firing = jax.tree.map(lambda *each: jnp.stack(each, 1), *outputs)
        return LayerOutput(v, states, self.settings.sum_over_shards(firing.sum(1)))

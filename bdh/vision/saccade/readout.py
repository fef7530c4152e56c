"""The rollout with its two outputs, the class and the reconstruction, after any glimpse."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.vision import augment
from bdh.vision.config import VisionConfig
from bdh.vision.saccade.model import MEMORIES, Outcome, RecurrentAttention
from bdh.vision.saccade.stopping import Stopping
from bdh.vision.stem import Dense


class SaccadeNetwork(nn.Module):
    config: VisionConfig
    classes: int

    def setup(self) -> None:
        dtype = self.config.vision.dtype
        self.encoder = RecurrentAttention(self.config)
        self.head = MEMORIES[self.config.mode.memory][1](self.config)
        self.classifier = Dense(self.classes, dtype, nn.initializers.zeros, role="default")
        self.stopping = Stopping()

    def reconstruct(self, seen: Outcome, index: Int[Array, ""] | int) -> Float[Array, "R C S S"]:
        """After the glimpse of that index, normalized."""
        return self.head(*self._remembered(seen, seen, index))

    def after_each(self, seen: Outcome, last: Outcome, measure: Callable[[Array], PyTree]) -> PyTree:
        """`measure` of the reconstruction after each glimpse, stacked. That glimpse's own outcome is from `last`."""
        if self.is_initializing():
            self.reconstruct(seen, 0)
        head, variables = self.head.unbind()

        def measured(index: Array) -> PyTree:
            return measure(head.bind(variables)(*self._remembered(seen, last, index)))

        return jax.lax.map(measured, jnp.arange(len(seen.summary)))

    def reconstructions(self, seen: Outcome) -> Float[Array, "K R S S C"]:
        """In [0, 1]."""
        return self.after_each(
            seen,
            seen,
            lambda planes: jnp.clip(augment.denormalize(jnp.moveaxis(planes, 1, -1), self.config.augment), 0, 1),
        )

    @nn.nowrap
    def _remembered(self, seen: Outcome, last: Outcome, index: Int[Array, ""] | int) -> tuple[PyTree, Array]:
        def where(flags: Array, chosen: Array, other: Array | int) -> Array:
            return jnp.where(flags.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)

        order, written = jnp.arange(len(seen.summary)), seen.written
        if last is not seen:
            written = jax.tree.map(lambda own, before: where(order == index, own, before), last.written, written)
        kept = order == index if self.config.mode.wipe_memory else order <= index
        return written._replace(values=where(kept, written.values, 0)), last.summary[index]

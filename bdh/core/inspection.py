"""Looking inside: the plain layers, with every x and y recorded and open to change."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from bdh.errors import Error

Edit = Callable[[Literal["x", "y"], int, Array], Array]  # (name, layer, activations (B, T, n)) to activations


class Activity(NamedTuple):
    """Every neuron's activations, (B, L, T, n). Neuron i of head h is number h·N + i."""

    x: Array
    y: Array


class Recorder:
    """Collects what the layers tap, after passing it through `edit`."""

    def __init__(self, edit: Edit | None) -> None:
        self._edit = edit
        self._seen: dict[str, list[Array]] = {"x": [], "y": []}

    def __call__(self, name: Literal["x", "y"], by_head: Array) -> Array:
        rows, heads, length, _ = by_head.shape
        values = by_head.swapaxes(1, 2).reshape(rows, length, -1)
        if self._edit is not None:
            edited = self._edit(name, len(self._seen[name]), values)
            if getattr(edited, "shape", None) != values.shape:
                raise Error(f"edit must return an array of the shape that it is given, {values.shape}")
            values = jnp.asarray(edited, jnp.float32)
        self._seen[name].append(values)
        return values.reshape(rows, length, heads, -1).swapaxes(1, 2)

    def activity(self) -> Activity:
        return Activity(jnp.stack(self._seen["x"], 1), jnp.stack(self._seen["y"], 1))

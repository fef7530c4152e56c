"""Looking inside: the layers on the general path, with every x and y recorded and open to change."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from bdh.errors import Error

Edit = Callable[[Literal["x", "y"], int, Float[Array, "B T n"]], Float[Array, "B T n"]]  # name, layer, activations


class Activity(NamedTuple):
    """Every neuron's activations. Neuron i of head h is number h·N + i."""

    x: Float[Array, "B L T n"]
    y: Float[Array, "B L T n"]


class Recorder:
    """Collects what the layers show it, after passing it through `edit`."""

    def __init__(self, edit: Edit | None) -> None:
        self._edit = edit
        self._seen: dict[str, list[Array]] = {"x": [], "y": []}

    def __call__(self, name: Literal["x", "y"], by_head: Float[Array, "B T H N"]) -> Float[Array, "B T H N"]:
        values = by_head.reshape(*by_head.shape[:2], -1)
        if self._edit is not None:
            edited = self._edit(name, len(self._seen[name]), values)
            if getattr(edited, "shape", None) != values.shape:
                raise Error(f"edit must return an array of the shape that it is given, {values.shape}")
            values = jnp.asarray(edited, jnp.float32)
        self._seen[name].append(values)
        return values.reshape(by_head.shape)

    def activity(self) -> Activity:
        if len({each.shape for each in self._seen["x"]}) != 1:
            raise Error("inspect needs a model that calls bdh.BDHLayer, with the same number of neurons each time")
        return Activity(jnp.stack(self._seen["x"], 1), jnp.stack(self._seen["y"], 1))

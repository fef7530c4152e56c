"""Changing x and y from outside. An edit lies among a model's variables, so it reaches the layer through any model."""

from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from bdh.errors import Error

Edit = Callable[[Literal["x", "y"], int, Float[Array, "B T n"]], Float[Array, "B T n"]]  # name, round, activations


def with_edit(variables: Mapping[str, PyTree], edit: Edit | None) -> Mapping[str, PyTree]:
    """The variables, with `edit` for every `BDHLayer` that they belong to."""
    if edit is None:
        return variables
    if not callable(edit):
        raise Error(f"edit must be a function of (name, round, values), not {edit!r}")
    # A new function each time, or jit would reuse a program from when the globals that it reads had other values.
    fresh = jax.tree_util.Partial(lambda *arguments: edit(*arguments))

    def placed(params: Mapping[str, PyTree]) -> dict[str, PyTree]:
        if "encoder_v" in params.get("layer_0", params):
            return {"edit": fresh}
        return {name: own for name, each in params.items() if isinstance(each, Mapping) and (own := placed(each))}

    if not (edits := placed(variables["params"])):
        raise Error("edit needs a model with BDH's neurons, and this one has none")
    return {**variables, "edits": edits}


def side_by_side(values: Float[Array, "H B T N"]) -> Float[Array, "B T n"]:
    """Neuron i of head h is number h·N + i."""
    return jnp.moveaxis(values, 0, 2).reshape(*values.shape[1:3], -1)


def edited(edit: Edit, round: int, name: Literal["x", "y"], values: Float[Array, "H B T N"]) -> Float[Array, "H B T N"]:
    before = side_by_side(values).astype(jnp.float32)
    after = edit(name, round, before)
    if getattr(after, "shape", None) != before.shape:
        raise Error(f"edit must return an array of the shape that it is given, {before.shape}")
    return jnp.moveaxis(jnp.asarray(after, values.dtype).reshape(*before.shape[:2], len(values), -1), 2, 0)

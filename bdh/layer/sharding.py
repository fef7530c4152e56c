"""How the layer's arrays lie on a mesh with a data axis and a neuron axis."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from bdh.layer import stock
from bdh.layer.activations import ELEMENTWISE
from bdh.layer.config import LayerConfig
from bdh.layer.context import DATA_AXIS, NEURON_AXIS, Context, State
from bdh.layer.dropout import DropoutSeeds
from bdh.layer.roles import NEURON_AXES, Declaration
from bdh.layer.rounds import Results

NEURON_SHARDING = "neuron sharding (runtime.mesh.neuron)"
# The parts under which a layer needs nothing from other devices' neurons but the two sums that it exchanges.
SPLITS_BY_NEURON: stock.Allowed = {
    "activation": tuple(ELEMENTWISE),
    "decay": None,
    "share_weights": None,
    "shifted_heads": None,
}


class Axes(NamedTuple):
    """The mesh axes that rows and neurons are split along, or None for each that is not."""

    data: str | None = None
    neuron: str | None = None

    def state(self) -> P:
        return P(self.data, None, None, self.neuron) if self.neuron else P(self.data)


def neuron_groups(config: LayerConfig) -> int:
    """How finely a head can be cut without parting a pair of neurons."""
    return 1 if config.neurons % 2 or stock.departures(config, **SPLITS_BY_NEURON) else config.neurons // 2


def ambient_axes(config: LayerConfig, rows: int) -> Axes:
    """The axes of the mesh set by `jax.set_mesh` that divide these rows and these pairs of neurons."""
    mesh = jax.sharding.get_abstract_mesh()
    if any(kind != AxisType.Auto for kind in mesh.axis_types):
        return Axes()  # the caller places its arrays itself
    if mesh.shape.get(NEURON_AXIS, 1) > 1:
        stock.refuse(config, NEURON_SHARDING, **SPLITS_BY_NEURON)

    def usable(name: str, count: int) -> str | None:
        size = mesh.shape.get(name, 1)
        return name if size > 1 and count % size == 0 else None

    return Axes(usable(DATA_AXIS, rows), usable(NEURON_AXIS, neuron_groups(config)))


def per_shard(rounds: Callable[..., Results], axes: Axes) -> Callable[..., Results]:
    """Has each device run `rounds(weights, v, state, context)` on its own rows and neurons."""
    if axes == Axes():
        return rounds

    def placement(path: jax.tree_util.KeyPath, _: Array) -> P:
        return (
            Declaration("default", NEURON_AXES[path[-1].key]).spec
            if axes.neuron and path[-1].key in NEURON_AXES
            else P()
        )  # type: ignore[attr-defined]

    def averaged(tree: PyTree, axis: str | None) -> PyTree:
        return jax.tree.map(
            lambda leaf: jax.lax.pmean(leaf, axis) if axis and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
        )

    def on_one_device(*arguments: PyTree) -> Results:
        results = rounds(*arguments)
        losses, changed = averaged((results.losses, results.changed), axes.data)
        return results._replace(density=averaged(results.density, axes.neuron), losses=losses, changed=changed)

    def sharded(weights: PyTree, v: Array, state: State, context: Context) -> Results:
        rows: PyTree = P(axes.data)
        seeds = context.seeds and DropoutSeeds(rows, P(None, axes.neuron))  # type: ignore[arg-type]
        alike = context.rotation is not None and len(context.rotation.cos) == 1
        rotation = P(None if alike else axes.data, None, axes.neuron)
        placed = context.replace(inputs=rows, rows=rows, tokens=rows, seeds=seeds, bias=P(), rotation=rotation)  # type: ignore[attr-defined]
        return jax.shard_map(
            on_one_device,
            in_specs=(jax.tree.map_with_path(placement, weights), rows, axes.state(), placed),
            out_specs=Results(rows, axes.state(), rows, rows, P(), P()),  # type: ignore[arg-type]
            check_vma=False,
        )(weights, v, state, context)

    return sharded

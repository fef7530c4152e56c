"""How the layer's arrays lie on a mesh with a data axis and a neuron axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from bdh.core.types import DATA_AXIS, NEURON_AXIS, Noise, Rotation, Surroundings, Weights


class Axes(NamedTuple):
    """The mesh axes that rows and neurons are split along, or None for each that is not."""

    data: str | None
    neuron: str | None

    def weights(self) -> Weights:
        columns = P(None, None, self.neuron)
        return Weights(columns, columns, P(None, self.neuron, None))  # type: ignore[arg-type]

    def rho(self) -> P:
        return P(self.data, None, None, self.neuron, None)


def neuron_groups(neurons: int) -> int:
    """How finely a head can be cut without parting a pair of neurons."""
    return 1 if neurons % 2 else neurons // 2


def ambient_axes(rows: int, neurons: int) -> Axes:
    """The axes of the mesh set by `jax.set_mesh` that divide these rows and these pairs of neurons."""
    mesh = jax.sharding.get_abstract_mesh()
    if any(kind != AxisType.Auto for kind in mesh.axis_types):
        return Axes(None, None)  # the caller places its arrays itself

    def usable(name: str, count: int) -> str | None:
        size = mesh.shape.get(name, 1)
        return name if size > 1 and count % size == 0 else None

    return Axes(usable(DATA_AXIS, rows), usable(NEURON_AXIS, neuron_groups(neurons)))


def per_shard(layers: Callable[..., Any], axes: Axes, around: Surroundings) -> Callable[..., Any]:
    """Has each device run `layers(weights, v, rho, around) -> (v, rho, firing)` on its own rows and neurons."""
    if axes == (None, None):
        return layers
    rows: Any = P(axes.data)
    table: Any = P(axes.data, None, axes.neuron)
    neurons: Any = P(None, axes.neuron)
    around_specs = (rows, around.rotation and Rotation(table, table), P(), around.noise and Noise(rows, neurons))
    return jax.shard_map(
        layers,
        in_specs=(axes.weights(), rows, axes.rho(), Surroundings(*around_specs)),  # type: ignore[arg-type]
        out_specs=(rows, axes.rho(), rows),
        check_vma=False,
    )


def weight_spec(name: str) -> P:
    """The placement of a parameter, by its name: the three matrices split by neuron, the rest whole."""
    return Axes(DATA_AXIS, NEURON_AXIS).weights()._asdict().get(name, P())

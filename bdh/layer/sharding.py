"""How the layer's arrays lie on a mesh with a data axis and a neuron axis."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from bdh.layer.activations import ELEMENTWISE
from bdh.layer.config import Allowed, LayerOptions
from bdh.layer.roles import MATRICES
from bdh.layer.types import DATA_AXIS, NEURON_AXIS, LayerOutput, Noise, Weights

NEURON_SHARDING = "neuron sharding (runtime.mesh.neuron)"
# The parts under which a layer needs nothing from other devices' neurons but the two sums that it exchanges.
SPLITS_BY_NEURON: Allowed = {
    "activation": tuple(ELEMENTWISE),
    "decay": None,
    "share_weights": None,
    "shifted_heads": None,
}


class Axes(NamedTuple):
    """The mesh axes that rows and neurons are split along, or None for each that is not."""

    data: str | None
    neuron: str | None

    def state(self) -> P:
        return P(self.data, None, None, self.neuron) if self.neuron else P(self.data)


def neuron_groups(options: LayerOptions) -> int:
    """How finely a head can be cut without parting a pair of neurons."""
    return 1 if options.neurons % 2 or options.departures(**SPLITS_BY_NEURON) else options.neurons // 2


def ambient_axes(options: LayerOptions, rows: int) -> Axes:
    """The axes of the mesh set by `jax.set_mesh` that divide these rows and these pairs of neurons."""
    mesh = jax.sharding.get_abstract_mesh()
    if any(kind != AxisType.Auto for kind in mesh.axis_types):
        return Axes(None, None)  # the caller places its arrays itself
    if mesh.shape.get(NEURON_AXIS, 1) > 1:
        options.refuse(NEURON_SHARDING, **SPLITS_BY_NEURON)

    def usable(name: str, count: int) -> str | None:
        size = mesh.shape.get(name, 1)
        return name if size > 1 and count % size == 0 else None

    return Axes(usable(DATA_AXIS, rows), usable(NEURON_AXIS, neuron_groups(options)))


def per_shard(layers: Callable[..., LayerOutput], axes: Axes, options: LayerOptions) -> Callable[..., LayerOutput]:
    """Has each device run `layers(weights, constants, v, state, tokens, noise)` on its own rows and neurons."""
    if axes == (None, None):
        return layers

    def sharded(weights: tuple[Weights, ...], *rest: object) -> LayerOutput:
        rows = P(axes.data)
        split = Weights(**{name: each.spec for name, each in MATRICES.items()}, memory=options.decay_type.placement)  # type: ignore[arg-type]
        split = split._replace(bias=P())  # type: ignore[arg-type]
        noise = None if rest[-1] is None else Noise(rows, P(None, axes.neuron))  # type: ignore[arg-type]
        return jax.shard_map(
            layers,
            in_specs=((split,) * len(weights) if axes.neuron else P(), P(axes.neuron), rows, axes.state(), rows, noise),
            out_specs=LayerOutput(rows, axes.state(), rows),  # type: ignore[arg-type]
            check_vma=False,
        )(weights, *rest)

    return sharded

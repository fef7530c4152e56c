"""Laying a batch out on a mesh, whose devices may belong to several processes."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from bdh.training.batches import Share


def batch_sharding(mesh: Mesh, rows: int, *leading: None) -> NamedSharding:
    """`leading` stands for the axes before the rows. Rows that do not divide go to every device."""
    divides = mesh.shape["data"] > 1 and rows % mesh.shape["data"] == 0
    return NamedSharding(mesh, PartitionSpec(*leading, "data") if divides else PartitionSpec())


def own_rows(mesh: Mesh, rows: int) -> range:
    """The rows of a batch that lie on this process's devices."""
    places = batch_sharding(mesh, rows).addressable_devices_indices_map((rows,)).values()
    spans = [range(rows)[place[0]] for place in places if place]
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def place(mesh: Mesh, share: Share, *leading: None) -> PyTree:
    sharding, axis = batch_sharding(mesh, share.rows, *leading), len(leading)
    if not mesh.is_multi_process:
        return jax.device_put(share.arrays, sharding)

    def spread(own: np.ndarray) -> jax.Array:
        shape = (*own.shape[:axis], share.rows, *own.shape[axis + 1 :])
        return jax.make_array_from_process_local_data(sharding, own, shape)

    return jax.tree.map(spread, share.arrays)

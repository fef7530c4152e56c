"""The losses that blocks add, on their way from the "losses" collection to a task."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree


class Sum(NamedTuple):
    """Of one loss, over the rounds of one call."""

    total: Array
    rounds: Array


def added_losses(variables: Mapping[str, PyTree]) -> dict[str, Array]:
    """Averages the losses that blocks have added, over all rounds of all layers. For a task or a loop of your own.

    Args:
        variables: what `apply` returns beside the result, with `train=True` and `mutable="losses"`.

    Returns:
        Each loss by its name.

    Example:
        >>> import bdh
        >>> class Costly(bdh.Block):
        ...     def __call__(self, v, state, context):
        ...         self.add_loss("cost", jnp.float32(context.round))
        ...         return super().__call__(v, state, context)
        >>> layer, v = bdh.BDHLayer(8, n_layer=2, block=Costly), jnp.ones((1, 5, 8))
        >>> _, added = layer.apply(layer.init(jax.random.key(0), v), v, train=True, mutable="losses")
        >>> float(added_losses(added)["cost"])
        0.5
    """
    by_name = collections.defaultdict(list)
    for path, each in jax.tree.leaves_with_path(variables.get("losses", {}), lambda node: isinstance(node, Sum)):
        by_name[path[-2].key].append(Sum(each.total.sum(), each.rounds.sum()))
    return {
        name: sum(each.total for each in sums) / jnp.maximum(sum(each.rounds for each in sums), 1)
        for name, sums in by_name.items()
    }

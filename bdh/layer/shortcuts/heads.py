"""A head at a time, for a CPU: the arrays stay near the cache, and only one head's need be held at once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from bdh.layer.block import Block, Vectors
from bdh.layer.context import Context, State
from bdh.layer.rounds import KEEP_SUMS

_MEANS = ("density", "losses")  # the collections whose values are means over the heads


class HeadByHead(Block):
    """The stock update is a sum over heads, each term of which is the update of a block with that one head."""

    def setup(self) -> None:
        """The one-headed blocks take up the variables."""

    def update(self, v: Vectors, state: State, context: Context) -> tuple[Vectors, State]:
        config, plain = self.config, self.heads - self.config.shifted_heads
        slopes = None if config.slopes is None else jnp.asarray(config.slopes, jnp.float32)
        rho, key = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), (state.rho, state.key))
        by_head = (self.variables["params"], slopes, context.seeds and context.seeds.neurons, context.bias, rho)

        def one(shifted: int, own: PyTree) -> tuple[Vectors, PyTree]:
            (params, slopes, neurons, bias, rho), key = jax.tree.map(lambda leaf: leaf[None], own)
            block = Block(
                config=dataclasses.replace(config, shifted_heads=shifted),
                heads=1,
                neurons=self.neurons,
                width=self.width,
                parent=None,
            )
            variables = {"params": params, "constants": {"memory": {"decay": {"slopes": slopes}}}}
            before = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), State(rho, key=key))
            local = context.replace(seeds=context.seeds and context.seeds._replace(neurons=neurons), bias=bias)  # type: ignore[attr-defined]
            (update, after), sown = block.apply(variables, v, before, local, method="update", mutable=_MEANS)
            return update, (jax.tree.map(lambda leaf: leaf[:, 0], after), sown)

        outputs = []
        for shifted, heads, keys in ((0, slice(plain), None), (1, slice(plain, self.heads), key)):
            if range(self.heads)[heads]:
                own = (jax.tree.map(lambda leaf, heads=heads: leaf[heads], by_head), keys)
                outputs += _each(functools.partial(one, shifted), own, context.plan.recompute)

        updates, rest = zip(*outputs, strict=True)
        states, sown = zip(*rest, strict=True)
        for collection, means in jax.tree.map(lambda *each: sum(each) / self.heads, *sown).items():
            for name, (mean,) in means.items():
                self.sow(collection, name, mean)
        rho, key = (_stacked([getattr(each, name) for each in states]) for name in ("rho", "key"))
        return functools.reduce(jnp.add, updates), State(rho, key=key)


def _each(function: functools.partial, stacked: PyTree, recompute: bool) -> list[PyTree]:
    if recompute:  # a loop holds one head's recomputed arrays at a time
        return _unstacked(jax.lax.map(jax.checkpoint(function, policy=KEEP_SUMS), stacked))
    return list(map(jax.jit(function), _unstacked(stacked)))


def _unstacked(tree: PyTree) -> list[PyTree]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, own) for own in zip(*map(jnp.unstack, leaves), strict=True)]


def _stacked(by_head: list[Array | None]) -> Array | None:
    found = [each for each in by_head if each is not None]
    return jnp.stack(found, 1) if found else None

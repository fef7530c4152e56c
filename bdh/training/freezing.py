"""`training.freeze`: the parameters that keep their values."""

import fnmatch
from collections.abc import Sequence

import jax
from jaxtyping import PyTree

from bdh.errors import Error
from bdh.training.optimizer import path_names


def frozen_among(params: PyTree, patterns: Sequence[str]) -> PyTree:
    """For each array, whether a pattern matches its path, such as layer/encoder, or that of a module above it."""

    def matching(path: jax.tree_util.KeyPath) -> set[str]:
        names = path_names(path)
        modules = ["/".join(names[: end + 1]) for end in range(len(names))]
        return {pattern for pattern in patterns if any(fnmatch.fnmatchcase(each, pattern) for each in modules)}

    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    if strangers := set(patterns).difference(*map(matching, paths)):
        known = ["/".join(path_names(path)) for path in paths]
        raise Error(f"training.freeze: {min(strangers)} is none of {', '.join(known[:40])}{', …' * (len(known) > 40)}")
    if patterns and all(map(matching, paths)):
        raise Error("training.freeze leaves nothing to train")
    return jax.tree.map_with_path(lambda path, _: bool(matching(path)), params)


def held(patterns: Sequence[str], params: PyTree) -> PyTree:
    """Without a gradient for the frozen ones, which would cost time and count toward the clip."""
    frozen = frozen_among(params, patterns)
    return jax.tree.map(lambda leaf, is_frozen: jax.lax.stop_gradient(leaf) if is_frozen else leaf, params, frozen)

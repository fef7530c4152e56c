"""Checks for parts of your own. The names in `__all__` are public."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bdh.config import build, in_effect
from bdh.config.options import as_mapping
from bdh.errors import Error
from bdh.language.architectures import ModelConfig, make_model
from bdh.language.checks import Checks
from bdh.language.model import BDH, BDHConfig, TokenModel
from bdh.layer import parts, positions
from bdh.layer.block import Block
from bdh.layer.memory import sequence
from bdh.layer.memory.base import Memory
from bdh.layer.memory.sequence import chunk_takes_flags, has_chunk
from bdh.layer.positions import Tokens
from bdh.layer.stack import BDHLayer

__all__ = ["check_memory", "check_model"]

_SMALL = {"n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 4, "dtype": "float32"}
_Reader = Callable[[PyTree, PyTree, Array, Array, Tokens], tuple[Array, PyTree]]  # params, state, x, v: a, state

_WARM_UP = 5  # tokens before those that are compared, so that state and positions do not start at zero


def check_model(model: Any, *, length: int = 12, tolerance: float = 1e-3, seed: int = 0, **options: PyTree) -> None:
    """Checks a causal model on random tokens and parameters, in float32.

    No token may depend on a later one, in training or out of it. Any split of a sequence must give the same result.
    Padding must change nothing, and a reset must forget everything. Every parameter must get a gradient.

    Args:
        model: a `bdh.BDH` or `bdh.BDHLayer`, a `bdh.BDHConfig`, or a config from `bdh.load_config`. A subclass of
            `bdh.Block` or of `bdh.BDH`, or a block's "file.py:Name", stands for a small model with it.
        length: the tokens of a row.
        tolerance: the largest difference allowed, relative to the largest result.
        seed: for the tokens and parameters.
        **options: fields of `bdh.BDHConfig` to change, such as `block_options`.

    Returns:
        Nothing.

    Raises:
        AssertionError: with what is wrong.

    Example:
        >>> import bdh
        >>> class Centred(bdh.Block):
        ...     def __call__(self, v, state, context):
        ...         return super().__call__(v - v.mean(1, keepdims=True), state, context)
        >>> check_model(Centred, n_layer=1)
        Traceback (most recent call last):
        AssertionError: this model sees the future: token 0 depends on token 1 or later
    """
    if length < 4:
        raise Error(f"length must be at least 4, not {length}")
    checks = Checks(_make_model(model, options | {"dtype": "float32"}), length, tolerance, seed)
    for check in (checks.causality, checks.splits, checks.padding, checks.gradients):
        if fault := check():
            raise AssertionError(f"this model {fault}")


def _make_model(model: Any, options: dict[str, PyTree]) -> nn.Module:
    model = getattr(model, "model", model)  # of a loaded run, or of a whole config
    if isinstance(model, BDHLayer):
        return model.clone(**options)
    if isinstance(model, TokenModel):
        return model.clone(config=dataclasses.replace(model.config, **options))
    if isinstance(model, str) or (isinstance(model, type) and issubclass(model, Block | BDH)):
        model = {
            **_SMALL,
            "n_layer": 2,
            "type" if isinstance(model, type) and issubclass(model, BDH) else "block": model,
        }
    if (table := as_mapping(model)) is None:
        raise Error(f"check_model takes a model, a config, or a subclass of bdh.Block, not {model!r}")
    config = in_effect(build(ModelConfig, {**table, **options}))
    return make_model(config, config.vocab_size or 256, block_size=8)


def check_memory(
    memory: type[Memory] | Memory | str, *, length: int = 13, tolerance: float = 1e-3, seed: int = 0, **options: PyTree
) -> None:
    """Checks a memory rule on random inputs and parameters, in float32.

    Its `step` must give finite results of the right shapes, and finite gradients. If it has a `chunk`, no
    token of that may depend on a later one, and it must agree with `step` in what it reads, in the state that
    it leaves, and in the gradients for x, v, the state and the parameters. That is tried from the initial state
    and from a later one, at several lengths, and with padding and resets if the `chunk` takes them.

    Args:
        memory: a subclass of `bdh.Memory`, an instance of one, or a value of `model.memory`.
        length: the most tokens in a chunk.
        tolerance: the largest difference allowed, relative to an array's largest value.
        seed: for the inputs and parameters.
        **options: the rule's fields, and perhaps `heads`, `neurons` and `width`. For a built-in rule they are
            the layer's options, such as `decay`.

    Returns:
        Nothing.

    Raises:
        AssertionError: with what differs, and by how much.
        bdh.Error: if this is no memory rule, or its results have the wrong shapes.

    Example:
        >>> check_memory("delta", decay="gated", length=4)
    """
    if length < 2:
        raise Error(f"length must be at least 2, not {length}")
    rule, rng = _make_rule(memory, options), np.random.default_rng(seed)

    def normal(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape), jnp.float32)

    def inputs(count: int) -> tuple[Array, Array]:
        return jax.nn.relu(normal(count, rule.heads, rule.neurons)) / 2, normal(count, rule.width)

    variables = rule.init(jax.random.key(seed), *sequence.example_token(rule), method="step")
    # Parameters that start at zero would hide the terms that they multiply.
    params = jax.tree.map(lambda leaf: leaf + 0.1 * normal(*leaf.shape), variables.get("params", {}))

    def stepwise(params: PyTree, state: PyTree, x: Array, v: Array, tokens: Tokens) -> tuple[Array, PyTree]:
        return sequence.by_steps(rule, {**variables, "params": params}, state, (x, v, tokens))

    def chunkwise(params: PyTree, state: PyTree, x: Array, v: Array, tokens: Tokens) -> tuple[Array, PyTree]:
        return sequence.by_chunk(rule, {**variables, "params": params}, state, (x, v, tokens))

    with jax.default_matmul_precision("highest"):
        first = sequence.initial_state(rule)
        _, later = jax.jit(stepwise)(params, first, *inputs(_WARM_UP), _tokens(0, _WARM_UP))
        by_step, by_chunk = (jax.jit(functools.partial(_results, read)) for read in (stepwise, chunkwise))
        for case, state, tokens in _cases(rule, first, later, length):
            x, v = inputs(len(tokens.positions))
            expected = by_step(params, state, x, v, tokens)
            for name, leaf in _named(expected):
                if np.isnan(leaf).any() or (np.isinf(leaf).any() and not name.startswith("the state")):
                    raise AssertionError(f"{type(rule).__name__}.step: {name} is not finite, {case}")
            if has_chunk(rule):
                where = f"{type(rule).__name__}.chunk, {case}"
                _check_causal(functools.partial(by_chunk, params, state), x, v, tokens, inputs(len(v)), where)
                _check_close(by_chunk(params, state, x, v, tokens), expected, tolerance, where)


def _make_rule(memory: type[Memory] | Memory | str, options: dict[str, PyTree]) -> Memory:
    if isinstance(memory, Memory):
        return memory.clone(**options)
    sizes = {name: options.pop(name) for name in ("heads", "neurons", "width") if name in options}
    own = not isinstance(memory, str) or ":" in memory
    layer = BDHConfig(memory=memory, **_SMALL | ({"memory_options": options} if own else options))  # type: ignore[arg-type]
    return parts.make_memory(in_effect(layer)).clone(**sizes)


def _tokens(start: int, count: int, mask: np.ndarray | None = None, reset: np.ndarray | None = None) -> Tokens:
    flags = jax.tree.map(lambda each: jnp.asarray(each)[None], (mask, reset))
    places, _ = positions.advance(positions.timeline_of((1, count), *flags), jnp.array([start]))
    return jax.tree.map(lambda leaf: leaf[0], Tokens(places, *flags))


def _cases(rule: Memory, first: PyTree, later: PyTree, length: int) -> Iterator[tuple[str, PyTree, Tokens]]:
    yield f"on {length} tokens from the initial state", first, _tokens(0, length)
    yield f"on {length} tokens after {_WARM_UP} others", later, _tokens(_WARM_UP, length)
    if has_chunk(rule):
        yield f"on one token after {_WARM_UP} others", later, _tokens(_WARM_UP, 1)
    if has_chunk(rule) and chunk_takes_flags(rule):
        place = np.arange(length)
        mask = (place % 3 != 0) | (place == length // 2)
        yield "with padding", later, _tokens(_WARM_UP, length, mask, place < 0)
        yield "with padding and a reset", later, _tokens(_WARM_UP, length, mask, place == length // 2)


def _results(read: _Reader, params: PyTree, state: PyTree, x: Array, v: Array, tokens: Tokens) -> dict[str, PyTree]:
    """What a reader gives, and the gradients of a random weighting of that."""

    def total(*arguments: PyTree) -> tuple[Array, PyTree]:
        a, after = read(*arguments, tokens)  # type: ignore[call-arg]
        a = a if tokens.mask is None else jnp.where(tokens.mask[:, None, None], a, 0)  # padding may read anything
        leaves = [leaf for leaf in jax.tree.leaves((a, after)) if jnp.issubdtype(leaf.dtype, jnp.floating)]
        weights = (np.random.default_rng(index).standard_normal(leaf.shape) for index, leaf in enumerate(leaves))
        return sum(jnp.vdot(weight, leaf) for weight, leaf in zip(weights, leaves, strict=True)), (a, after)  # type: ignore[return-value]

    gradients, (a, after) = jax.grad(total, (0, 1, 2, 3), has_aux=True, allow_int=True)(params, state, x, v)
    gradients = jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, gradients)
    names = (f"the gradient for {name}" for name in ("the parameters", "the state", "x", "v"))
    return {"a": a, "the state": after, **dict(zip(names, gradients, strict=True))}


def _named(results: dict[str, PyTree]) -> Iterator[tuple[str, np.ndarray]]:
    for name in sorted(results, key=lambda name: "gradient" in name):  # a wrong value explains a wrong gradient
        for path, leaf in jax.tree.leaves_with_path(results[name]):
            yield name + jax.tree_util.keystr(path), np.asarray(leaf, np.float64)


def _check_causal(
    read: Callable[..., PyTree], x: Array, v: Array, tokens: Tokens, others: tuple[Array, Array], where: str
) -> None:
    a = np.asarray(read(x, v, tokens)["a"])
    for place in range(1, len(v)):
        changed = (np.concatenate([own[:place], other[place:]]) for own, other in zip((x, v), others, strict=True))
        moved = np.abs(np.asarray(read(*changed, tokens)["a"]) - a)[:place].max((1, 2)) > 1e-5 * np.abs(a).max()
        if moved.any():
            raise AssertionError(f"{where}, is not causal: token {moved.argmax()} depends on token {place} or later")


def _check_close(actual: dict[str, PyTree], expected: dict[str, PyTree], tolerance: float, where: str) -> None:
    for (name, got), (_, wanted) in zip(_named(actual), _named(expected), strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        differing = ~np.isclose(got, wanted, rtol=0, atol=tolerance * scale + 1e-6)
        if differing.any():
            gap = np.abs(got[differing] - wanted[differing]).max()
            raise AssertionError(
                f"{where}, differs from step in {name}: by {gap:.3g}, where the largest is {scale:.3g}"
            )

"""An optimizer of optax's or of the user's own, by its name."""

import contextlib
import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from bdh.config.code import Code, name_of, parameters, value_of
from bdh.errors import Error, first_line

Factory = Callable[..., Any]


@functools.cache
def in_optax() -> dict[str, Factory]:
    """Its functions that make an optimizer from a learning rate."""
    found = (vars(optax.contrib) | vars(optax)).items()
    return {
        name: value
        for name, value in found
        if inspect.isfunction(value) and not name.startswith(("_", "scale_")) and "learning_rate" in parameters(value)
    }


def factory(name: Code) -> Factory:
    if callable(own := value_of(name)):
        return own
    if own not in in_optax():
        [nearest] = difflib.get_close_matches(own, in_optax(), 1, cutoff=0)
        raise Error(
            f"optimizer.type must name an optimizer of optax, or be file.py:name, not {own!r}; did you mean {nearest}?"
        )
    return in_optax()[own]


def _with_rate(name: Code, rate: optax.Schedule, options: Mapping[str, object], decays: PyTree) -> Any:
    make = factory(name)
    if not callable(value_of(name)):
        known = inspect.signature(make).parameters
        if "weight_decay" in known or "weight_decay_rate" in known:
            masks = [each for each in ("weight_decay_mask", "mask") if each in known]
            options = dict.fromkeys(masks[:1], decays) | dict(options)
        if known["learning_rate"].annotation in (float, jax.typing.ArrayLike):  # so it takes no schedule
            return optax.inject_hyperparams(lambda learning_rate: make(learning_rate=learning_rate, **options))(rate)
    return make(learning_rate=rate, **options)


def named(
    name: Code, rate: optax.Schedule, options: Mapping[str, object], labels: Callable[[PyTree], PyTree]
) -> optax.GradientTransformation:
    """One optimizer for all parameters that are not frozen. Its random keys are kept as integers, for checkpoints."""

    @contextlib.contextmanager
    def made_for(params: PyTree) -> Iterator[optax.GradientTransformationExtraArgs]:
        roles = labels(params) if callable(labels) else labels
        decays = jax.tree.map(lambda role: optax.MaskedNode() if role == "frozen" else role != "no_decay", roles)
        try:
            own = _with_rate(name, rate, options, decays)
            if not isinstance(own, optax.GradientTransformation):
                raise TypeError(f"it must return an optax.GradientTransformation, not a {type(own).__name__}")
            sides = jax.tree.map(lambda role: "frozen" if role == "frozen" else "trained", roles)
            yield optax.partition({"trained": own, "frozen": optax.set_to_zero()}, sides)
        except (TypeError, ValueError) as error:
            raise Error(f"optimizer.type={name_of(name)} cannot be used: {first_line(error)}") from error

    def init(params: PyTree) -> optax.OptState:
        with made_for(params) as optimizer:
            state = optimizer.init(params)
        if optax.tree.get_all_with_path(state, "ScheduleFreeState"):
            raise Error(
                f"optimizer.type={name_of(name)} trains other weights than it is to be measured by; use optimizer.ema"
            )
        return _plain(state)

    def update(updates: PyTree, state: optax.OptState, params: PyTree, **more: Any) -> tuple[PyTree, optax.OptState]:
        with made_for(params) as optimizer:
            state = jax.tree.map(_with_keys, jax.eval_shape(optimizer.init, params), state)
            updates, state = optimizer.update(updates, state, params, **more)
        return updates, _plain(state)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _is_key(leaf: jax.Array) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(state: optax.OptState) -> optax.OptState:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _with_keys(like: jax.Array, leaf: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(leaf) if _is_key(like) else leaf

"""What a parameter is to the optimizer and to the mesh, said where the parameter is made.

Flax's own metadata would wrap the arrays, and users index `variables` directly. A collection would be lost by a task
whose `init` keeps only "params", and Muon with it. So `declared_by` traces an init function, and collects the roles.
"""

import contextvars
import dataclasses
import typing
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
from jax import Array
from jax.sharding import PartitionSpec

from bdh.errors import Error
from bdh.layer.context import NEURON_AXIS

Role = Literal["matrix", "default", "no_decay", "frozen"]
Initializer = Callable[[Array, tuple[int, ...]], Array]


class Declaration(NamedTuple):
    role: Role
    neuron_axis: int | None = None  # the array's axis that the mesh's neuron axis splits

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec() if self.neuron_axis is None else PartitionSpec(*[None] * self.neuron_axis, NEURON_AXIS)


# Of each of the stock layer's arrays that has an entry for each neuron, the axis that counts those.
NEURON_AXES = {"encoder": 2, "encoder_v": 2, "decoder": 1, "logits": 1, "frequencies": 0}


@dataclasses.dataclass(frozen=True)
class Declarations:
    """By a parameter's path within its model, and its shape."""

    found: dict[tuple[tuple[str, ...], tuple[int, ...]], Declaration] = dataclasses.field(default_factory=dict)

    def lookup(self, path: Sequence[str], shape: tuple[int, ...]) -> Declaration | None:
        """`path` may lead through anything first, such as an optimizer's state."""
        keys = ((tuple(path[start:]), tuple(shape)) for start in range(len(path)))
        return next((self.found[key] for key in keys if key in self.found), None)


_collecting: contextvars.ContextVar[Declarations | None] = contextvars.ContextVar("declarations", default=None)


def declared_by(init: Callable[[Array], object]) -> Declarations:
    declarations = Declarations()
    token = _collecting.set(declarations)
    try:
        jax.eval_shape(lambda: init(jax.random.key(0)))
    finally:
        _collecting.reset(token)
    return declarations


def declare(module: nn.Module, name: str, init: Initializer, shape: Sequence[int], declaration: Declaration) -> Array:
    if (declarations := _collecting.get()) is not None and not module.has_variable("params", name):
        declarations.found[(*module.path, name), tuple(shape)] = declaration
    return module.param(name, init, tuple(shape))


def matrix(module: nn.Module, name: str, init: Initializer, shape: Sequence[int]) -> Array:
    """One of the block's three."""
    return declare(module, name, init, shape, Declaration("matrix", NEURON_AXES[name]))


def param(module: nn.Module, name: str, init: Initializer, shape: Sequence[int], *, role: Role) -> Array:
    """Flax's `module.param`, for a parameter that says how it is to be optimized.

    Args:
        module: the module that owns it; `self`, as a rule.
        name: its name there.
        init: an initializer, from a key and a shape to an array.
        shape: its shape.
        role: "matrix" (Muon if the run uses that, else AdamW), "default" (AdamW), "no_decay" (AdamW without
            weight decay) or "frozen". A plain `module.param` is "default".

    Returns:
        The parameter's value.

    Example:
        >>> import bdh
        >>> class Gain(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return x * bdh.param(self, "gain", nn.initializers.ones, x.shape[-1:], role="no_decay")
        >>> Gain().init(jax.random.key(0), jax.numpy.ones(3))["params"]["gain"].tolist()
        [1.0, 1.0, 1.0]
    """
    if role not in typing.get_args(Role):
        raise Error(f"the role of {name} must be one of {', '.join(typing.get_args(Role))}, not {role!r}")
    if role == "matrix" and len(shape) < 2:
        raise Error(f'{name} has the shape {tuple(shape)}, so its role cannot be "matrix"')
    return declare(module, name, init, shape, Declaration(role))

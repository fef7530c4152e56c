"""The interface of a memory rule."""

import dataclasses
import inspect

import flax.linen as nn
from jax import Array
from jaxtyping import Float, Int, PyTree

from bdh.errors import Error


class Memory(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """A memory rule: the one step of the layer that looks across tokens. Its recurrence is its definition.

    Define `initial_state` and `step`, for one row and one layer. The library adds rows, layers, padding, resets
    and devices. A rule owns its positions and its decay. Its own dataclass fields are set by
    `model.memory_options`, and its parameters come from `setup` or `@nn.compact`, as in any Flax module.

    Attributes:
        heads: H. The model sets all three; the defaults are for trying a rule by itself.
        neurons: N, the neurons of a head.
        width: d.

    Example:
        >>> import bdh, jax, jax.numpy as jnp
        >>> class Decaying(bdh.Memory):
        ...     rate: float = 0.1
        ...     def initial_state(self):
        ...         return jnp.zeros((self.heads, self.neurons, self.width))
        ...     def step(self, state, x, v, position):
        ...         a = jnp.einsum("hn,hnd->hd", x, state)
        ...         return a, jnp.exp(-self.rate) * (state + x[..., None] * v)
        >>> sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "mlp_internal_dim_multiplier": 4}
        >>> model = bdh.BDH(bdh.BDHConfig(**sizes, memory=Decaying, memory_options={"rate": 0.5}))
        >>> tokens = jnp.array([list(b"dragon")])
        >>> logits, state = model.apply(model.init(jax.random.key(0), tokens), tokens)
        >>> state.rho.shape
        (1, 2, 2, 16, 8)
    """

    heads: int = 2
    neurons: int = 16
    width: int = 8

    def initial_state(self) -> PyTree:
        """The state at the start of a document.

        Returns:
            Any pytree of arrays. It may not use parameters; a learned start can test `position == 0` in `step`.
        """
        raise NotImplementedError

    def step(
        self, state: PyTree, x: Float[Array, "H N"], v: Float[Array, " d"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "H d"], PyTree]:
        """Reads and writes for one token.

        Args:
            state: what the token before left.
            x: the token's activations, which are both its query and its key.
            v: its value.
            position: its number within its document, from 0.

        Returns:
            What each head reads, and the next state, with the shapes and dtypes of the first.
        """
        raise NotImplementedError

    def chunk(
        self, state: PyTree, x: Float[Array, "T H N"], v: Float[Array, "T d"], positions: Int[Array, " T"]
    ) -> tuple[Float[Array, "T H d"], PyTree]:
        """Optional, for speed: `step` over T tokens at once. `bdh.testing.check_memory` holds it to `step`.

        A chunk with padding or the start of a document goes through `step` instead, unless this also takes the
        keywords `mask` and `reset`. Each of those is then None or T booleans, as in a call of the model.

        Args:
            state: what the token before the first left.
            x: the tokens' activations.
            v: their values.
            positions: their numbers within their document.

        Returns:
            What each token reads, and the state after the last.
        """
        raise NotImplementedError


def _defined_at(rule: type[Memory], method: str) -> int:
    return next(depth for depth, each in enumerate(rule.__mro__) if method in vars(each))


def _defines(rule: type[Memory], method: str) -> bool:
    return getattr(rule, method) is not getattr(Memory, method)


def has_chunk(rule: type[Memory]) -> bool:
    """An inherited `chunk` does not count below a new `step`, since it computes the old one."""
    return _defines(rule, "chunk") and _defined_at(rule, "chunk") <= _defined_at(rule, "step")


def chunk_takes_flags(rule: type[Memory]) -> bool:
    return {"mask", "reset"} <= inspect.signature(rule.chunk).parameters.keys()


def check_rule(rule: object, options: dict[str, object], prefix: str) -> None:
    """Refuses what is no memory rule, and options that the rule lacks or needs."""
    if not (isinstance(rule, type) and issubclass(rule, Memory)):
        raise Error(f"{prefix}memory must be a subclass of bdh.Memory, not {rule!r}")
    if missing := [method for method in ("initial_state", "step") if not _defines(rule, method)]:
        raise Error(f"{prefix}memory: {rule.__name__} must define {' and '.join(missing)}")
    fields = {field.name: field for field in dataclasses.fields(rule) if field.init}
    own = {name: field for name, field in fields.items() if name not in Memory.__dataclass_fields__}
    for name in options.keys() - own.keys():
        raise Error(f"{prefix}memory_options.{name} is no field of {rule.__name__}; it has {', '.join(own) or 'none'}")
    for name, field in own.items():
        if name not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise Error(f"{rule.__name__} needs {prefix}memory_options.{name}")

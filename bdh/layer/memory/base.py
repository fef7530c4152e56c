"""The interface of a memory rule."""

import flax.linen as nn
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int, PyTree

from bdh.layer.context import Context, State
from bdh.layer.memory import sequence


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

    def make_variables(self) -> None:
        self.step(*sequence.example_token(self.clone(parent=None)))

    def __call__(
        self, x: Float[Array, "H B T N"], v: Float[Array, "B T d"], state: State, context: Context
    ) -> tuple[Float[Array, "H B T d"], State]:
        """What a block calls: `chunk` or `step` for all rows and tokens."""
        if self.is_initializing():
            self.make_variables()
        a, after = sequence.run(self.clone(parent=None), self.variables, x, v, state, context)
        return checkpoint_name(a, "a"), after._replace(own=state.own)

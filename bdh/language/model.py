"""The BDH language model: an embedding, the shared layer `n_layer` times, and a readout."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, Options, option
from bdh.core.inspection import Activity, Edit, Recorder
from bdh.core.layer import BDHLayer, normal_init, shape_problem
from bdh.core.numerics import einsum, layer_norm, product_dtype
from bdh.core.types import DType, Scheme, State
from bdh.errors import Error


@dataclasses.dataclass(frozen=True)
class BDHConfig(Options):
    """BDH's keys of the `model` table. The defaults are those of the official code."""

    prefix = "model."

    vocab_size: int | None = option(
        None, "In a run, the tokenizer's size unless set larger; 256 in a model built by hand.", POSITIVE
    )
    n_layer: int = option(6, "Rounds of the one shared layer.", POSITIVE)
    n_embd: int = option(256, "The width d.", POSITIVE)
    n_head: int = option(4, "Heads, among which the neurons are divided.", POSITIVE)
    mlp_internal_dim_multiplier: int = option(128, "Neurons n, as a multiple of d.", POSITIVE)
    dropout: float = option(0.1, "Dropout on y.", FRACTION)
    relu_threshold: float = option(0.0, "θ, subtracted before both ReLUs.")
    rotary_embedding: Scheme = option("rope", "The position scheme.")
    alibi_slopes: tuple[float, ...] | None = option(
        None, "A decay rate for each head; 2^(−h/H) by default.", NON_NEGATIVE
    )
    detach_attention: bool = option(False, "No backpropagation through time: keys and values pass no gradient.")
    fused_kernels: bool = option(True, "The tuned path, or else the plain one. They compute the same function.")
    block_size: int | None = option(None, "The tuned path's chunk length; chosen from the shape by default.", POSITIVE)
    dtype: DType = option("auto", "Of products; auto is bfloat16 where the device has it. All else is float32.")

    def validate(self) -> None:
        if problem := shape_problem(self.mlp_internal_dim_multiplier * self.n_embd, self.n_head, self.rotary_embedding):
            raise Error(f"model.{problem}")
        if self.alibi_slopes is not None and len(self.alibi_slopes) != self.n_head:
            raise Error(f"model.alibi_slopes has {len(self.alibi_slopes)} values, but model.n_head is {self.n_head}")


class TokenModel(nn.Module):
    """An embedding and a readout. A subclass puts `features` between them, and gives `initial_state`."""

    config: BDHConfig

    def setup(self) -> None:
        vocabulary, width = self.config.vocab_size or 256, self.config.n_embd
        self.embed = self.param("embed", normal_init, (vocabulary, width))
        self.lm_head = self.param("lm_head", normal_init, (width, vocabulary))

    def __call__(
        self,
        tokens: Array,
        state: Any = None,
        *,
        mask: Array | None = None,
        reset: Array | None = None,
        train: bool = False,
        rows: Array | None = None,
    ) -> tuple[Array, Any]:
        """Tokens (B, T) to logits (B, T, V) and the state after them. `BDHLayer` explains the rest."""
        v, state = self.features(tokens, state, mask=mask, reset=reset, train=train, rows=rows)
        return self.readout(v), state

    def embedded(self, tokens: Array, mask: Array | None) -> Array:
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise Error(f"tokens must be integers of shape (rows, length), not {tokens.dtype} {tokens.shape}")
        if mask is not None and jnp.shape(mask) == tokens.shape:
            tokens = jnp.where(jnp.asarray(mask, bool), tokens, 0)  # padding may hold any id
        return jnp.take(self.embed, tokens, axis=0)

    def readout(self, v: Array) -> Array:
        return einsum("...d,dv->...v", v, self.lm_head, product_dtype(self.config.dtype))


def _layer(config: BDHConfig, **placement: Any) -> BDHLayer:
    names = [field.name for field in dataclasses.fields(BDHConfig) if field.name != "vocab_size"]
    return BDHLayer(**{name: getattr(config, name) for name in names}, **placement)


class BDH(TokenModel):
    """Tokens to logits, with an explicit recurrent state.

    >>> import jax
    >>> model = BDH(BDHConfig(vocab_size=256, n_layer=2, n_embd=32, mlp_internal_dim_multiplier=4))
    >>> tokens = jnp.array([list(b"dragon")])
    >>> variables = model.init(jax.random.key(0), tokens)
    >>> logits, state = model.apply(variables, tokens)
    >>> more, state = model.apply(variables, jnp.array([list(b" egg")]), state)
    >>> logits.shape, more.shape, state.position.tolist()
    ((1, 6, 256), (1, 4, 256), [10])
    """

    def setup(self) -> None:
        super().setup()
        self.layer = _layer(self.config)

    @nn.nowrap
    def initial_state(self, rows: int) -> State:
        """The state before any token."""
        return _layer(self.config, parent=None).initial_state(rows)

    def features(self, tokens: Array, state: State | None = None, **options: Any) -> tuple[Array, State]:
        """As a call, but stops at v (B, T, d), before the readout."""
        v, state = self.layer(layer_norm(self.embedded(tokens, options.get("mask"))), state, **options)
        assert state is not None
        return v, state

    def inspect(
        self, tokens: Array, state: State | None = None, *, edit: Edit | None = None, **options: Any
    ) -> tuple[Array, State, Activity]:
        """As a call, but also gives every layer's x and y, which `edit(name, layer, values)` may first change.

        It takes the plain path, so read a long text in pieces.

        >>> import jax
        >>> model = BDH(BDHConfig(vocab_size=256, n_layer=2, n_embd=32, mlp_internal_dim_multiplier=4))
        >>> tokens = jnp.array([list(b"dragon")])
        >>> variables = model.init(jax.random.key(0), tokens)
        >>> def silence(name, layer, values):
        ...     return values.at[..., 7].set(0) if name == "x" else values
        >>> logits, state, activity = model.apply(variables, tokens, edit=silence, method="inspect")
        >>> activity.y.shape, bool(activity.y[..., 7].any())
        ((1, 2, 6, 128), False)
        """
        recorder = Recorder(edit)
        v, state = self.features(tokens, state, **options, _recorder=recorder)
        return self.readout(v), state, recorder.activity()

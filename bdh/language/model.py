"""The BDH language model: an embedding, the layer `n_layer` times, and a readout."""

import dataclasses
from typing import NamedTuple, TypedDict, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.config import POSITIVE, in_effect, option
from bdh.config.layers import report_unused
from bdh.errors import Error
from bdh.layer import parts, stock
from bdh.layer.block import normal_init
from bdh.layer.config import LayerConfig
from bdh.layer.context import State
from bdh.layer.edits import Edit, with_edit
from bdh.layer.gradient_floor import with_gradient_floor
from bdh.layer.kernels import layer_norm
from bdh.layer.own_parts import check_own_parts
from bdh.layer.stack import BDHLayer


@dataclasses.dataclass(frozen=True, kw_only=True)
class BDHConfig(LayerConfig):
    """BDH's options, checked. The defaults are those of the official code.

    Args:
        vocab_size: the number of token ids.
        **options: the keys of the `model` table in docs/config.md, but for `type`. `block`, `memory` and
            `activation` also take the class or function itself.

    Example:
        >>> BDHConfig(n_embd=64, memory="delta", decay="gated").neurons  # of a head
        2048
        >>> BDHConfig(decay="fading")
        Traceback (most recent call last):
        bdh.errors.Error: model.decay must be one of fixed, learned, gated, not 'fading'
    """

    prefix = "model."

    vocab_size: int | None = option(
        None, "In a run, the tokenizer's size unless set larger; 256 in a model built by hand.", POSITIVE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self) is BDHConfig:  # a run's table is reported with the rest of its config
            report_unused(self)

    def validate(self) -> None:
        super().validate()
        check_own_parts(self)


class Activity(NamedTuple):
    """Every neuron's activations. Neuron i of head h is number h·N + i."""

    x: Float[Array, "B L T n"]
    y: Float[Array, "B L T n"]


class CallOptions(TypedDict, total=False):
    """The keywords of a call. `BDHLayer.__call__` explains them."""

    mask: Bool[Array, "B T"] | None
    reset: Bool[Array, "B T"] | None
    train: bool
    rows: Int[Array, " B"] | None


class TokenModel(nn.Module):
    """An embedding and a readout, with `features` between them."""

    config: BDHConfig

    def __post_init__(self) -> None:
        self.config = in_effect(self.config)
        super().__post_init__()

    def setup(self) -> None:
        vocabulary, width = self.config.vocab_size or 256, self.config.n_embd
        self.embed = self.param("embed", normal_init, (vocabulary, width))
        self.lm_head = self.param("lm_head", normal_init, (width, vocabulary))

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        state: PyTree = None,
        *,
        mask: Bool[Array, "B T"] | None = None,
        reset: Bool[Array, "B T"] | None = None,
        train: bool = False,
        rows: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B T V"], PyTree]:
        """Predicts each next token.

        Args:
            tokens: token ids.
            state: from an earlier call; None starts afresh.
            mask: false on padding, which leaves the state alone.
            reset: true on the first token of a document, which attends to nothing before it.
            train: turns dropout on. It then needs a "dropout" key in `rngs`.
            rows: each row's number in the global batch, for dropout; 0 to B − 1 by default.

        Returns:
            The logits, and the state after the tokens.
        """
        v, state = self.features(tokens, state, mask=mask, reset=reset, train=train, rows=rows)
        return self.readout(v), state

    @nn.nowrap
    def initial_state(self, rows: int) -> PyTree:
        raise NotImplementedError

    def features(
        self, tokens: Int[Array, "B T"], state: PyTree = None, **options: Unpack[CallOptions]
    ) -> tuple[Float[Array, "B T d"], PyTree]:
        raise NotImplementedError

    def embedded(self, tokens: Int[Array, "B T"], mask: Bool[Array, "B T"] | None) -> Float[Array, "B T d"]:
        """Looks the tokens up.

        Args:
            tokens: token ids.
            mask: false on padding, which may hold any id; or None.

        Returns:
            Their rows of the embedding, before LN.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise Error(f"tokens must be integers of shape (rows, length), not {tokens.dtype} {tokens.shape}")
        if mask is not None and jnp.shape(mask) == tokens.shape:
            tokens = jnp.where(jnp.asarray(mask, bool), tokens, 0)
        ids = np.zeros(0) if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        if ids.size and not 0 <= ids.min() <= ids.max() < len(self.embed):
            raise Error(f"token ids must be from 0 to {len(self.embed) - 1}, not from {ids.min()} to {ids.max()}")
        # Under jit nothing can raise, so a stray id gives NaN; a negative one would count from the end.
        return jnp.asarray(self.embed).at[tokens].get(mode="fill", wrap_negative_indices=False)

    def readout(self, v: Float[Array, "*tokens d"]) -> Float[Array, "*tokens V"]:
        """The last step of a call. It must treat each token alone, since the loss may call it on a few at a time.

        Args:
            v: from `features`.

        Returns:
            The logits.
        """
        products = parts.products(self.config)

        def multiply(v: Array, head: Array) -> Array:
            return products(v.reshape(-1, len(head)), head).reshape(*v.shape[:-1], head.shape[1])

        floored = self.config.floors_gradients
        return with_gradient_floor(multiply, v, self.lm_head) if floored else multiply(v, self.lm_head)


def _layer_options(config: BDHConfig) -> dict[str, PyTree]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(LayerConfig)}


class BDH(TokenModel):
    """Tokens to logits, with an explicit recurrent state.

    A subclass may override `setup`, `embedded`, `features`, `readout` or `__call__`. As `model.type` it is
    trained, sampled, scored and analysed as written.

    Args:
        config: a `BDHConfig`.

    Example:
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
        self.layer = BDHLayer(**_layer_options(self.config))

    @nn.nowrap
    def initial_state(self, rows: int) -> State:
        """The state before any token.

        Args:
            rows: the batch size B.

        Returns:
            `rho`, each of whose arrays begins with (B, L), and `position` (B,).
        """
        return BDHLayer(**_layer_options(self.config), parent=None).initial_state(rows)

    def features(
        self, tokens: Int[Array, "B T"], state: State | None = None, **options: Unpack[CallOptions]
    ) -> tuple[Float[Array, "B T d"], State]:
        """A call up to the readout.

        Args:
            tokens: token ids.
            state: from an earlier call; None starts afresh.
            **options: the keywords of a call.

        Returns:
            The last layer's v, and the state after the tokens.
        """
        v, state = self.layer(layer_norm(self.embedded(tokens, options.get("mask"))), state, **options)
        assert state is not None
        return v, state

    def inspect(
        self,
        tokens: Int[Array, "B T"],
        state: State | None = None,
        *,
        edit: Edit | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Float[Array, "B T V"], State, Activity]:
        """A call that also gives every layer's x and y. They are large, so read a long text in pieces.

        Args:
            tokens: token ids.
            state: from an earlier call; None starts afresh.
            edit: `edit(name, round, values)` returns what is to stand for "x" or "y" (B, T, n) in that round.
            **options: the keywords of a call.

        Returns:
            The logits, the state, and the activity, whose `x` and `y` are (B, L, T, n).

        Example:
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
        assert self.scope is not None
        model, variables = self.unbind()
        rngs = {name: rng.as_jax_rng() for name, rng in self.scope.rngs.items()}
        (logits, after), seen = model.apply(
            with_edit(variables, edit), tokens, state, **options, rngs=rngs, mutable="activity"
        )
        by_name = [[leaf for path, leaf in jax.tree.leaves_with_path(seen) if path[-2].key == name] for name in "xy"]
        if not by_name[1] or len({leaf[:, 0].shape for leaf in by_name[0]}) != 1:
            raise Error("inspect needs a model whose blocks all watch x and y, with the same number of neurons")
        return logits, after, Activity(*(jnp.concatenate(each, 1) for each in by_name))


def refuse_variant(model: TokenModel, what: str, **allowed: tuple[object, ...] | None) -> None:
    """Raises unless this is `BDH` itself, with the paper's parts or the `allowed` ones."""
    name = "transformer" if getattr(model.config, "type", None) == "transformer" else type(model).__name__
    if others := [f"model.type={name}"] * (type(model) is not BDH) + stock.departures(model.config, **allowed):
        raise Error(f"{what} cannot serve {' or '.join(others)}")

"""`BDHLayer`: a block's rounds as one Flax module. It owns the blocks, checks a call, and places it on the devices."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import FrozenDict
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.config.code import Code, value_of
from bdh.config.layers import report_unused
from bdh.config.options import in_effect
from bdh.errors import Error
from bdh.layer import dropout, parts, planning, positions, rounds, sharding, stock
from bdh.layer.block import Block, Vectors
from bdh.layer.chips import Chip
from bdh.layer.config import BidirectionalConfig, LayerConfig
from bdh.layer.context import NEURON_AXIS, Context, State
from bdh.layer.edits import Edit
from bdh.layer.gradient_floor import with_gradient_floor
from bdh.layer.losses import Sum
from bdh.layer.memory import sequence
from bdh.layer.own_parts import check_own_parts
from bdh.layer.shortcuts.heads import HeadByHead

_OF_THE_LAYER = ("activity", "edits", "intermediates", "losses")  # collections that no round reads


class BDHLayer(nn.Module):
    """`n_layer` rounds of the BDH layer, for models of your own.

    Args:
        n_embd: the width d.
        attention: "causal", which is the memory rule, or one of the bidirectional "row_l1" and "softmax", which
            have neither positions nor state.
        **options: any field of `BDHConfig` but `vocab_size`. Here `n_layer` is 1 by default,
            `mlp_internal_dim_multiplier` 4 and `dropout` 0.

    Example:
        >>> layer = BDHLayer(n_embd=32, n_head=2, memory="delta", decay="gated")
        >>> v = jax.random.normal(jax.random.key(0), (1, 10, 32))
        >>> v, state = layer.apply(layer.init(jax.random.key(1), v), v)
        >>> v.shape, state.rho.shape
        ((1, 10, 32), (1, 1, 2, 64, 32))
    """

    n_embd: int
    _: dataclasses.KW_ONLY
    attention: str = "causal"
    n_layer: int = 1
    n_head: int = LayerConfig.n_head
    mlp_internal_dim_multiplier: int = 4
    dropout: float = 0.0
    block: Code | None = None
    block_options: Mapping[str, object] = FrozenDict()
    memory: Code = LayerConfig.memory
    memory_options: Mapping[str, object] = FrozenDict()
    window: int | None = None
    decay: str = LayerConfig.decay
    activation: Code = LayerConfig.activation
    top_k: int | None = None
    relu_threshold: float = LayerConfig.relu_threshold
    sparsity_penalty: float = LayerConfig.sparsity_penalty
    rotary_embedding: str = LayerConfig.rotary_embedding
    alibi_slopes: tuple[float, ...] | None = None
    memory_span: float | None = None
    shifted_heads: int = LayerConfig.shifted_heads
    share_weights: bool = LayerConfig.share_weights
    detach_attention: bool = LayerConfig.detach_attention
    fused_kernels: bool = LayerConfig.fused_kernels
    block_size: int | None = None
    dtype: Any = LayerConfig.dtype
    chip: Chip | None = None
    loss_scaled: bool = False

    def __post_init__(self) -> None:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(LayerConfig)}
        if isinstance(self.dtype, type | jnp.dtype):
            given["dtype"] = jnp.dtype(self.dtype).name
        causal = self.attention == "causal"
        config = LayerConfig(**given) if causal else BidirectionalConfig(**given, attention=self.attention)  # type: ignore[arg-type]
        report_unused(config)
        check_own_parts(used := in_effect(config))
        hashable: dict[str, Any] = {
            name: FrozenDict(value) if isinstance(value, dict) else value for name, value in vars(config).items()
        }
        vars(self).update(hashable, config=used)  # a file's code is read once, here, and not again by each clone
        super().__post_init__()

    def setup(self) -> None:
        config = self.config
        if config.share_weights:
            self.shared = make_block(config)
            nn.share_scope(self, self.shared)
        else:
            self.layer = [make_block(config) for _ in range(config.n_layer)]
        if config.uses_positions:  # stored, since a merged model's do not follow from N
            self.frequencies = self.variable(
                "constants", "frequencies", positions.default_frequencies, config.scheme, config.neurons
            )

    @nn.nowrap
    def initial_state(self, rows: int) -> State:
        """The state before any token.

        Args:
            rows: the batch size B.

        Returns:
            `rho`, each of whose arrays begins with (B, L), and `position` (B,).
        """
        memory = parts.make_memory(self.config)
        state = sequence.as_state(sequence.initial_state(memory))._replace(own=_own_state(self.config))
        return sequence.repeated(state, rows, self.config.n_layer)._replace(position=jnp.zeros(rows, jnp.int32))

    def __call__(
        self,
        v: Vectors,
        state: State | None = None,
        *,
        mask: Bool[Array, "B T"] | None = None,
        reset: Bool[Array, "B T"] | None = None,
        train: bool = False,
        rows: Int[Array, " B"] | None = None,
        bias: Float[Array, "H T T"] | None = None,
        inputs: Vectors | None = None,
        first_round: int | Int[Array, ""] = 0,
    ) -> tuple[Vectors, State | None]:
        """Runs the rounds.

        It fills these collections if they are mutable. "intermediates" gets "density" (B, samples, 2): the shares of
        x and of y that are non-zero, over all rounds, at every 16th token. "activity" gets "x" and "y" (B, L, T, n).
        In training, "losses" gets what `bdh.added_losses` reads.

        Args:
            v: a vector for each token.
            state: from an earlier call; None starts afresh.
            mask: false on padding, which leaves the state alone.
            reset: true on the first token of a document, which attends to nothing before it.
            train: turns dropout on. It then needs a "dropout" key in `rngs`.
            rows: each row's number in the global batch, for dropout; 0 to B − 1 by default.
            bias: under bidirectional attention, the log of a factor on each head's weight of token j for token i.
            inputs: for a caller that takes the rounds a few at a time, v before the first; by default `v`.
            first_round: likewise, the number of this call's first round. With a negative one, no loss counts.

        Returns:
            The new v, and the state after it; None under bidirectional attention.
        """
        self._check(v, state, mask, reset, bias)
        config, v = self.config, v.astype(jnp.float32)
        edit: Edit | None = self.get_variable("edits", "edit")
        watched = not self.is_initializing() and (edit is not None or self.is_mutable_collection("activity"))
        axes = sharding.Axes() if watched else sharding.ambient_axes(config, len(v))
        is_stock = stock.has_stock_block(config) and not watched
        has_key = train and (config.dropout > 0 or (not is_stock and self.has_rng("dropout")))
        key = self.make_rng("dropout") if has_key else None

        timeline = positions.timeline_of(v.shape[:2], mask, reset)
        places, end = positions.advance(timeline, jnp.zeros(len(v), jnp.int32) if state is None else state.position)
        rows, alike = jnp.arange(len(v)) if rows is None else rows, state is None and mask is None and reset is None
        context = Context(
            inputs=v if inputs is None else inputs,
            rows=rows,
            tokens=positions.Tokens(
                places, None if mask is None else timeline.real, None if reset is None else timeline.reset
            ),
            seeds=dropout.make_seeds(key, rows, places, config.n_head, config.neurons)
            if key is not None and config.dropout
            else None,
            bias=bias,
            rotation=self._rotation(places[:1] if alike else places),
            train=train,
            plan=planning.make_plan(config, v.shape[1]),
            stock=is_stock,
            sharded=bool(axes.neuron),
        )
        if state is None:
            state = State(own=sequence.repeated(_own_state(config), len(v), config.n_layer))
        state = state._replace(position=None)
        if self.is_initializing():
            self._make_variables(v, state, context)

        weights = self._weights()
        if is_stock and not (config.has_own_code and isinstance(v, jax.core.Tracer)):
            results = _cached_run(config, axes, weights, v, state, context)
        else:  # a user's code may read globals that have changed since an earlier program was traced
            changing = [name for name in weights[0] if name != "params" and self.is_mutable_collection(name)]
            mutable = (*([] if self.is_initializing() or is_stock else changing), *["activity"] * watched)
            results = _run(config, axes, weights, v, state, context, rounds.Extras(first_round, key, edit, mutable))
        if not self.is_initializing():
            self._publish(results, train, counts=jnp.asarray(first_round >= 0))
        return results.v, results.state._replace(position=end) if config.attention == "causal" else None

    @nn.nowrap
    def _rotation(self, places: Int[Array, "B T"]) -> positions.Rotation | None:
        """Once for all rounds."""
        if not self.config.uses_positions:
            return None
        rotation = self.config.scheme.rotation(places, self.frequencies.value)
        return jax.tree.map(parts.products(self.config).rounded, rotation)

    @nn.nowrap
    def _blocks(self) -> list[Block]:
        return [self.shared] if self.config.share_weights else list(self.layer)

    @nn.nowrap
    def _make_variables(self, v: Vectors, state: State, context: Context) -> None:
        blocks = self._blocks()
        for number in range(len(blocks) if context.stock else self.config.n_layer):
            block = blocks[number % len(blocks)]
            if context.stock:
                block.memory.make_variables()
            else:
                own = jax.tree.map(lambda leaf, number=number: leaf[:, number], state)
                block(v, own, context.replace(round=number, earlier=(v,) * number, sharded=False))  # type: ignore[attr-defined]

    @nn.nowrap
    def _weights(self) -> list[dict[str, PyTree]]:
        """Each block's variables."""
        return [
            {name: own for name, own in block.variables.items() if name not in _OF_THE_LAYER}
            for block in self._blocks()
        ]

    @nn.nowrap
    def _publish(self, results: rounds.Results, train: bool, counts: Array) -> None:
        if results.density.keys() == {"x", "y"}:
            self.sow("intermediates", "density", jnp.stack([results.density["x"], results.density["y"]], -1))
        for name, values in results.activity.items():
            self.sow("activity", name, values)
        if train and self.config.sparsity_penalty and "sparsity" not in results.losses:
            raise Error('sparsity_penalty needs a block that passes its y through self.watch("y", y, context)')
        for name, total in results.losses.items() if train else ():
            self.sow("losses", name, Sum(jnp.where(counts, total, 0), counts * self.config.n_layer))
        for block, collections in zip(self._blocks(), results.changed, strict=True):
            for collection, variables in collections.items():
                for name, value in variables.items():
                    block.put_variable(collection, name, value)

    @nn.nowrap
    def _check(
        self, v: Array, state: State | None, mask: Array | None, reset: Array | None, bias: Array | None
    ) -> None:
        width, causal = self.config.n_embd, self.attention == "causal"
        if v.ndim != 3 or v.shape[-1] != width or 0 in v.shape:
            raise Error(f"the layer takes a non-empty (rows, tokens, {width}) array, not {v.shape}")
        if not causal and any(given is not None for given in (state, mask, reset)):
            raise Error(f"{self.attention} attention takes no state, mask or reset")
        if bias is not None and (causal or bias.shape != (self.n_head, v.shape[1], v.shape[1])):
            raise Error(f"bias needs bidirectional attention and the shape {(self.n_head, v.shape[1], v.shape[1])}")
        for name, flags in (("mask", mask), ("reset", reset)):
            if flags is not None and jnp.shape(flags) != v.shape[:2]:
                raise Error(f"{name} has shape {jnp.shape(flags)}, but the tokens have {v.shape[:2]}")
        if state is not None:
            for name, needed in jax.eval_shape(lambda: self.initial_state(len(v)))._asdict().items():
                given, expected = (jax.tree.map(jnp.shape, each) for each in (getattr(state, name), needed))
                if given != expected:
                    raise Error(f"state.{name} has shape {given}, but this model and batch need {expected}")


def make_block(config: LayerConfig, kind: type[Block] | None = None, shards: int = 1, **more: Any) -> Block:
    chosen: Any = kind or value_of(config.block or Block)
    sizes = {"heads": config.n_head, "neurons": config.neurons // shards, "width": config.n_embd}
    return chosen(config=config, **sizes, **config.block_options, **more)


def _own_state(config: LayerConfig) -> PyTree:
    return sequence.as_arrays(make_block(config, parent=None).initial_state())


def _run(
    config: LayerConfig,
    axes: sharding.Axes,
    weights: PyTree,
    v: Vectors,
    state: State,
    context: Context,
    extras: rounds.Extras | None = None,
) -> rounds.Results:
    by_head = context.stock and parts.products(config).by_head and not config.own_memory and config.memory != "softmax"
    shards = jax.sharding.get_abstract_mesh().shape[NEURON_AXIS] if axes.neuron else 1
    block = make_block(config, HeadByHead if by_head else None, shards, parent=None)
    run = sharding.per_shard(functools.partial(rounds.run, block, extras=extras or rounds.Extras()), axes)
    if config.floors_gradients:
        return with_gradient_floor(run, weights, v, state, context, looped=context.plan.recompute)
    return run(weights, v, state, context)


_cached_run = jax.jit(_run, static_argnums=(0, 1), inline=True)

"""The BDH layer as a Flax module: it owns the weights, checks the call and picks the path."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import FrozenDict
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from bdh.config.layers import report_unused
from bdh.config.options import fields, in_effect
from bdh.config.values import coerce
from bdh.errors import Error
from bdh.layer import dropout, planning, positions, roles, sharding
from bdh.layer.chips import current_chip
from bdh.layer.config import BidirectionalOptions, LayerOptions
from bdh.layer.general import GeneralPath, Watcher
from bdh.layer.gradient_floor import with_gradient_floor
from bdh.layer.memory import sequence, shift
from bdh.layer.memory.base import Memory
from bdh.layer.stack import Plan, SequencePath
from bdh.layer.types import AnyState, Attention, LayerOutput, Noise, Settings, ShiftedState, Tokens, Weights

normal_init = nn.initializers.normal(0.02)

_OWN_DEFAULTS = {"mlp_internal_dim_multiplier": 4, "n_layer": 1, "dropout": 0.0, "memory_options": FrozenDict()}


def _module_with_options() -> type[nn.Module]:
    """A Flax module with a field for each of `LayerOptions`, and one for `attention`."""
    declared = {name: (field.type, field.default) for name, field in fields(LayerOptions).items()}
    declared["attention"] = (Attention, "causal")
    namespace: dict[str, object] = {"__annotations__": {name: declared[name][0] for name in ("n_embd", *declared)}}
    namespace |= {name: default for name, (_, default) in declared.items() if name != "n_embd"} | _OWN_DEFAULTS
    return type("LayerFields", (nn.Module,), namespace)


if TYPE_CHECKING:

    class _Fields(nn.Module):
        attention: Attention
        _options: LayerOptions
else:
    _Fields = _module_with_options()


class BDHLayer(_Fields):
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

    if TYPE_CHECKING:

        def __init__(self, *fields: object, **more: object) -> None: ...

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in fields(LayerOptions)}
        if isinstance(given["dtype"], type | jnp.dtype):
            given["dtype"] = jnp.dtype(given["dtype"]).name
        attention = coerce(self.attention, Attention, "attention")
        options = (LayerOptions if attention == "causal" else BidirectionalOptions)(**given)
        report_unused(options)
        checked = {**vars(options), "attention": attention, "memory_options": FrozenDict(options.memory_options)}
        vars(self).update(checked, _options=in_effect(options))  # a file's code is read once, and not by each clone
        super().__post_init__()

    def setup(self) -> None:
        options = self._options
        if options.share_weights:
            self.encoder, self.encoder_v, self.decoder = _matrices(self, options)
            self._own_weights = [Weights(self.encoder, self.encoder_v, self.decoder, _memory(self, options))]
        else:
            self._own_weights = [_LayerWeights(options, name=f"layer_{index}")() for index in range(options.n_layer)]
        if options.uses_positions():  # stored, since a merged model's do not follow from N
            self.frequencies = self.variable(
                "constants", "frequencies", positions.default_frequencies, options.scheme, options.neurons
            )

    @nn.nowrap
    def initial_state(self, rows: int) -> AnyState:
        """The state before any token.

        Args:
            rows: the batch size B.

        Returns:
            `rho`, each of whose arrays begins with (B, L), and `position` (B,).
        """
        rho = sequence.initial_states(self._options.make_memory(), rows, self._options.n_layer)
        return shift.model_state(rho, jnp.zeros(rows, jnp.int32))

    def __call__(
        self,
        v: Float[Array, "B T d"],
        state: AnyState | None = None,
        *,
        mask: Bool[Array, "B T"] | None = None,
        reset: Bool[Array, "B T"] | None = None,
        train: bool = False,
        rows: Int[Array, " B"] | None = None,
        bias: Float[Array, "H T T"] | None = None,
    ) -> tuple[Float[Array, "B T d"], AnyState | None]:
        """Runs the layers.

        With "intermediates" mutable, it sows "density" (B, samples, 2): the shares of x and of y that are
        non-zero, over all layers, at every 16th token.

        Args:
            v: a vector for each token.
            state: from an earlier call; None starts afresh.
            mask: false on padding, which leaves the state alone.
            reset: true on the first token of a document, which attends to nothing before it.
            train: turns dropout on. It then needs a "dropout" key in `rngs`.
            rows: each row's number in the global batch, for dropout; 0 to B − 1 by default.
            bias: under bidirectional attention, the log of a factor on each head's weight of token j for token i.

        Returns:
            The new v, and the state after it; None under bidirectional attention.
        """
        self._check(v, state, mask, reset)
        options, (batch, length, _) = self._options, v.shape
        if bias is not None and (self.attention == "causal" or bias.shape != (options.n_head, length, length)):
            raise Error(f"bias needs bidirectional attention and the shape {(options.n_head, length, length)}")
        timeline = positions.timeline_of((batch, length), mask, reset)
        position, end = positions.advance(timeline, jnp.zeros(batch, jnp.int32) if state is None else state.position)
        tokens = Tokens(position, None if mask is None else timeline.real, None if reset is None else timeline.reset)
        noise = None
        if train and options.dropout > 0:
            rows = jnp.arange(batch) if rows is None else rows
            noise = dropout.make_noise(self.make_rng("dropout"), rows, position, options.n_head, options.neurons)

        weights, v = tuple(own._replace(bias=bias) for own in self._own_weights), v.astype(jnp.float32)
        rho = None if state is None else shift.rule_state(state, options.shifted_heads)
        constants = {"frequencies": self.frequencies.value} if options.uses_positions() else {}
        plan = planning.make_plan(options, current_chip(), length)
        if watcher := self._watcher():
            plan = dataclasses.replace(plan, recompute=False)
            path = GeneralPath(options.settings(self.attention), plan, tokens, constants)
            path.watcher = watcher
            v, rho, firing = path.layers(weights, v, rho, noise, jit=False)
        else:
            axes = sharding.ambient_axes(options, batch)
            how = _How(
                path=planning.choose_path(options, current_chip()),
                settings=options.settings(self.attention, sharded=bool(axes.neuron)),
                plan=plan,
                axes=axes,
                floored=options.floors_gradients,
            )
            # A user's function may read globals that have changed since an earlier program was traced.
            run = _run if options.has_own_code and isinstance(v, jax.core.Tracer) else _cached_run
            v, rho, firing = run(how, weights, constants, v, rho, tokens, noise)

        kept = jnp.array([1, 1 - options.dropout if train else 1])  # y is counted as if without dropout
        self.sow("intermediates", "density", firing / (options.n_layer * options.n_head * options.neurons) / kept)
        return v, shift.model_state(rho, end) if self.attention == "causal" else None

    def _watcher(self) -> Watcher | None:
        """`watching` intercepts this, so that no model between it and the layer has to pass anything on."""
        return None

    @nn.nowrap
    def _check(self, v: Array, state: AnyState | None, mask: Array | None, reset: Array | None) -> None:
        width = self._options.n_embd
        if v.ndim != 3 or v.shape[-1] != width or 0 in v.shape:
            raise Error(f"the layer takes a non-empty (rows, tokens, {width}) array, not {v.shape}")
        if self.attention != "causal" and any(given is not None for given in (state, mask, reset)):
            raise Error(f"{self.attention} attention takes no state, mask or reset")
        for name, flags in (("mask", mask), ("reset", reset)):
            if flags is not None and jnp.shape(flags) != v.shape[:2]:
                raise Error(f"{name} has shape {jnp.shape(flags)}, but the tokens have {v.shape[:2]}")
        if state is not None:
            needed = jax.eval_shape(lambda: self.initial_state(len(v)))
            given, expected = (jax.tree.map(jnp.shape, each.rho) for each in (state, needed))
            if given != expected:
                raise Error(f"state.rho has shape {given}, but this model and batch need {expected}")
            if isinstance(state, ShiftedState) and state.key.shape[2] != self._options.shifted_heads:
                raise Error(f"the state is of a model with {state.key.shape[2]} shifted heads, which this is not")


def watching(watcher: Watcher) -> "nn.module.Interceptor":
    """For `nn.intercept_methods`: every `BDHLayer` passes its x and y through `watcher`."""

    def intercept(
        method: Callable[..., object], args: tuple, kwargs: dict, context: nn.module.InterceptorContext
    ) -> object:
        return watcher if context.method_name == "_watcher" else method(*args, **kwargs)

    return intercept


def _matrices(owner: nn.Module, options: LayerOptions) -> list[Array]:
    columns, rows = (options.n_embd, options.neurons), (options.neurons, options.n_embd)
    return [
        roles.declare(owner, name, normal_init, (options.n_head, *(rows if name == "decoder" else columns)), declared)
        for name, declared in roles.MATRICES.items()
    ]


def _memory(owner: nn.Module, options: LayerOptions) -> Mapping[str, PyTree] | None:
    """The rule's variables, which lie under "memory". The paths apply the rule to them as a pure function."""
    if options.stock_memory:
        return None
    rule: Memory = options.make_memory()
    bound = rule.clone(parent=owner, name="memory")
    if owner.is_initializing():
        bound.step(*sequence.example_token(rule))
    return {name: values for name, values in bound.variables.items() if name != "intermediates"}


class _LayerWeights(nn.Module):
    options: LayerOptions

    @nn.compact
    def __call__(self) -> Weights:
        encoder, encoder_v, decoder = _matrices(self, self.options)
        return Weights(encoder, encoder_v, decoder, _memory(self, self.options))


@dataclasses.dataclass(frozen=True)
class _How:
    path: type[SequencePath]
    settings: Settings
    plan: Plan
    axes: sharding.Axes
    floored: bool


def _run(how: _How, *arrays: PyTree) -> LayerOutput:
    def layers(
        weights: tuple[Weights, ...],
        constants: Mapping[str, Array],
        v: Array,
        state: PyTree,
        tokens: Tokens,
        noise: Noise | None,
    ) -> LayerOutput:
        return how.path(how.settings, how.plan, tokens, constants).layers(weights, v, state, noise)

    run = sharding.per_shard(layers, how.axes, how.settings.options)
    return with_gradient_floor(run, *arrays, looped=how.plan.recompute) if how.floored else run(*arrays)


_cached_run = jax.jit(_run, static_argnums=0, inline=True)

"""The layer's options. `BDHLayer`, `BDHConfig` and the `model` and `vision` tables all take theirs from here."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, Literal

import jax.numpy as jnp

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, Check, Code, Options, Unused, option
from bdh.config.code import name_of, value_of
from bdh.config.options import up_to
from bdh.errors import Error
from bdh.layer.chips import Chip, DType, current_chip
from bdh.layer.memory.decay.learned import MOST_RATE
from bdh.layer.positions import SCHEMES, Scheme, SchemeName, default_slopes, spanning_slopes

ActivationName = Literal["relu", "gelu", "identity", "top_k"]

_MOST_NEURONS = 1 << 26


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig(Options):
    attention: ClassVar[str] = "causal"

    n_layer: int = option(6, "Rounds of the layer.", up_to(1024))
    n_embd: int = option(256, "The width d.", up_to(1 << 16))
    n_head: int = option(4, "Heads, among which the neurons are divided.", POSITIVE)
    mlp_internal_dim_multiplier: int = option(128, "Neurons n, as a multiple of d.", POSITIVE)
    dropout: float = option(0.1, "Dropout on y.", FRACTION)
    relu_threshold: float = option(0.0, "θ, subtracted before both activations.")
    rotary_embedding: SchemeName = option("rope", "The position scheme.")
    alibi_slopes: tuple[float, ...] | None = option(
        None,
        "A decay rate for each head, where a learned or gated decay starts; 2^(−h/H) without this or memory_span.",
        NON_NEGATIVE,
        overrules="memory_span",
    )
    detach_attention: bool = option(False, "No backpropagation through time: keys and values pass no gradient.")
    fused_kernels: bool = option(
        True, "Hand-written gradients, 16-bit activations and shortcuts. Without them, jax.jvp works too."
    )
    block_size: int | None = option(None, "The length of a chunk; chosen from the shape by default.", POSITIVE)
    dtype: DType = option(
        "auto", "Of products; auto is bfloat16 where the device has it, float16 on other GPUs, else float32."
    )
    block: Code | None = option(None, "A subclass of bdh.Block, in place of the paper's round.")
    block_options: dict[str, object] = option({}, "The fields of that block.")
    memory: Literal["hebbian", "delta", "softmax"] | Code = option(
        "hebbian", "The memory rule. Your own is a bdh.Memory."
    )
    memory_options: dict[str, object] = option({}, "The fields of a memory rule of your own.")
    window: int | None = option(
        None,
        "The earlier tokens that softmax or a transformer sees; training.block_size, or 512 outside a run.",
        up_to(1 << 24),
    )
    decay: Literal["fixed", "learned", "gated"] = option(
        "fixed", "By the slopes if the scheme has ALiBi; at a learned rate for each neuron; or by a gate on the input."
    )
    activation: ActivationName | Code = option(
        "relu", "For x and y. Your own is a function of an array whose last axis is a head's neurons."
    )
    top_k: int | None = option(
        None, "The neurons of a head that activation top_k keeps; an eighth by default.", POSITIVE
    )
    sparsity_penalty: float = option(
        0.0, "The weight of a loss on the density of y, which scaling y does not change.", NON_NEGATIVE
    )
    share_weights: bool = option(True, "All layers have the same weights, as in the paper, or else each its own.")
    shifted_heads: int = option(
        0, "This many heads, the last ones, store each value under the key of the token before.", NON_NEGATIVE
    )
    memory_span: float | None = option(
        None,
        "A rule in place of alibi_slopes: the first head remembers about one token, and the last this many.",
        Check(lambda x: x >= 1, ">= 1"),
        overrules="alibi_slopes",
    )

    # These two are no options. Whoever builds the model knows them.
    chip: Chip | None = None  # that the program is meant for, if it is not the default device
    loss_scaled: bool = False  # whether the loop scales its loss in float16

    @property
    def neurons(self) -> int:
        """N, of one head."""
        return self.mlp_internal_dim_multiplier * self.n_embd // self.n_head

    @property
    def most_active(self) -> int:
        """Of a head's neurons, under the activation top_k."""
        return self.top_k or max(self.neurons // 8, 1)

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.rotary_embedding]

    @property
    def slopes(self) -> tuple[float, ...] | None:
        """Each head's decay rate, or None if ρ does not decay."""
        if not (self.scheme.decays or self.decay != "fixed"):
            return None
        if self.memory_span and not self.alibi_slopes:
            return spanning_slopes(self.n_head, self.memory_span)
        return self.alibi_slopes or default_slopes(self.n_head)

    @property
    def own_memory(self) -> bool:
        return callable(value_of(self.memory))

    @property
    def stock_memory(self) -> bool:
        return self.memory == "hebbian" and self.decay == "fixed"

    @property
    def own_block(self) -> bool:
        return self.block is not None

    @property
    def has_own_code(self) -> bool:
        return self.own_block or self.own_memory or callable(value_of(self.activation))

    @property
    def uses_positions(self) -> bool:
        return self.attention == "causal" and not self.own_memory

    @property
    def device(self) -> Chip:
        return self.chip or current_chip()

    @property
    def product_dtype(self) -> jnp.dtype:
        return jnp.dtype(self.device.dtype if self.dtype == "auto" else self.dtype)

    @property
    def floors_gradients(self) -> bool:
        """That takes a hand-written gradient, which `fused_kernels=False` promises to do without."""
        return self.fused_kernels and self.product_dtype == "float16" and not self.loss_scaled

    @property
    def has_window(self) -> bool:
        return self.memory == "softmax"

    def stated(self, name: str) -> str:
        value = getattr(self, name)
        return f"{self.prefix}{name}={name_of(value) if callable(value) else value}"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("memory_options", "block_options"):
            object.__setattr__(self, name, _hashable(getattr(self, name)))

    def validate(self) -> None:
        self._check_shapes()
        self._check_parts()

    def _check_shapes(self) -> None:
        p, total = self.prefix, self.mlp_internal_dim_multiplier * self.n_embd
        if total > _MOST_NEURONS:
            raise Error(f"{p}mlp_internal_dim_multiplier gives {total:,} neurons, and the limit is {_MOST_NEURONS:,}")
        if total % self.n_head:
            raise Error(
                f"{p}n_head ({self.n_head}) must divide the {total} neurons (width · mlp_internal_dim_multiplier)"
            )
        if self.uses_positions and self.neurons % self.scheme.neurons_a_frequency:
            raise Error(
                f"{p}n_head ({self.n_head}) leaves each head {self.neurons} neurons, "
                f"but {self.rotary_embedding} turns them in pairs"
            )
        if self.alibi_slopes is not None and len(self.alibi_slopes) != self.n_head:
            raise Error(f"{p}alibi_slopes has {len(self.alibi_slopes)} values, but {p}n_head is {self.n_head}")
        if self.shifted_heads > self.n_head:
            raise Error(f"{p}shifted_heads ({self.shifted_heads}) must not exceed {p}n_head ({self.n_head})")

    def _check_parts(self) -> None:
        p = self.prefix
        if self.detach_attention and not self.stock_memory:
            raise Error(
                f"{p}detach_attention cannot serve {self.stated('decay' if self.memory == 'hebbian' else 'memory')}"
            )
        if self.decay == "learned" and max(self.slopes or ()) >= MOST_RATE:
            raise Error(f"{p}alibi_slopes must be below {MOST_RATE:g} when {self.stated('decay')}")
        if (self.top_k or 0) > self.neurons:
            raise Error(f"{p}top_k ({self.top_k}) must not exceed the {self.neurons} neurons of a head")

    def unused(self) -> Iterator[Unused]:
        if not self.own_block:
            yield "block_options", f"there is no {self.prefix}block"
        if not self.has_window:
            yield "window", f"{self.stated('memory')} has no window"
        if self.memory == "softmax":
            yield "decay", f"{self.stated('memory')} decays by the slopes alone"
        if self.activation != "top_k":
            yield "top_k", f"{self.stated('activation')} is not top_k"
        if self.own_memory:
            keys = "rotary_embedding alibi_slopes memory_span decay shifted_heads"
            yield keys, f"{name_of(self.memory)} owns its keys, positions and decay"
        else:
            yield "memory_options", f"{self.stated('memory')} is no rule of your own"
        if not (self.scheme.decays or self.decay != "fixed"):
            yield "alibi_slopes memory_span", f"{self.rotary_embedding} has no decay; rope_alibi and alibi do"
        if self.alibi_slopes:
            yield "memory_span", f"{self.prefix}alibi_slopes gives the slopes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BidirectionalConfig(LayerConfig):
    """For a layer with bidirectional attention in the memory's place."""

    attention: Literal["causal", "row_l1", "softmax"] = option("row_l1", "How scores become weights.")  # type: ignore[misc]

    def unused(self) -> Iterator[Unused]:
        keys = "memory decay detach_attention shifted_heads memory_span rotary_embedding alibi_slopes block_size"
        yield keys, "bidirectional attention has no memory, positions, decay or chunks"
        yield from super().unused()


def _hashable(options: dict[str, object]) -> dict[str, object]:
    """Lists as tuples, since a Flax module is hashed by its fields and JSON has only lists."""

    def convert(value: object) -> object:
        return tuple(map(convert, value)) if isinstance(value, list | tuple) else value

    return {name: convert(value) for name, value in options.items()}

"""The layer's options. `BDHLayer`, `BDHConfig` and the `model` and `vision` tables all take theirs from here."""

import dataclasses
from collections.abc import Iterator
from typing import Literal, cast

import jax

from bdh.config import FRACTION, NON_NEGATIVE, POSITIVE, Check, Code, Options, Unused, option
from bdh.config.code import name_of, value_of
from bdh.config.options import fields, up_to
from bdh.errors import Error, first_line
from bdh.layer import activations
from bdh.layer.gradient_floor import floor_is_needed
from bdh.layer.kernels import Products
from bdh.layer.memory.base import Memory, check_rule
from bdh.layer.memory.decay.base import Decay
from bdh.layer.memory.decay.fixed import FixedDecay
from bdh.layer.memory.decay.gated import GatedDecay
from bdh.layer.memory.decay.learned import MOST_RATE, LearnedDecay
from bdh.layer.memory.delta import Delta
from bdh.layer.memory.hebbian import Hebbian
from bdh.layer.numerics import product_dtype, wide_range
from bdh.layer.positions import SCHEMES, Scheme, SchemeName, default_slopes, spanning_slopes
from bdh.layer.types import Attention, DType, Settings

ActivationName = Literal["relu", "gelu", "identity", "top_k"]
Allowed = dict[str, tuple[object, ...] | None]  # for each option, its values; None for any

_MOST_NEURONS = 1 << 26
_PARTS = ("memory", "decay", "activation", "share_weights", "shifted_heads")
_DECAYS: dict[str, type[Decay]] = {"fixed": FixedDecay, "learned": LearnedDecay, "gated": GatedDecay}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerOptions(Options):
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
    fused_kernels: bool = option(True, "A fast path, if one implements the parts; or else always the general one.")
    block_size: int | None = option(None, "The length of a chunk; chosen from the shape by default.", POSITIVE)
    dtype: DType = option(
        "auto", "Of products; auto is bfloat16 where the device has it, float16 on other GPUs, else float32."
    )
    memory: Literal["hebbian", "delta"] | Code = option("hebbian", "The memory rule. Your own is a bdh.Memory.")
    memory_options: dict[str, object] = option({}, "The fields of a memory rule of your own.")
    decay: Literal["fixed", "learned", "gated"] = option(
        "fixed", "By the slopes if the scheme has ALiBi; at a learned rate for each neuron; or by a gate on the input."
    )
    activation: ActivationName | Code = option(
        "relu", "For x and y. Your own is a function of an array whose last axis is a head's neurons."
    )
    top_k: int | None = option(
        None, "The neurons of a head that activation top_k keeps; an eighth by default.", POSITIVE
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

    @property
    def neurons(self) -> int:
        """N, of one head."""
        return self.mlp_internal_dim_multiplier * self.n_embd // self.n_head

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
    def has_own_code(self) -> bool:
        return self.own_memory or callable(value_of(self.activation))

    @property
    def floors_gradients(self) -> bool:
        """That takes a hand-written gradient, which `fused_kernels=False` promises to do without."""
        return self.fused_kernels and product_dtype(self.dtype) == "float16" and floor_is_needed()

    @property
    def decay_type(self) -> type[Decay]:
        return _DECAYS[self.decay]

    def departures(self, **allowed: tuple[object, ...] | None) -> list[str]:
        """The parts, as "key=value", that are not the paper's and not among the `allowed`. None allows any."""
        stock = {name: (fields(LayerOptions)[name].default,) for name in _PARTS} | allowed
        return [self.stated(name) for name, values in stock.items() if values and getattr(self, name) not in values]

    def refuse(self, what: str, **allowed: tuple[object, ...] | None) -> None:
        """Raises if `what`, which serves the paper's layer and the `allowed` parts, cannot serve this one."""
        if others := self.departures(**allowed):
            raise Error(f"{what} cannot serve {' or '.join(others)}")

    def stated(self, name: str) -> str:
        value = getattr(self, name)
        return f"{self.prefix}{name}={name_of(value) if callable(value) else value}"

    def settings(self, attention: Attention = "causal", sharded: bool = False) -> Settings:
        """The parts that these options name."""
        return Settings(
            options=self,
            attention=attention,
            activation=self.make_activation(),
            memory=self.make_memory() if attention == "causal" else None,
            dtype=product_dtype(self.dtype),
            sharded=sharded,
        )

    def make_activation(self) -> activations.Activation:
        if self.activation == "top_k":
            return activations.TopK(self.top_k or max(self.neurons // 8, 1))
        chosen = value_of(self.activation)
        return chosen if callable(chosen) else activations.ELEMENTWISE[chosen]  # type: ignore[return-value]

    def make_memory(self) -> Memory:
        """An unbound module."""
        common: dict[str, object] = {
            "heads": self.n_head,
            "neurons": self.neurons,
            "width": self.n_embd,
            "parent": None,
        }
        if self.own_memory:
            return cast(type[Memory], value_of(self.memory))(**common, **self.memory_options)  # type: ignore[arg-type]
        common |= {"scheme": self.scheme, "decay_type": self.decay_type, "slopes": self.slopes}
        common |= {"shifted": self.shifted_heads}
        common |= {"multiply": Products(wide_range(product_dtype(self.dtype)), self.fused_kernels)}
        return Delta(**common) if self.memory == "delta" else Hebbian(**common, detach=self.detach_attention)  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "memory_options", _hashable(self.memory_options))

    def validate(self) -> None:
        self._check_shapes()
        self._check_memory()
        self._check_activation()

    def _check_shapes(self) -> None:
        p, total = self.prefix, self.mlp_internal_dim_multiplier * self.n_embd
        if total > _MOST_NEURONS:
            raise Error(f"{p}mlp_internal_dim_multiplier gives {total:,} neurons, and the limit is {_MOST_NEURONS:,}")
        if total % self.n_head:
            raise Error(
                f"{p}n_head ({self.n_head}) must divide the {total} neurons (width · mlp_internal_dim_multiplier)"
            )
        if self.uses_positions() and self.neurons % self.scheme.neurons_a_frequency:
            raise Error(
                f"{p}n_head ({self.n_head}) leaves each head {self.neurons} neurons, "
                f"but {self.rotary_embedding} turns them in pairs"
            )
        if self.alibi_slopes is not None and len(self.alibi_slopes) != self.n_head:
            raise Error(f"{p}alibi_slopes has {len(self.alibi_slopes)} values, but {p}n_head is {self.n_head}")
        if self.shifted_heads > self.n_head:
            raise Error(f"{p}shifted_heads ({self.shifted_heads}) must not exceed {p}n_head ({self.n_head})")

    def _check_memory(self) -> None:
        p = self.prefix
        if self.own_memory:
            check_rule(value_of(self.memory), self.memory_options, p)
        if self.detach_attention:
            self.refuse(f"{p}detach_attention", activation=None, share_weights=None, shifted_heads=None)
        if self.decay == "learned" and max(self.slopes or ()) >= MOST_RATE:
            raise Error(f"{p}alibi_slopes must be below {MOST_RATE:g} when {self.stated('decay')}")

    def _check_activation(self) -> None:
        p = self.prefix
        if (self.top_k or 0) > self.neurons:
            raise Error(f"{p}top_k ({self.top_k}) must not exceed the {self.neurons} neurons of a head")
        if callable(chosen := value_of(self.activation)):
            drive = jax.ShapeDtypeStruct((3, self.neurons), "float32")
            try:
                result = jax.eval_shape(lambda drive: chosen(drive), drive)
            except Exception as error:
                raise Error(f"{self.stated('activation')} fails on an array: {first_line(error)}") from error
            if getattr(result, "shape", None) != drive.shape:
                raise Error(f"{self.stated('activation')} must return an array of the shape that it is given")

    def uses_positions(self) -> bool:
        return not self.own_memory

    def unused(self) -> Iterator[Unused]:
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


@dataclasses.dataclass(frozen=True)
class BidirectionalOptions(LayerOptions):
    """For a layer with bidirectional attention in the memory's place."""

    def uses_positions(self) -> bool:
        return False

    def unused(self) -> Iterator[Unused]:
        keys = "memory decay detach_attention shifted_heads memory_span rotary_embedding alibi_slopes block_size"
        yield keys, "bidirectional attention has no memory, positions, decay or chunks"
        yield from super().unused()


def _hashable(options: dict[str, object]) -> dict[str, object]:
    """Lists as tuples, since a Flax module is hashed by its fields and JSON has only lists."""

    def convert(value: object) -> object:
        return tuple(map(convert, value)) if isinstance(value, list | tuple) else value

    return {name: convert(value) for name, value in options.items()}

"""What is measured: shapes, and the contenders on each."""

import dataclasses
from typing import Any, NamedTuple

VOCABULARY = 256
DROPOUT = 0.1


class Shape(NamedTuple):
    layers: int
    width: int
    neurons: int
    rows: int
    length: int
    heads: int = 4
    threshold: float = 0.0
    scheme: str = "rope"
    dropout: float = DROPOUT

    def training_flops(self) -> int:
        """A token's products in both passes, with attention as half a score matrix or a state, if that is less."""
        matrix = self.width * self.neurons
        attention = min(self.length // 2 * (self.neurons + self.heads * self.width), 2 * matrix)
        return 6 * (self.layers * (3 * matrix + attention) + self.width * VOCABULARY)

    def model_options(self) -> dict[str, Any]:
        return {
            "vocab_size": VOCABULARY,
            "n_layer": self.layers,
            "n_embd": self.width,
            "n_head": self.heads,
            "mlp_internal_dim_multiplier": self.neurons // self.width,
            "dropout": self.dropout,
            "rotary_embedding": self.scheme,
            "relu_threshold": self.threshold,
        }


class Glimpses(NamedTuple):
    side: int
    levels: int = 4
    size: int = 16
    gazes: int = 256


@dataclasses.dataclass(frozen=True)
class Case:
    """`contenders` names `VARIANTS`, or functions in `workloads.py` ("@length" changes that). The first is ours."""

    shape: Shape | Glimpses
    contenders: tuple[str, ...]
    unit: str = "tokens"
    default: bool = True


_TINY = Shape(4, 128, 512, 12, 64)
_SMALL = Shape(4, 256, 1024, 8, 512)
_OFFICIAL = Shape(6, 256, 32768, 1, 512)
_TORCH = ("torch_eager", "torch_compiled")

VARIANTS: dict[str, dict[str, Any]] = {
    "delta": {"memory": "delta"},
    "learned": {"decay": "learned"},
    "gated": {"decay": "gated"},
    "delta_learned": {"memory": "delta", "decay": "learned"},
    "delta_gated": {"memory": "delta", "decay": "gated"},
    "gelu": {"activation": "gelu"},
    "identity": {"activation": "identity"},
    "top_k": {"activation": "top_k"},
    "shifted": {"shifted_heads": 1},
    "unshared": {"share_weights": False},
    "softmax": {"memory": "softmax"},
    "highway": {"block": "bdh.benchmark.highway:Highway"},
    "stepwise": {"memory": "bdh.benchmark.stepwise:Decaying", "rotary_embedding": "rope"},
}

CASES = {
    "tiny": Case(_TINY, ("tuned", "autodiff", "highway", *_TORCH)),
    "small": Case(_SMALL, ("tuned", "autodiff", "highway", *_TORCH)),
    "official": Case(_OFFICIAL, ("tuned", *_TORCH), default=False),
    "long": Case(_SMALL._replace(rows=1, length=4096), ("tuned", *_TORCH), default=False),
    "longer": Case(_SMALL._replace(rows=1, length=40960), ("tuned", "tuned@4096"), default=False),
    "variants": Case(
        _SMALL, ("tuned", *(name for name in VARIANTS if name not in ("stepwise", "highway"))), default=False
    ),
    "own_rule": Case(
        _TINY._replace(rows=4, length=256, scheme="alibi", dropout=0.0), ("tuned", "stepwise"), default=False
    ),  # configs/base.py
    "decode": Case(_SMALL._replace(rows=1), ("recurrent", "torch_decode")),
    # With random weights, this threshold leaves 30% of x and 9% of y non-zero, as in trained models.
    "decode_official": Case(_OFFICIAL._replace(threshold=0.168), ("recurrent", "torch_decode"), default=False),
    "decode_far": Case(_SMALL._replace(rows=1, length=100_000), ("recurrent", "recurrent@512"), default=False),
    "glimpses": Case(Glimpses(224), ("gather", "map_coordinates"), "glimpses"),
    "glimpses_large": Case(Glimpses(1792), ("gather", "map_coordinates"), "glimpses", default=False),
}

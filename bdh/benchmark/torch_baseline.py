"""BDH in PyTorch, written from the equations and computing the way the official code does.

That is: the whole score matrix, rotations recomputed in every layer, and no state, so that each
generated token recomputes its whole prefix.
"""

import math
from collections.abc import Mapping

import torch
from torch.nn import functional

from bdh.benchmark.cases import VOCABULARY, Shape

Weights = Mapping[str, torch.Tensor]  # under the official names


def random_weights(shape: Shape, device: str) -> dict[str, torch.Tensor]:
    by_head = (shape.heads, shape.width, shape.neurons // shape.heads)
    sizes = {
        "embed.weight": (VOCABULARY, shape.width),
        "encoder": by_head,
        "encoder_v": by_head,
        "decoder": (shape.neurons, shape.width),
        "lm_head": (shape.width, VOCABULARY),
    }
    return {name: (0.02 * torch.randn(size, device=device)).requires_grad_() for name, size in sizes.items()}


def _norm(v: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(v, v.shape[-1:])


def _rotated(x: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    angle = torch.outer(torch.arange(x.shape[-2], device=x.device), frequencies).frac() * math.tau
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * angle.cos() + torch.stack([-second, first], -1).flatten(-2) * angle.sin()


def logits(weights: Weights, tokens: torch.Tensor, layers: int, dropout: float = 0.0) -> torch.Tensor:
    neurons = weights["encoder"].shape[-1]
    frequencies = 65536.0 ** (-(torch.arange(neurons, device=tokens.device) // 2 * 2) / neurons) / math.tau
    v = _norm(functional.embedding(tokens, weights["embed.weight"]))
    for _ in range(layers):
        x = torch.relu(v[:, None] @ weights["encoder"])
        q = _rotated(x, frequencies)
        a = torch.tril(q @ q.mT, -1) @ v[:, None]
        y = functional.dropout(torch.relu(_norm(a) @ weights["encoder_v"]) * x, dropout)
        v = _norm(v + _norm(y.permute(0, 2, 1, 3).flatten(2) @ weights["decoder"]))
    return v @ weights["lm_head"]


def loss(weights: Weights, tokens: torch.Tensor, targets: torch.Tensor, layers: int, dropout: float) -> torch.Tensor:
    return functional.cross_entropy(logits(weights, tokens, layers, dropout).flatten(0, 1), targets.flatten())

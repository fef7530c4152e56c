"""The Dragon Hatchling in plain PyTorch. One round is

x = relu(v · encoder)
a_t = Σ_{s<t} γ^(t−s) ⟨q_t, k_s⟩ v_s        q_t = R_t x_t; k_s is q_s, or in a shifted head q_(s−1)
y = relu(LN(a) · encoder_v) ⊙ x
v ← LN(v + LN(Σ_heads y · decoder))

The tokens of one call read each other through their scores, and those of earlier calls through the synapses ρ.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

TURN = 2**40  # frequencies are whole numbers of these parts of a turn, so no dtype or position makes an angle inexact


@dataclasses.dataclass(frozen=True)
class Options:
    vocab_size: int
    n_layer: int
    n_embd: int
    n_head: int
    neurons: int  # of a head
    rotation: str | None = "rope"  # or "pope"
    slopes: Sequence[float] | None = None  # each head's −log γ
    shifted_heads: int = 0  # the last ones
    share_weights: bool = True
    activation: str = "relu"  # or "gelu", "identity", "top_k"
    most_active: int | None = None  # the k of "top_k"
    relu_threshold: float = 0.0
    dropout: float = 0.0


class State(NamedTuple):
    """All that is remembered. Its size is fixed."""

    rho: Sequence[Tensor]  # for each round, (B, H, K, d)
    keys: Sequence[Tensor]  # for each round, (B, S, 1, K): under which the shifted heads will store the next token
    position: Tensor  # (B,)


def norm(v: Tensor) -> Tensor:
    return functional.layer_norm(v, v.shape[-1:])


class Block(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        heads, width, neurons = options.n_head, options.n_embd, options.neurons
        self.encoder = nn.Parameter(0.02 * torch.randn(heads, width, neurons))
        self.encoder_v = nn.Parameter(0.02 * torch.randn(heads, width, neurons))
        self.decoder = nn.Parameter(0.02 * torch.randn(heads * neurons, width))


class BDH(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, blocks = options, 1 if options.share_weights else options.n_layer
        self.embed = nn.Embedding(options.vocab_size, options.n_embd)
        self.blocks = nn.ModuleList(Block(options) for _ in range(blocks))
        self.lm_head = nn.Linear(options.n_embd, options.vocab_size, bias=False)
        turns = 65536.0 ** (-(torch.arange(options.neurons).double() // 2 * 2) / options.neurons) / math.tau
        self.register_buffer("frequencies", (turns * TURN).round().long())

    def forward(
        self, tokens: Tensor, state: State | None = None, mask: Tensor | None = None, remember: bool = False
    ) -> tuple[Tensor, State | None]:
        """The logits (B, T, V), and if asked to `remember`, the state. Tokens whose `mask` is false are skipped."""
        options, real = self.options, torch.ones_like(tokens[:1], dtype=torch.bool) if mask is None else mask
        clock, count = real.cumsum(1) - real.long(), real.sum(1, keepdim=True)  # real tokens before each, and in all
        start = 0 if state is None else state.position[:, None]
        angles = ((start + clock)[:, None, :, None] * self.frequencies % TURN).float() * (math.tau / TURN)
        pairs = self._decay(clock[:, :, None] - clock[:, None]) * real[:, None, None]
        plain = options.n_head - options.shifted_heads

        v, rhos, last_keys = norm(self.embed(tokens * real)), list[Tensor](), list[Tensor]()
        for round in range(options.n_layer):
            block = self.blocks[round % len(self.blocks)]
            x = self._activation(v[:, None] @ block.encoder)
            queries = keys = self._rotated(x, angles)
            if options.shifted_heads:
                shifted, last_key = _delayed(queries[:, plain:], None if state is None else state.keys[round], real)
                keys, last_keys = torch.cat([queries[:, :plain], shifted], 1), [*last_keys, last_key]
            scores = torch.tril(queries @ keys.mT, -1)
            a = (scores * pairs.to(scores.dtype) if options.slopes or mask is not None else scores) @ v[:, None]
            if state is not None:
                a = a + self._decay(clock[..., None]) * (queries.float() @ state.rho[round].float())
            if remember:
                values = self._decay((count - clock)[..., None]) * (v * real[..., None])[:, None]
                kept = 0 if state is None else self._decay(count[..., None]) * state.rho[round]
                rhos.append(kept + keys.float().mT @ values)
            y = self._activation(norm(a).to(x.dtype) @ block.encoder_v) * x
            y = functional.dropout(y, options.dropout, self.training)
            v = norm(v + norm(y.transpose(1, 2).flatten(2) @ block.decoder))
        after = State(rhos, last_keys, (start + count)[:, 0].expand(len(tokens))) if remember else None
        return self.lm_head(v), after

    def _activation(self, drive: Tensor) -> Tensor:
        options = self.options
        drive = drive - options.relu_threshold if options.relu_threshold else drive
        if options.activation == "top_k":
            return drive.relu() * (drive >= drive.topk(options.most_active).values[..., -1:])
        if options.activation == "gelu":
            return functional.gelu(drive, approximate="tanh")
        return drive if options.activation == "identity" else drive.relu()

    def _rotated(self, x: Tensor, angles: Tensor) -> Tensor:
        if self.options.rotation is None:
            return x
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        if self.options.rotation == "pope":
            return torch.stack([functional.softplus(x) * cos, functional.softplus(x) * sin], -1).flatten(-2)
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
        return x * cos + torch.stack([-second, first], -1).flatten(-2) * sin

    def _decay(self, distances: Tensor) -> Tensor:
        """γ to the power of (B, i, j) distances, as (B, H, i, j)."""
        slopes = torch.tensor(self.options.slopes or [0.0], dtype=torch.float32, device=distances.device)
        return torch.exp(-slopes[:, None, None] * distances[:, None].clamp(min=0))


def _delayed(queries: Tensor, first: Tensor | None, real: Tensor) -> tuple[Tensor, Tensor]:
    """For each token the query of the last real one before it, and the same for the token to come."""
    first = torch.zeros_like(queries[:, :, :1]) if first is None else first
    latest = (real * torch.arange(1, real.shape[1] + 1, device=real.device)).cummax(1).values  # 0 stands for `first`
    held = torch.cat([first, queries], 2).take_along_dim(functional.pad(latest, (1, 0))[:, None, :, None], 2)
    return held[:, :, :-1], held[:, :, -1:].clone()

"""What any causal model must do, tried on a few random tokens. Each check gives the fault that it finds, or None."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from bdh.language.model import TokenModel
from bdh.layer.losses import added_losses

_ROWS = 2


@dataclasses.dataclass(frozen=True)
class Checks:
    """Of a `TokenModel` or a causal `BDHLayer` that computes in float32."""

    model: nn.Module
    length: int = 12
    tolerance: float = 1e-3  # relative to the largest result
    seed: int = 0

    def _inputs(self, number: int) -> np.ndarray:
        rng, config = np.random.default_rng([self.seed, number]), self.model.config
        if isinstance(self.model, TokenModel):
            return rng.integers(config.vocab_size or 256, size=(_ROWS, self.length))
        return rng.standard_normal((_ROWS, self.length, config.n_embd), np.float32)

    @functools.cached_property
    def _variables(self) -> PyTree:
        """Parameters that start at zero would hide the terms that they multiply."""
        variables, rng = (
            jax.jit(self.model.init)(jax.random.key(self.seed), self._inputs(0)),
            np.random.default_rng(self.seed),
        )
        noisy = jax.tree.map(
            lambda leaf: np.asarray(leaf) + 0.05 * rng.standard_normal(leaf.shape, np.float32), variables["params"]
        )
        return jax.device_put({**variables, "params": noisy})

    def _apply(
        self, variables: PyTree, inputs: PyTree, state: PyTree = None, train: bool = False, **flags: PyTree
    ) -> PyTree:
        mutable = [*variables.keys() - {"params"}, "losses"] if train else []
        with jax.default_matmul_precision("highest"):
            return self.model.apply(
                variables, inputs, state, train=train, **flags, rngs={"dropout": jax.random.key(0)}, mutable=mutable
            )

    @functools.cached_property
    def _compiled(self) -> jax.stages.Wrapped:
        return jax.jit(lambda *given, **more: self._apply(*given, **more)[0], static_argnames="train")

    def _call(self, inputs: np.ndarray, state: PyTree = None, **more: PyTree) -> tuple[np.ndarray, PyTree]:
        outputs, state = self._compiled(self._variables, inputs, state, **more)
        return np.asarray(outputs, np.float64), state

    def _gap(self, actual: np.ndarray, expected: np.ndarray) -> str | None:
        gap = np.abs(actual - expected).max() / (np.abs(expected).max() or 1)
        return None if gap <= self.tolerance else f"by {gap:.2g} of the largest"

    def causality(self) -> str | None:
        inputs, others = self._inputs(0), self._inputs(1)
        for train in (False, True):
            whole, _ = self._call(inputs, train=train)
            for place in range(1, self.length):
                changed, _ = self._call(np.concatenate([inputs[:, :place], others[:, place:]], 1), train=train)
                moved = np.abs(changed - whole)[:, :place].max((0, 2)) > 1e-5 * np.abs(whole).max()
                if moved.any():
                    when = " in training" * train
                    return f"sees the future{when}: token {moved.argmax()} depends on token {place} or later"
        return None

    def splits(self) -> str | None:
        inputs = self._inputs(0)
        whole, _ = self._call(inputs, train=False)
        for size in (1, self.length // 2):
            pieces, state = [], self.model.initial_state(_ROWS)
            for first in range(0, self.length, size):
                piece, state = self._call(inputs[:, first : first + size], state)
                pieces.append(piece)
            if gap := self._gap(np.concatenate(pieces, 1), whole):
                return f"gives other results for a sequence in pieces of {size}, {gap}; it must keep a state"
        return None

    def padding(self) -> str | None:
        """Before, between and after the tokens of a first call; and in a second, a reset."""
        inputs, half = self._inputs(0), self.length // 2
        whole, _ = self._call(inputs, train=False)
        padded, mask, none = self._inputs(1), np.zeros((_ROWS, self.length), bool), np.zeros((_ROWS, self.length), bool)
        mask[0, 1 : 2 * half : 2] = mask[1, :half] = True
        padded[mask] = inputs[:, :half].reshape(-1, *inputs.shape[2:])
        first, state = self._call(padded, self.model.initial_state(_ROWS), mask=mask, reset=none)
        rest = np.arange(self.length) < self.length - half + none
        second, state = self._call(np.roll(inputs, -half, 1), state, mask=rest, reset=none)
        joined = np.concatenate([first[mask].reshape(_ROWS, half, -1), second[:, : self.length - half]], 1)
        if gap := self._gap(joined, whole):
            return f"is changed by padding, {gap}; see context.mask"
        anew, _ = self._call(inputs, state, mask=~none, reset=none | (np.arange(self.length) == 0))
        return (gap := self._gap(anew, whole)) and f"remembers across a reset, {gap}; see context.reset"

    def gradients(self) -> str | None:
        def loss(params: PyTree, others: PyTree) -> Array:
            (outputs, _), changed = self._apply({**others, "params": params}, self._inputs(0), train=True)
            weights = np.random.default_rng(self.seed).standard_normal(outputs.shape, np.float32)
            return jnp.vdot(weights, outputs) + sum(added_losses(changed).values())

        gradients = jax.jit(jax.grad(loss))(self._variables["params"], self._variables)
        for fault, holds in (("no finite", lambda leaf: np.isfinite(leaf).all()), ("no", np.any)):
            failing = [path for path, leaf in jax.tree.leaves_with_path(gradients) if not holds(np.asarray(leaf))]  # type: ignore[operator]
            if failing:
                names = (jax.tree_util.keystr(path, simple=True, separator="/") for path in failing)
                return f"gives {fault} gradient to {', '.join(names)}"
        return None

"""What a model remembers of a text, to go on from any number of times."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from bdh.errors import Error, first_line
from bdh.runtime.files import write_atomically
from bdh.training.run_folder import PathLike

TAIL = 8  # tokens: enough for a decoder to know its spacing, and how far into a character it is
_STATE_BYTES, _MOST_ROWS = 1 << 28, 64  # of a batch


@dataclasses.dataclass(frozen=True)
class TextState:
    """What `read` returns. Using it does not change it.

    Attributes:
        rho: the synapses (1, L, H, K, d), after all of the text but its last token; None for a transformer.
        rest: the model's state for that one row, but for `rho`.
        tail: the text's last few token ids.
        model: a digest of the weights that read it.
    """

    rho: PyTree = dataclasses.field(repr=False)
    rest: PyTree = dataclasses.field(repr=False)
    tail: tuple[int, ...]
    model: str

    @classmethod
    def of(cls, memory: PyTree, tail: tuple[int, ...], model: str) -> "TextState":
        rho = getattr(memory, "rho", None)
        return cls(rho, memory if rho is None else memory._replace(rho=None), tail, model)

    @property
    def memory(self) -> PyTree:
        """The model's whole state."""
        return self.rest if self.rho is None else self.rest._replace(rho=self.rho)

    def replace(self, *, rho: PyTree) -> "TextState":
        """Changes the synapses.

        Args:
            rho: with the shapes of the present one.

        Returns:
            Another state, to generate or score from.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> state = lm.read("3 dragons")
            >>> lm.score(" hatch", state=state.replace(rho=0 * state.rho)).loss != lm.score(" hatch", state=state).loss
            True
        """
        if (given := jax.tree.map(np.shape, rho)) != (needed := jax.tree.map(np.shape, self.rho)):
            raise Error(f"rho must have the shape {needed}, not {given}")
        return dataclasses.replace(self, rho=jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), rho, self.rho))

    def save(self, path: PathLike) -> None:
        """Writes a safetensors file, which the model's `load_state` opens.

        Args:
            path: the file.

        Example:
            >>> import bdh
            >>> lm = bdh.load("run")
            >>> lm.read("3 dragons").save("state.safetensors")
            >>> lm.load_state("state.safetensors").tail == lm.read("3 dragons").tail
            True
        """
        arrays = {str(index): np.array(leaf, order="C") for index, leaf in enumerate(jax.tree.leaves(self.memory))}
        notes = {"tail": json.dumps(self.tail), "model": self.model}
        write_atomically(Path(path).expanduser(), safetensors.numpy.save(arrays, notes))


def load_state(path: PathLike, initial: PyTree, model: str) -> TextState:
    """`initial` is a state of the model that has this digest."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            notes = file.metadata() or {}
            if notes.get("model") != model:
                raise Error(f"{path} is not a state that these weights have read; read the text again")
            leaves = [file.get_tensor(str(index)) for index in range(len(jax.tree.leaves(initial)))]
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"{path} cannot be read: {first_line(error)}") from error
    return TextState.of(
        jax.tree.unflatten(jax.tree.structure(initial), leaves), tuple(json.loads(notes["tail"])), model
    )


def repeated(memory: PyTree, rows: int) -> PyTree:
    """New arrays, which a program may take over."""
    return jax.tree.map(lambda leaf: jnp.array(jnp.repeat(jnp.asarray(leaf), rows, 0)), memory)


def rows_at_once(one_row: PyTree) -> int:
    """A power of two, for states of these shapes."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one_row))
    return 2 ** (min(max(_STATE_BYTES // max(size, 1), 1), _MOST_ROWS).bit_length() - 1)


def padded_rows(count: int) -> int:
    """Few batch sizes, so few programs."""
    return 2 ** (count - 1).bit_length()

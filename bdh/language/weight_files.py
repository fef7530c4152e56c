"""Reading .pt and .safetensors files, without ever running code from them, and writing safetensors."""

import json
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float, PyTree
from numpy.typing import DTypeLike

from bdh.errors import Error, first_line, import_extra
from bdh.runtime.files import write_atomically

_DTYPES: dict[str, DTypeLike] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}


def read_weights(path: Path) -> tuple[PyTree, dict[str, str]]:
    """What a file holds, known by its content, and the notes in a safetensors header."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from error
    if head[8:9] == b"{":
        return _read_safetensors(path)
    if head.startswith(b"version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    if not head.startswith((b"PK\3\4", b"\x80")):
        raise Error(f"{path} is neither a safetensors nor a PyTorch file")
    if head.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise Error(f"{path} is truncated; copy it again")
    torch = import_extra("torch", "torch", f"reading {path}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True), {}
    except Exception as error:
        cause = "it holds pickled objects, and loading those would run code" if "GLOBAL" in str(error) else None
        raise Error(
            f"{path} cannot be loaded: {cause or first_line(error)}\n"
            "Save the tensors alone, with torch.save(model.state_dict(), path)."
        ) from error


def _read_safetensors(path: Path) -> tuple[dict[str, Float[np.ndarray, "..."]], dict[str, str]]:
    data, tensors = path.read_bytes(), {}
    try:
        for name, tensor in safetensors.deserialize(data):
            if tensor["dtype"] not in _DTYPES:
                raise Error(f"{path}: {name} is {tensor['dtype']}, but weights must be one of {', '.join(_DTYPES)}")
            tensors[name] = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is a damaged safetensors file: {first_line(error)}") from error
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def write_weights(path: Path, tensors: dict[str, Float[np.ndarray, "..."]], notes: dict[str, str]) -> None:
    write_atomically(path, safetensors.numpy.save(tensors, {"format": "pt", **notes}))

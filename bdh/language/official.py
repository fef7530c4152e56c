"""Weights under the names and shapes of the official PyTorch code (pathwaycom/bdh)."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from bdh.errors import Error
from bdh.language.model import BDH, BDHConfig, TokenModel, refuse_variant
from bdh.layer import stock
from bdh.layer.positions import SCHEMES, default_frequencies
from bdh.training.task import Variables

_NAMES = ("embed.weight", "encoder", "encoder_v", "decoder", "lm_head")
_PAPER_NAMES = ("wte.weight", "decoder_x", "decoder_y", "encoder", "readout")  # its `encoder` is our decoder
_OPTIONAL = ("attn.freqs", "lm_gate")  # the gate is in some files, but nothing reads it
_WRAPPERS = ("model", "state_dict", "model_state_dict")
_PREFIXES = ("_orig_mod", "module", *_WRAPPERS)


def _array(name: str, value: object) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor, perhaps in a dtype that NumPy lacks
        value = value.detach().cpu().float().numpy()
    array = np.asarray(value).astype(np.float32)
    if not np.isfinite(array).all():
        raise Error(f"the tensor {name} has non-finite values")
    return array


def _bare(name: str) -> str:
    first, dot, rest = name.partition(".")
    return _bare(rest) if dot and first in _PREFIXES else name


def _tensors(state_dict: Mapping[str, object]) -> dict[str, np.ndarray]:
    """The arrays under their official names."""
    if not isinstance(state_dict, Mapping):
        raise Error(f"official weights are a mapping from names to arrays, not a {type(state_dict).__name__}")
    for wrapper in _WRAPPERS:
        if isinstance(inner := state_dict.get(wrapper), Mapping):
            return _tensors(inner)
    found = {_bare(str(name)): value for name, value in state_dict.items()}
    names = _PAPER_NAMES if "decoder_x" in found else _NAMES
    if missing := [name for name in names if name not in found]:
        raise Error(f"the weights lack {', '.join(missing)}; they have {', '.join(list(found)[:12]) or 'nothing'}")
    if extra := [name for name in found if name not in (*names, *_OPTIONAL)]:
        raise Error(f"the weights have {', '.join(extra[:6])}, which the official model lacks; remove them if unused")
    renamed = {**dict(zip(names, _NAMES, strict=True)), "attn.freqs": "attn.freqs"}
    return {ours: _array(name, found[name]) for name, ours in renamed.items() if name in found}


def _frequencies(stored: np.ndarray | None, neurons: int) -> np.ndarray:
    exact = np.asarray(default_frequencies(SCHEMES["rope"], neurons))
    if stored is None:
        return exact
    stored = stored.reshape(-1)
    if stored.shape != exact.shape or not np.array_equal(stored[::2], stored[1::2]):
        raise Error(f"attn.freqs must hold {neurons} values in equal pairs")
    # Saving in half precision rounds the table too, though the model was trained with the exact one.
    rounded = any(np.array_equal(stored, stored.astype(half).astype(np.float32)) for half in (np.float16, jnp.bfloat16))
    return exact if rounded and np.allclose(stored, exact, rtol=2**-7, atol=1e-7) else stored


def from_official(state_dict: Mapping[str, object], n_layer: int = 6, **options: object) -> tuple[BDH, Variables]:
    """A model and its variables from an official state dict, in memory.

    Args:
        state_dict: PyTorch tensors or NumPy arrays, by their official names.
        n_layer: the rounds that it was trained with, which the weights do not record.
        **options: further fields of `BDHConfig`, such as `fused_kernels` or `dropout`.

    Returns:
        The model, and the variables to apply it with.

    Example:
        >>> shapes = {"embed.weight": (256, 8), "encoder": (2, 8, 16), "encoder_v": (2, 8, 16)}
        >>> shapes |= {"decoder": (32, 8), "lm_head": (8, 256)}
        >>> model, variables = from_official({name: np.ones(shape) for name, shape in shapes.items()}, n_layer=2)
        >>> model.apply(variables, jnp.array([list(b"egg")]))[0].shape
        (1, 3, 256)
    """
    tensors = _tensors(state_dict)
    embed, encoder = tensors["embed.weight"], tensors["encoder"]
    if encoder.ndim != 3 or embed.ndim != 2 or 0 in (*encoder.shape, *embed.shape):
        raise Error(f"encoder must be (heads, d, N) and embed.weight (V, d), not {encoder.shape} and {embed.shape}")
    (heads, width, neurons), vocabulary = encoder.shape, len(embed)
    shapes = [(vocabulary, width), encoder.shape, encoder.shape, (heads * neurons, width), (width, vocabulary)]
    for name, shape in zip(_NAMES, shapes, strict=True):
        if tensors[name].shape != shape:
            raise Error(f"{name} has shape {tensors[name].shape}, but the other tensors call for {shape}")
    if heads * neurons % width:
        raise Error(f"the weights have {heads * neurons} neurons, which is not a multiple of their width {width}")
    sizes = {"n_embd": width, "n_head": heads, "mlp_internal_dim_multiplier": heads * neurons // width}
    config = BDHConfig(vocab_size=vocabulary, n_layer=n_layer, **sizes, **options)  # type: ignore[arg-type]
    stock.refuse(config, "official weights")
    layer = {
        "encoder": encoder,
        "encoder_v": tensors["encoder_v"],
        "decoder": tensors["decoder"].reshape(heads, -1, width),
    }
    variables = {
        "params": {"embed": embed, "layer": layer, "lm_head": tensors["lm_head"]},
        "constants": {"layer": {"frequencies": _frequencies(tensors.get("attn.freqs"), neurons)}},
    }
    return BDH(config), jax.tree.map(jnp.asarray, variables)


def to_official(model: TokenModel, variables: Variables) -> dict[str, np.ndarray]:
    """The official state dict, if the official code computes the same function from it."""
    config = model.config
    refuse_variant(model, "the official code", rotary_embedding=("rope",), relu_threshold=(0,))
    params, layer = variables["params"], variables["params"]["layer"]
    arrays = (
        params["embed"],
        layer["encoder"],
        layer["encoder_v"],
        layer["decoder"].reshape(-1, config.n_embd),
        params["lm_head"],
    )
    frequencies = variables["constants"]["layer"]["frequencies"].reshape(1, 1, 1, -1)
    return {
        name: np.ascontiguousarray(array)
        for name, array in zip((*_NAMES, "attn.freqs"), (*arrays, frequencies), strict=True)
    }

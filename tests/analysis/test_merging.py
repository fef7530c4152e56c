"""A merged model against a NumPy recurrence that runs both parents' neurons side by side."""

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import bdh
from bdh.cli import main
from tests import numpy_bdh
from tests.helpers import TEXT, assert_close

HEADS, WIDTH, LAYERS = 2, 8, 3


def parent(folder, scheme, *, neurons, seed):
    """Imports random weights with `neurons` a head as a run, and returns them."""
    shapes = {
        "embed": (256, WIDTH),
        "encoder": (HEADS, WIDTH, neurons),
        "encoder_v": (HEADS, WIDTH, neurons),
        "decoder": (HEADS, neurons, WIDTH),
        "lm_head": (WIDTH, 256),
    }
    rng = np.random.default_rng(seed)
    weights = {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors = weights | {"decoder": weights["decoder"].reshape(-1, WIDTH)}
    tensors["embed.weight"] = tensors.pop("embed")
    save_file(tensors, f"{folder}.safetensors")
    flags = [f"--n_layer={LAYERS}", f"--workdir={folder}", f"--config.model.rotary_embedding={scheme}"]
    assert main(["import", f"{folder}.safetensors", *flags]) == 0
    return {name: value.astype(float) for name, value in weights.items()}


@pytest.mark.thorough
@pytest.mark.parametrize(("scheme", "slopes"), [("rope", [0, 0]), ("rope_alibi", [1, 0.5**0.5])])
def test_a_merged_model_runs_both_parents_neurons_at_their_own_frequencies(scheme, slopes):
    parents = [parent("small", scheme, neurons=8, seed=0), parent("large", scheme, neurons=20, seed=1)]
    lm, tokens = bdh.load(bdh.merge("small", "large", "merged")), np.array(list(TEXT[:60].encode()))
    expected = numpy_bdh.forward(parents, tokens, n_layer=LAYERS, slopes=slopes)

    assert_close(jax.jit(lm.model.apply)(lm.variables, tokens[None])[0][0], expected.logits)
    peaks = bdh.analysis.read(lm, TEXT[:60]).peaks[:, 0]  # shows the neurons' order, which the logits cannot
    assert_close(peaks, expected.y.max((0, 1)).ravel())

"""DINOv2 against `transformers`. These need the `parity` extra."""

import jax
import numpy as np
import pytest

from bdh.vision.dinov2 import load_dinov2


@pytest.mark.hub
@pytest.mark.parametrize("size", [(224, 224), (70, 126)])
def test_dinov2_matches_transformers(size, hub_model):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    images = np.random.default_rng(0).standard_normal((1, *size, 3), np.float32)
    with torch.no_grad():
        original = transformers.Dinov2Model.from_pretrained(hub_model("facebook/dinov2-small"))
        expected = original(torch.tensor(images).permute(0, 3, 1, 2)).last_hidden_state.numpy()
    model, params = load_dinov2("facebook/dinov2-small", "float32")
    cls, patches = jax.jit(model.apply)({"params": params}, images)
    np.testing.assert_allclose(
        np.concatenate([cls[:, None], patches.reshape(1, -1, 384)], 1), expected, atol=1e-3, rtol=0
    )

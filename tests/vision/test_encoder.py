import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bdh.vision import stem
from bdh.vision.encoder import Encoder, EncoderConfig, Mode, Rollout
from tests.helpers import assert_close

IMAGES = np.random.default_rng(0).standard_normal((2, 12, 12, 3), np.float32)


@functools.cache
def made(**options):
    encoder = Encoder(EncoderConfig(image_size=12, patch_size=4, embed_dim=8, n_head=1, dropout=0, **options))
    shapes = jax.eval_shape(lambda: encoder.init(jax.random.key(0), IMAGES, Mode(Rollout.of(1))))
    rng = np.random.default_rng(1)
    return encoder, jax.tree.map(lambda leaf: 0.3 * rng.standard_normal(leaf.shape, np.float32), shapes)


@pytest.mark.parametrize(
    "options",
    [
        {"patch_embed_mode": "conv", "pos_encoding": "learned2d"},
        {"pos_encoding": "sine_cosine2d", "use_cls_token": False, "attention_mode": "softmax"},
    ],
)
def test_other_sizes_are_padded_on_the_right_and_below(options):
    encoder, variables = made(**options)
    apply = jax.jit(lambda images: encoder.apply(variables, images, Mode(Rollout.of(2))))
    images = np.tile(IMAGES, (1, 2, 2, 1))[:, :7, :18]
    features = apply(images)
    assert (features.summary.shape, features.patches.shape) == ((2, 8), (2, 2, 5, 8))
    assert_close(apply(np.pad(images, [(0, 0), (0, 1), (0, 2), (0, 0)])), features)


@pytest.mark.parametrize("positions", ["none", "learned2d", "sine_cosine2d"])
def test_only_the_position_code_tells_patches_apart(positions):
    encoder, variables = made(pos_encoding=positions)
    both = np.concatenate([IMAGES[:1], np.roll(IMAGES[:1], 4, 2)])
    summary = jax.jit(lambda: encoder.apply(variables, both, Mode(Rollout.of(2))).summary)()
    assert np.allclose(summary[0], summary[1], atol=1e-4) == (positions == "none")


def test_a_drawn_rollout_equals_a_fixed_one_and_compiles_once():
    encoder, variables = made()
    drawn = jax.jit(lambda steps: encoder.apply(variables, IMAGES, Mode(Rollout(steps, 1, 3, 1))))
    for steps in (1, 2, 3):
        assert_close(
            drawn(steps), jax.jit(functools.partial(encoder.apply, mode=Mode(Rollout.of(steps))))(variables, IMAGES)
        )
    assert drawn._cache_size() == 1


def test_truncation_keeps_the_last_steps_gradient_and_the_patch_embedding_learns():
    encoder, variables = made(use_cls_token=False)

    def gradient(loss):
        return jax.jit(jax.grad(lambda variables: jnp.sin(loss(variables)).sum()))(variables)["params"]

    def last_step_alone(live):
        before = encoder.apply(variables, IMAGES, Mode(Rollout.of(2))).patches.reshape(2, 9, 8)
        return encoder.config.layer().apply({"params": live["params"]["layer"]}, before)[0]

    truncated = gradient(lambda live: encoder.apply(live, IMAGES, Mode(Rollout(3, 3, 3, 1))).patches)
    assert_close(truncated["layer"], gradient(last_step_alone)["layer"])
    assert np.abs(truncated["stem"]["kernel"]).max() > 1e-3


def test_the_stem_is_a_convolution_whose_strides_multiply_to_the_patch():
    assert [stem.stem_strides(patch) for patch in (16, 14, 8, 7, 1)] == [[4, 4], [2, 7], [2, 4], [7], [1]]
    kernel = np.random.default_rng(0).standard_normal((3, 3, 3, 5), np.float32)
    expected = nn.Conv(5, (3, 3), use_bias=False).apply({"params": {"kernel": kernel}}, IMAGES)
    assert_close(stem._neighbourhoods(IMAGES) @ kernel.reshape(27, 5), expected)

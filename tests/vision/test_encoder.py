import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer.chips import Chip
from bdh.vision import stem
from bdh.vision.encoder import Encoder, EncoderConfig, Mode, Rollout
from bdh.vision.locality import LocalBias
from bdh.vision.vit import TransformerBlock
from tests.helpers import assert_close

IMAGES = np.random.default_rng(0).standard_normal((2, 12, 12, 3), np.float32)


@functools.cache
def made(**options):
    options = {"patch_embed_mode": "linear", "use_cls_token": True, **options}
    encoder = Encoder(EncoderConfig(image_size=12, patch_size=4, embed_dim=8, n_head=1, dropout=0, **options))
    shapes = jax.eval_shape(lambda: encoder.init(jax.random.key(0), IMAGES, Mode(Rollout.of(2))))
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

    def with_gradients(module, shape):
        def apply(images, kernel):
            return module.apply({"params": {"kernel": kernel.reshape(shape), "bias": jnp.ones(5)}}, images)

        output, backward = jax.vjp(apply, IMAGES, kernel)
        return output, backward(np.random.default_rng(1).standard_normal(output.shape, np.float32))

    expected = with_gradients(nn.Conv(5, (3, 3)), kernel.shape)
    assert_close(with_gradients(stem.Dense(5, neighbours=True), (27, 5)), expected)


def normed(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def test_a_local_head_peaks_at_its_offset_and_the_other_heads_and_tokens_are_even():
    module = LocalBias(heads=3, local_heads=2)
    params = {"offsets": np.array([[0, 0], [0.25, 0.5]]), "log_widths": np.array([0, np.log(2) / 4])}
    bias = module.apply({"params": params}, 3, 4, 2)
    offsets, widths = np.array([[1, 0], [0, 2]]), [1, 2]  # the ring's (1, 0) and (−1, 0), plus four times the above
    places = np.array([(row, column) for row in range(3) for column in range(4)])
    for head in range(2):
        distances = np.square(places - places[:, None] - offsets[head]).sum(-1)
        assert_close(bias[head, :12, :12], -distances / widths[head] ** 2)
    assert not bias[2].any() and not bias[:, 12:].any()
    assert np.allclose(np.exp(bias[:2, :12, 12:]).sum(-1), 1)


@pytest.mark.thorough
@pytest.mark.parametrize("attention", ["row_l1", "softmax"])
@pytest.mark.parametrize("way", [{"fused_kernels": False}, {}, {"chip": Chip("some", "gpu", "float32", 10**10)}])
def test_attention_is_weighed_by_the_bias(attention, way):
    layer, rng = bdh.BDHLayer(n_embd=8, n_head=2, attention=attention, **way), np.random.default_rng(0)
    v, bias = rng.standard_normal((2, 20, 8), np.float32), rng.standard_normal((2, 20, 20), np.float32)
    shapes = {"encoder": (2, 8, 16), "encoder_v": (2, 8, 16), "decoder": (2, 16, 8)}
    w = {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def reference(bias):
        x = jax.nn.relu(v[:, None] @ w["encoder"])
        scores = (jnp.exp(x @ x.mT / 4) if attention == "softmax" else x @ x.mT) * jnp.exp(bias)
        a = jax.nn.standardize(scores / scores.sum(-1, keepdims=True) @ v[:, None])
        return jax.nn.standardize(v + jax.nn.standardize((jax.nn.relu(a @ w["encoder_v"]) * x @ w["decoder"]).sum(1)))

    def both(function):
        return jax.jit(jax.value_and_grad(lambda bias: jnp.sum(function(bias) * v)))(bias)

    assert_close(both(lambda bias: layer.apply({"params": w}, v, bias=bias)[0]), both(reference), 1e-3)


def test_unshared_rounds_run_their_own_layers_in_order():
    encoder, variables = made(share_weights=False, steps=2, use_cls_token=False)
    after = [encoder.apply(variables, IMAGES, Mode(Rollout.of(steps))).patches.reshape(2, 9, 8) for steps in range(3)]
    for index in range(2):
        own = {"params": variables["params"][f"layers_{index}"]}
        assert_close(after[index + 1], bdh.BDHLayer(n_embd=8, n_head=1, attention="row_l1").apply(own, after[index])[0])


def test_the_transformer_block_is_flaxs_attention_and_an_mlp():
    block, rng = TransformerBlock(2, 16, 0.0, "float32"), np.random.default_rng(0)
    v, call = rng.standard_normal((2, 5, 8), np.float32), {"train": False, "rows": None, "bias": None}
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), v, **call))["params"]
    params = jax.tree.map(lambda leaf: 0.3 * rng.standard_normal(leaf.shape, np.float32), shapes)

    def dense(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    query, key, value = (each.reshape(2, 5, 2, 4) for each in np.split(dense("qkv", normed(v)), 3, -1))
    middle = v + dense("out", nn.dot_product_attention(query, key, value).reshape(2, 5, 8))
    expected = middle + dense("down", nn.gelu(dense("up", normed(middle))))
    assert_close(block.apply({"params": params}, v, **call)[0], expected)

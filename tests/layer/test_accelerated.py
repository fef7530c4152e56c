"""The layer as it is traced for GPUs and TPUs, run on the CPU, against plain autodiff and the float64 recurrence."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer import chips
from bdh.layer.positions import SCHEMES
from tests.helpers import assert_close
from tests.layer.test_equivalence import (
    LENGTH,
    each_scheme,
    general_result,
    inputs,
    make,
    outputs_and_gradients,
    reference,
)

pytestmark = pytest.mark.thorough

ROOMY, CRAMPED = (chips.Chip("imagined", "gpu", "float32", memory) for memory in (10**10, 1))  # the second recomputes
FLAGS = {"mask": np.random.default_rng(0).random((2, LENGTH)) < 0.8, "reset": np.eye(2, LENGTH, 10, bool)}


def accelerated(model, *arguments, chip=ROOMY, **options):
    return outputs_and_gradients(bdh.BDH(dataclasses.replace(model.config, chip=chip)), *arguments, **options)


def without_padding(result):
    gradients, (logits, state) = result
    return gradients, logits[FLAGS["mask"]], state


@each_scheme
def test_it_computes_the_recurrence_at_any_position(scheme):
    (variables, tokens), model = inputs(scheme), make(scheme, chip=ROOMY)
    late = model.initial_state(2)._replace(position=jnp.array([0, 2_000_000_000]))
    logits, state = jax.jit(model.apply)(variables, tokens, late)
    assert_close((logits[0], state.rho[0]), reference(model.config, variables, tokens[0]))
    assert_close(logits[1], reference(model.config, variables, tokens[1])[0])


@pytest.mark.parametrize(("scheme", "shifted"), [*((name, 0) for name in SCHEMES), ("rope_alibi", 1), ("pope", 2)])
def test_values_and_gradients_with_dropout_masks_resets_and_a_carried_state(scheme, shifted):
    expected = outputs_and_gradients(make(scheme, fused_kernels=False, shifted_heads=shifted), *inputs(scheme), **FLAGS)
    actual = accelerated(make(scheme, block_size=4, shifted_heads=shifted), *inputs(scheme), cuts=[8], **FLAGS)
    assert_close(without_padding(actual), without_padding(expected))


@pytest.mark.parametrize(("scheme", "chunk", "chip"), [("rope", None, ROOMY), ("rope_alibi", 2, CRAMPED)])
def test_one_chunk_or_many_and_recomputing_change_nothing(scheme, chunk, chip):
    assert_close(accelerated(make(scheme, block_size=chunk), *inputs(scheme), chip=chip), general_result(scheme))


@pytest.mark.parametrize(
    "changes",
    [{"detach_attention": True}, {"activation": "top_k", "top_k": 4}, {"detach_attention": True, "shifted_heads": 1}],
)
def test_other_parts(changes):
    expected = outputs_and_gradients(make("rope", fused_kernels=False, **changes), *inputs("rope"))
    assert_close(accelerated(make("rope", **changes), *inputs("rope")), expected)
    if "shifted_heads" in changes:
        assert_close(outputs_and_gradients(make("rope", **changes), *inputs("rope")), expected)


def test_shifted_keys_in_float16_on_a_mesh():
    (variables, tokens), options = jax.device_get(inputs("rope_alibi")), {"shifted_heads": 1}
    expected = outputs_and_gradients(make("rope_alibi", fused_kernels=False, **options), variables, tokens)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "neuron"))):
        actual = accelerated(make("rope_alibi", dtype="float16", **options), variables, tokens, cuts=[8])
    assert max(relative_errors(actual, expected)) < 0.05


@pytest.mark.parametrize(("scheme", "shape"), [("rope_alibi", (2, 2)), ("pope", (1, 3))])
def test_a_mesh_changes_nothing(scheme, shape):
    (variables, tokens), expected = jax.device_get(inputs(scheme)), general_result(scheme)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "neuron"))):
        actual = accelerated(make(scheme), variables, tokens, cuts=[8])
    assert not actual[1][1].rho.sharding.is_fully_replicated
    assert_close(actual, expected)


@pytest.mark.parametrize(("attention", "tokens"), [("row_l1", 5), ("row_l1", 40), ("softmax", 5)])
def test_bidirectional_attention(attention, tokens):
    v = np.random.default_rng(0).normal(size=(2, tokens, 8)).astype(np.float32)
    variables = jax.tree.map(
        lambda w: 15 * np.asarray(w), jax.jit(bdh.BDHLayer(n_embd=8, n_head=2).init)(jax.random.key(1), v)
    )

    def result(**options):
        layer, keys = (
            bdh.BDHLayer(
                n_embd=8,
                n_head=2,
                mlp_internal_dim_multiplier=4,
                n_layer=2,
                attention=attention,
                dropout=0.2,
                **options,
            ),
            {"dropout": jax.random.key(0)},
        )

        def loss(params, v):
            return jnp.sin(layer.apply({"params": params}, v, train=True, rngs=keys)[0]).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(variables["params"], v)

    expected = result(fused_kernels=False)
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "neuron"))):
        assert_close(result(chip=ROOMY), expected)
    assert max(relative_errors(result(dtype="float16"), expected)) < 0.05


def relative_errors(actual, expected):
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    return [float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.05)])
def test_sixteen_bits_stay_near(dtype, tolerance):
    actual = accelerated(make("rope_alibi", dtype=dtype), *inputs("rope_alibi"), cuts=[8])
    assert {leaf.dtype.name for leaf in jax.tree.leaves((actual[0], actual[1][0], actual[1][1].rho))} == {"float32"}
    assert 1e-4 < max(relative_errors(actual, general_result("rope_alibi"))) < tolerance


@pytest.mark.parametrize("fused", [True, False])
def test_float16_does_not_overflow_at_the_official_width(fused):
    """One head of the official shape, whose scores and ρ both lie far beyond float16's 65,504."""
    layers = [
        bdh.BDHLayer(
            n_embd=256, n_head=1, mlp_internal_dim_multiplier=32, block_size=8, dtype=dtype, fused_kernels=fused
        )
        for dtype in ("float32", "float16")
    ]
    rng = np.random.default_rng(0)
    v = rng.standard_normal((1, 16, 256), np.float32)
    variables = jax.jit(layers[0].init)(jax.random.key(0), v[:, :1])
    variables["params"]["encoder"] *= 40
    x = np.maximum(v[0] @ variables["params"]["encoder"][0], 0)
    assert (x @ x.T).min() > 65504
    state = layers[0].initial_state(1)._replace(position=jnp.array([10**6]))
    state = state._replace(rho=1e7 * rng.standard_normal(state.rho.shape, np.float32))

    def result(layer):
        def loss(params):
            output, after = layer.apply({**variables, "params": params}, v, state)
            return jnp.sin(output).sum(), (output, after.rho)

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    assert max(relative_errors(*map(result, layers[::-1]))) < 0.05


@pytest.mark.parametrize("chip", [ROOMY, CRAMPED])
def test_float16_gradients_survive_a_loop_without_loss_scaling(chip):
    variables, tokens = inputs("rope")

    def gradients(dtype):
        return jax.jit(
            jax.grad(lambda v: 1e-9 * jnp.sin(make("rope", dtype=dtype, chip=chip).apply(v, tokens)[0]).sum())
        )(variables)

    half = gradients("float16")["params"]
    assert max(relative_errors(half, gradients("float32")["params"])) < 0.05


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [("gpu", "7.5", "float16"), ("gpu", "8.0", "bfloat16"), ("gpu", "12.0", "bfloat16"), ("tpu", "", "bfloat16")],
)
def test_auto_is_float16_on_a_gpu_without_bfloat16(platform, capability, dtype):
    facts = {"platform": platform, "compute_capability": capability, "device_kind": "some"}
    device = types.SimpleNamespace(**facts, memory_stats=lambda: {"bytes_limit": 5})
    assert chips.chip_of(device) == ("some", platform, dtype, 5)

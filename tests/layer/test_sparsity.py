"""The penalty on y, and the primed and sharp blocks, against NumPy."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh.layer.chips import Chip
from experiments.sharp import Sharp
from tests.helpers import assert_close, tiny
from tests.layer.test_block import SLOPES, made, stock_round, stock_update
from tests.layer.test_parts import TOKENS
from tests.numpy_bdh import forward, layer_norm


def penalty(model, variables, params=None, **options):
    variables = {**variables, "params": params or variables["params"]}
    return bdh.added_losses(model.apply(variables, TOKENS, train=True, mutable="losses", **options)[1])["sparsity"]


def written_out(params, length=None):
    weights = jax.tree.map(np.float64, {**params["layer"], "embed": params["embed"], "lm_head": params["lm_head"]})
    y = np.stack([forward([weights], row[:length], n_layer=2, slopes=SLOPES).y for row in TOKENS])
    return 0.5 * np.mean(y / np.maximum(y + np.sqrt((y**2).mean(-1, keepdims=True)) / 2, 1e-300))


@pytest.mark.parametrize(
    "options", [{}, {"chip": Chip("gpu", "gpu", "float32", 1)}, {"block": bdh.Block}], ids=["cpu", "recomputed", "own"]
)
def test_the_penalty_and_its_gradient_are_the_formulas(options):
    model, variables = made(sparsity_penalty=0.5, **options)
    params, mask = variables["params"], np.broadcast_to(np.arange(TOKENS.shape[1]) < 9, TOKENS.shape)
    value, gradient = jax.jit(jax.value_and_grad(lambda own: penalty(model, variables, own, mask=mask)))(params)
    ahead, behind = (
        jax.tree.map(lambda w, g, s=s: np.float64(w) + s * np.sign(g), params, gradient) for s in (1e-8, -1e-8)
    )
    slope = (written_out(ahead, 9) - written_out(behind, 9)) / 2e-8
    assert value == pytest.approx(written_out(params, 9), rel=1e-4)
    assert sum(abs(leaf).sum() for leaf in jax.tree.leaves(gradient)) == pytest.approx(slope, rel=1e-3)


def test_scaling_y_does_not_change_the_penalty():
    model, variables = made(sparsity_penalty=0.5, n_layer=1)
    layer, by_head = variables["params"]["layer"], np.float32([1e-3, 50])[:, None, None]
    scaled = {**variables["params"], "layer": {**layer, "encoder_v": by_head * layer["encoder_v"]}}
    before, after = map(jax.jit(lambda params: penalty(model, variables, params)), (variables["params"], scaled))
    assert float(after) == pytest.approx(float(before), rel=1e-4)


@pytest.mark.thorough
def test_the_penalty_makes_y_sparse_on_any_mesh_and_stays_out_of_validation():
    def run(weight, data, neuron):
        changes = {"model.sparsity_penalty": weight, "runtime.mesh": {"data": data, "neuron": neuron}}
        return bdh.train(tiny(changes | {"training.max_iters": 30}), f"{weight}-{neuron}").metrics

    plain, sparse, sharded = run(0, 1, 1), run(3, 1, 1), run(3, 2, 2)
    assert max(sparse["valid"]["y_density"], sharded["valid"]["y_density"]) < 0.6 * plain["valid"]["y_density"]
    assert sparse["train"]["sparsity"] > 0 and "sparsity" not in {*sparse["valid"], *plain["train"]}
    whole, split = (json.loads(Path(f"3-{n}/metrics.jsonl").read_text().splitlines()[0]) for n in (1, 2))
    for name in ("loss", "sparsity", "grad_norm"):  # of the first step; later, rounding decides which neurons fire
        assert split[name] == pytest.approx(whole[name], rel=1e-5)


def test_a_block_that_hides_its_y_cannot_take_the_penalty():
    class Hiding(bdh.Block):
        def update(self, v, state, context):
            return v, state

    with pytest.raises(bdh.Error, match="sparsity_penalty needs a block"):
        penalty(*made(sparsity_penalty=0.5, block=Hiding))


@pytest.mark.parametrize("shared", [True, False])
def test_the_primed_block_gates_its_update_and_merges_the_rounds_logits(shared):
    model, variables = made(block=bdh.Primed, share_weights=shared)
    params = jax.tree.map(np.float64, variables["params"])
    v, logits = layer_norm(params["embed"][TOKENS[0]]), []
    for round in range(2):
        w = params["layer"].get(f"layer_{round}", params["layer"])
        v = stock_round(w, v, gate=2 / (1 + np.exp(-v @ w["gate"] - w["gate_bias"])))
        logits.append(v @ params["lm_head"])
    assert_close(jax.jit(model.apply)(variables, jnp.asarray(TOKENS))[0][0], np.tensordot(w["merge"], logits, 1))


@pytest.mark.parametrize(("power", "pre_norm"), [(2, True), (2, False), (1, True)])
def test_the_sharp_block_has_a_power_of_x_for_keys_and_norms_before_its_update(power, pre_norm):
    model, variables = made(block=Sharp, block_options={"power": power, "pre_norm": pre_norm})
    params = jax.tree.map(np.float64, variables["params"])
    v = layer_norm(params["embed"][TOKENS[0]])
    for _ in range(2):
        update = stock_update(params["layer"], layer_norm(v) if pre_norm else v, power=power)
        v = v + update if pre_norm else layer_norm(v + layer_norm(update))
    logits = (layer_norm(v) if pre_norm else v) @ params["lm_head"]
    first, state = jax.jit(model.apply)(variables, TOKENS[:, :5])
    assert_close(np.vstack([first[0], jax.jit(model.apply)(variables, TOKENS[:, 5:], state)[0][0]]), logits)

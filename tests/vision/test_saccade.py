import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import bdh
from bdh.runs.configs import compose
from bdh.vision.saccade import canvas
from bdh.vision.saccade.foveation import footprint, gaze_of
from bdh.vision.saccade.model import RecurrentAttention
from bdh.vision.saccade.objective import rewards
from bdh.vision.saccade.policy import draw_action_inputs, fixed_actions, gaussian_log_prob
from bdh.vision.saccade.task import SaccadeTask
from tests.helpers import TINY_VISION, assert_close

pytestmark = pytest.mark.thorough

SACCADE = {
    "type": "saccade",
    "num_glimpses": 2,
    "glimpse_size": 4,
    "glimpse_patch_size": 2,
    "pyramid_levels": 1,
    "inner_steps": 1,
    "detach_policy_from_recon": True,
    "gdpo": {"enabled": True, "group_size": 3},
}


def configured(**mode):
    return compose([TINY_VISION, {"mode": SACCADE}, {"mode": mode}])


@functools.cache
def weights():
    """Drawn on the host, which is quicker than compiling `init`."""
    task, rng = SaccadeTask(configured()), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: 0.3 * rng.standard_normal(leaf.shape, np.float32), jax.eval_shape(task.init, jax.random.key(0))
    )
    return variables


def policy_gradient(**mode):
    task = SaccadeTask(configured(**mode))
    batch, context = (
        task.train_data()[:4].batch(4)[0],
        bdh.Context(jnp.array(0), jax.random.key(0), True, jnp.arange(4)),
    )

    def gradient(params):
        return jax.grad(lambda params: task.loss({"params": params}, batch, context).loss)(params)["encoder"][
            "saccade"
        ]["policy"]

    return float(np.abs(jax.jit(gradient)(weights()["params"])["move"]["kernel"]).max())


def test_the_action_is_scored_detached_so_the_policy_has_a_gradient():
    by_mean = jax.grad(lambda mean: gaussian_log_prob(mean + 0.5 * 0.3, mean, np.log(0.5)))(0.2)
    assert by_mean == pytest.approx(0.3 / 0.5)
    assert policy_gradient() > 1e-3


def test_a_detached_gaze_has_no_signal_but_gdpo_and_an_attached_one_has_the_samplers():
    assert policy_gradient(gdpo={"policy_weight": 0}) == 0
    assert policy_gradient(gdpo={"enabled": False}, detach_policy_from_recon=False) > 1e-6


def test_a_group_holds_rollouts_of_one_image():
    config, shades = configured(), np.float32([-1, 0, 2, 5])
    images = np.broadcast_to(shades[:, None, None, None], (4, 16, 16, 3))
    action_inputs = draw_action_inputs(
        config, jax.random.split(jax.random.key(0), 4), group_size=3, glimpses=2, explore=True
    )
    trajectory, _ = jax.jit(RecurrentAttention(config).apply)(
        {"params": weights()["params"]["encoder"]}, images, action_inputs
    )
    seen = np.asarray(trajectory.glimpses).reshape(2, 4, 3, -1)
    np.testing.assert_allclose(seen, np.broadcast_to(shades[:, None, None], seen.shape), atol=1e-5)
    assert len(np.unique(trajectory.actions[0, :, 0, 0])) == 12


def test_the_easy_reward_is_never_negative_so_the_gate_never_rewards_failure():
    error = np.float32([[100.1, 100.2, 100.3, 100.4]])
    hard, easy = rewards(200 - error, error, 10)
    np.testing.assert_allclose(easy, [[3, 2, 1, 0]], atol=1e-3)
    only_easy = bdh.gdpo_advantages(hard, easy, bdh.GDPOConfig(group_size=4, hard_weight=0))[0]
    assert only_easy[0] > only_easy[1] + 0.5 > only_easy[2] + 1
    assert only_easy[2] == only_easy[3] < 0


@pytest.mark.parametrize("warp", ["warped", "patched"])
def test_the_canvas_puts_samples_where_they_were_taken(warp):
    ramps = np.stack(np.meshgrid(*[(np.arange(32) + 0.5) / 32] * 2), -1).astype(np.float32)

    @jax.jit
    def written():
        gaze = gaze_of(jnp.array([0.3, 0.65, 0.1]), 2.0)
        colours = bdh.glimpse(bdh.build_pyramid(ramps, 1), *gaze, size=12, warp=warp)
        places, spacing = footprint(gaze, size=12, warp=warp, side=32, levels=1)
        values = jnp.concatenate([colours, jnp.ones((12, 12, 1))], -1)
        samples = canvas.Samples(values, places, jnp.stack([spacing, spacing]))
        return canvas.write(jax.tree.map(lambda leaf: leaf[None, None, None], samples), 32)[0]

    memory = np.asarray(written())
    np.testing.assert_allclose(
        (memory[:2, 19:23, 8:12] / memory[2, 19:23, 8:12]).transpose(1, 2, 0), ramps[19:23, 8:12], atol=0.01
    )
    assert memory[2, :8].max() < 1e-6


@pytest.mark.parametrize(("glimpses", "eyes"), [(1, 1), (2, 1), (4, 1), (3, 2)])
def test_the_fixed_gaze_is_centred_and_never_repeats(glimpses, eyes):
    actions = fixed_actions(glimpses, eyes).reshape(-1, 3)
    np.testing.assert_allclose(actions[:, :2].mean(0), 0.5)
    assert len(np.unique(actions, axis=0)) == glimpses * eyes


@pytest.mark.slow
def test_a_run_with_every_option_replays_its_rollouts_and_draws_the_gaze():
    mode = {
        "num_eyes": 2,
        "classify_weight": 1,
        "classify_reward_weight": 0.1,
        "lejepa_weight": 0.1,
        "sigreg_directions": 4,
    }
    mode |= {"policy_updates": 2, "backprop_glimpses": 1, "gdpo.policy_clip_range": 0.01}
    config = bdh.load_config(TINY_VISION, {"mode": SACCADE}, {"mode": mode, "training.max_iters": 4})
    run = bdh.train(config, "run")
    first, second, third, _ = (record for record in run.history if record["split"] == "train")
    assert first["ratio_clip_rate"] == third["ratio_clip_rate"] == 0 < second["ratio_clip_rate"]
    assert first["advantage_size"] == second["advantage_size"] != third["advantage_size"]
    assert first["log_prob"] != second["log_prob"]
    assert {
        "hard_reward",
        "easy_reward",
        "reward_correlation",
        "gate_pass_rate",
        "advantage_spread",
        "entropy",
        "action_clamp_rate",
        "sigreg",
    } < set(first)
    valid = run.metrics["valid"]
    assert valid["psnr"] == valid["psnr_after_2"] != valid["psnr_after_1"]
    with Image.open(Path("run/samples/gaze-0000004.gif")) as animation:
        assert animation.n_frames == 2
    model, images = bdh.load("run"), np.random.default_rng(0).random((2, 16, 16, 3))
    assert_close(model.embed(images[::-1]), model.embed(images)[::-1])
    assert model.embed(images).shape == (2, 8)


def test_an_anchored_gaze_starts_on_the_fixed_one():
    config, images = configured(anchored_gaze=True), jnp.ones((1, 16, 16, 3))
    action_inputs = draw_action_inputs(
        config, jax.random.split(jax.random.key(0), 1), group_size=1, glimpses=2, explore=False
    )
    (trajectory, _), _ = jax.jit(RecurrentAttention(config).init_with_output)(jax.random.key(0), images, action_inputs)
    np.testing.assert_allclose(trajectory.actions[:, 0], fixed_actions(2, 1), atol=0.01)

"""burn_dragon's vision files. These are small ones of our own, in its keys."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdh
from bdh import logs
from bdh.runs.configs import compose
from bdh.runs.kinds import KINDS
from bdh.vision import augment
from bdh.vision.saccade.cross_view import CrossView
from bdh.vision.saccade.embedding import polar_code
from tests.helpers import TINY_SACCADE, assert_close
from tests.vision.test_classify import write_photos

BASE = """
dataset = { imagenet_root = "photos", prefetch_workers = 3 }
training = { batch_size = 6, epochs = 2, rollout_min_steps = 1, rollout_max_steps = 2 }
optimizer = { learning_rate = 0.01, weight_decay = 0, lr_schedule = { type = "cosine", min_lr = 0.001 } }
vision = { image_size = 8, patch_size = 4, embed_dim = 8, steps = 2, n_head = 1, dropout = 0 }
augment = { image_size = 8, resize_short = 8, min_aspect_ratio = 0.5, max_aspect_ratio = 2.0 }
mode = { type = "distill", loss.rel_weight = 0.5, teacher = { type = "features", val_cls_path = "f/val_cls.bin" } }
"""
EYES = """
training = { batch_repeats = 2, rollout_min_steps = 2, rollout_max_steps = 17, max_iters = 5 }
vision = { num_eyes = 2, cls_sync_alpha = 0.5, cross_eye_steps = 1, latent_activation = "gelu", mhc.enabled = true }
[mode]
type = "saccade"
traj_update_alpha = 0.5
mip_levels = 2
pyramid_feature_dim = 6
cross_view = { enabled = true, min_overlap = 0.6 }
loss = { lejepa.enabled = false, recon = { weight = 1.0, mask_ratio = 0.5, hidden_dim = 8 } }
policy = { info_reward.enabled = false, gdpo = { enabled = true, group_size = 2, hard_gate.type = "percentile" } }
"""
COPY = """
dataset.val_dir = "train"
vision = { patch_embed_mode = "identity", embed_dim = 48, use_cls_token = false, mlp_internal_dim_multiplier = 1 }
augment = { normalize_mean = [0.0, 0.0, 0.0], normalize_std = [1.0, 1.0, 1.0], color_jitter_prob = 0.0 }
[mode]
type = "mae"
loss.recon = { mask_ratio = 0.0, hidden_dim = 0, loss_on_all_patches = true }
"""
ONE_DEVICE = {"runtime.mesh": {"data": 1, "neuron": 1}}


def files(*texts):
    logs._said.clear()
    paths = ["vision/base.toml", *(f"vision/own/{index}.toml" for index in range(len(texts)))]
    Path("vision/own").mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, [BASE, *texts], strict=True):
        Path(path).write_text(text)
    return paths


def test_they_mean_plain_adamw_and_their_epochs_outrank_a_later_files_steps():
    layers = files("training.max_iters = 3")
    config = compose(layers)
    optimizer, schedule = config.optimizer, config.optimizer.lr_schedule
    assert (optimizer.type, optimizer.b2, optimizer.grad_clip_norm) == ("adamw", 0.999, None)
    assert (schedule.type, schedule.warmup_steps, schedule.min_lr) == ("cosine", None, 0.001)
    assert (config.training.epochs, config.seed, config.augment.max_aspect) == (2, 1337, 2)
    assert (config.mode.teacher.features_dir, config.dataset.path) == ("f", "photos")
    flags = compose([*layers, {"training.max_iters": 3, "dataset.imagenet_root": "other"}])
    assert (flags.training.epochs, flags.dataset.path) == (None, "other")


def test_a_saccade_files_steps_are_glimpses_and_mhc_is_a_warning(capsys):
    layers = files(EYES)
    mode = compose(layers).mode
    assert (mode.min_glimpses, mode.num_glimpses, mode.glimpse_size, mode.glimpse_grid) == (2, 17, 4, 1)
    assert (mode.memory, mode.num_eyes, mode.gdpo.hard_weight, mode.loss.rel_weight) == ("features", 2, 0, 0)
    notice, warning, *unused = capsys.readouterr().err.splitlines()
    assert all(" is ignored: " in line for line in unused)
    assert notice.endswith("mean nothing here: augment.image_size, dataset.prefetch_workers")
    assert warning.startswith("warning: burn_dragon's vision.mhc")
    assert compose(layers[1:]) == compose(layers)  # the base is found


def test_gradients_are_cut_in_a_rollout_of_hundreds_of_rounds_unless_the_user_chooses(capsys):
    long = "training.rollout_max_steps = 64\nvision.cross_eye_steps = 8\nmode = {inner_steps = 3, tbptt.step_count = 0}"
    assert compose(files(EYES)).mode.backprop_glimpses == 0
    assert compose(files(EYES, long)).mode.backprop_glimpses == 2
    assert "through 704 rounds" in capsys.readouterr().err
    assert compose(files(EYES, long, "mode.tbptt.step_count = 5")).mode.backprop_glimpses == 5
    assert compose([*files(EYES, long), {"mode.backprop_glimpses": 0}]).mode.backprop_glimpses == 0


def test_its_views_count_only_without_global_and_local_ones():
    lejepa = "[mode]\ntype = 'lejepa'\nviews = 5\n"
    assert compose(files(lejepa)).mode.views == 5
    assert compose(files(lejepa + "global_views = 3")).mode.views == 3
    assert compose(files(lejepa + "local_views = 2")).mode.views == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vision.token_state_norm = false", "token_state_norm = False is not built"),
        ("vision.num_eyes = 3", "num_eyes = 3 is not built"),
        ("augment.min_aspect_ratio = 0.9", "must be 1 / augment.max_aspect_ratio"),
        ("augment.min_aspect_ratio = 'wide'", "of the wrong kind"),
        ("vision.embed_dims = 3", "did you mean vision.embed_dim"),
    ],
)
def test_what_cannot_keep_its_meaning_is_refused(text, message):
    with pytest.raises(bdh.Error, match=rf"0\.toml.*{message}"):
        compose(files(text))


@pytest.mark.thorough
def test_a_file_that_copies_its_input_learns_to():
    write_photos("photos/train", count=2)
    run = bdh.train(bdh.load_config(*files(COPY), ONE_DEVICE, {"training.max_iters": 40}), "run")
    assert run.metrics["valid"]["psnr"] > 18
    assert set(run.state.params["inpainter"]) == {"Dense_0", "mask"} and "stem" not in run.state.params["encoder"]


@pytest.mark.slow
def test_two_eyes_on_two_crops_train():
    write_photos("photos/train", count=2), write_photos("photos/val", count=1)
    run = bdh.train(bdh.load_config(*files(EYES), ONE_DEVICE, {"training.log_frequency": 1}), "run")
    assert run.metrics["valid"]["step"] == 2 and run.metrics["train"]["skipped"] == 0
    assert np.all(run.state.params["encoder"]["noise"] == 0)


@pytest.mark.thorough
def test_the_other_eyes_samples_land_where_the_target_has_their_colour():
    eyes = {"cross_view": True, "num_eyes": 2, "mask_ratio": 0.5, "cell_size": 4, "min_overlap": 0.5}
    config = compose([*TINY_SACCADE, {"mode": eyes, "augment": {"min_scale": 0.2, "max_scale": 0.3}}])
    steps = (np.arange(64) + 0.5) / 64
    image = jnp.stack([*np.meshgrid(steps, steps), np.zeros((64, 64))], -1)  # red is x and green is y

    @jax.jit
    def look(key):
        view = CrossView.of(key, image, jnp.ones(()), config, True)
        pixels, places, _ = view.glimpse(1, jnp.array([0.5, 0.5, 0.0]), config)
        return view, augment.denormalize(pixels, config.augment).mean((0, 1)), places.mean(1)

    for seed in range(6):
        view, colour, (x, y) = look(jax.random.key(seed))
        middles = (np.arange(16) + 0.5) / 16
        expected = np.interp(x, middles, view.image[0, :, 0]), np.interp(y, middles, view.image[:, 0, 1])
        assert np.allclose(colour[:2], expected, atol=0.005)
        assert np.prod(1 - np.abs(view.shifts[1])) >= 0.5
        assert np.ptp(view.eyes[0].image[view.hidden[..., 0]], 0).max() == 0


@pytest.mark.thorough
def test_batch_repeats_average_fresh_rollouts():
    def task(repeats):
        return KINDS["vision"].make_task(compose([*TINY_SACCADE, {"mode.batch_repeats": repeats}]), None)

    def loss(task, key):
        return task.loss(variables, batch, bdh.Context(jnp.array(0), key, True, jnp.arange(2))).loss

    once, key = task(1), jax.random.key(0)
    variables, batch = jax.jit(once.init)(key), once.train_data().batch(2)[0]
    singles = jax.jit(lambda: jax.lax.map(lambda key: loss(once, key), jax.random.split(key, 3)))()
    assert len(set(singles.tolist())) == 3
    assert_close(jax.jit(lambda: loss(task(3), key))(), singles.mean(), 1e-6)


def test_the_polar_code_has_the_angle_and_a_gradient_at_the_middle():
    code = polar_code(jnp.array([[[0.5, 1.0, 0.0]]])).reshape(3, 2, 4)
    assert np.allclose(code[:, :, 0], [[1, 0], [0, -1], [0, 1]], atol=1e-3)  # a quarter turn, at the rim
    assert np.isfinite(jax.grad(lambda actions: polar_code(actions).sum())(jnp.full((1, 1, 3), 0.5))).all()

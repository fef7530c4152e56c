"""Glimpses of pictures at their own resolution, `model.look`, and its drawings."""

import io
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from PIL import Image

import bdh
from bdh.cli import main
from bdh.runs.configs import compose
from bdh.training.loggers.files import encode
from bdh.vision import augment
from bdh.vision.data.decoding import OwnSize
from bdh.vision.saccade import drawing
from bdh.vision.saccade import task as saccade_task
from bdh.vision.saccade.objective import views_of
from bdh.vision.saccade.types import Look
from bdh.vision.saccade.views import WholeView, trilinear
from tests.helpers import DATA, TINY_SACCADE, assert_close

pytestmark = pytest.mark.thorough

RNG = np.random.default_rng(0)


def write_folder(*sizes):
    for index, (height, width) in enumerate(sizes):
        for split in ("train", "val"):
            path = Path("photos", split, ["$cat$", "dög"][index % 2], f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(255 * (np.indices((height, width)).sum(0) % 2).astype(np.uint8)).save(path)
            path.write_bytes(path.read_bytes() + split.encode())  # so that it is no copy
    return {"dataset": {"type": "image_folder", "path": "photos"}}


@pytest.mark.parametrize("shape", [(37, 90), (9, 1), (1, 1)])
def test_a_sample_lies_between_two_levels_of_the_mipmap(shape):
    pixels, (xs, ys) = RNG.integers(256, size=(*shape, 3), dtype=np.uint8), RNG.uniform(-0.1, 1.1, (2, 6))
    levels = [Image.fromarray(pixels)]
    for _ in range(3):
        levels.append(levels[-1].resize([max(side // 2, 1) for side in levels[-1].size], Image.Resampling.BILINEAR))

    def bilinear(image):
        places = np.meshgrid(ys * image.height - 0.5, xs * image.width - 0.5, indexing="ij")
        planes = np.moveaxis(np.asarray(image) / 255, -1, 0)
        return np.stack([scipy.ndimage.map_coordinates(plane, places, order=1, mode="nearest") for plane in planes], -1)

    inputs, sample = OwnSize(3).inputs(pixels, 9000), jax.jit(trilinear)
    for level, expected in {
        -1.0: bilinear(levels[0]),
        2.25: 0.75 * bilinear(levels[2]) + 0.25 * bilinear(levels[3]),
    }.items():
        assert_close(sample(inputs["mipmap"], inputs["size"], xs, ys, np.full((6, 6), level)), expected)


def test_a_glimpse_of_a_wide_crop_is_round_in_pixels_and_follows_the_flip():
    ramps = np.stack([*np.indices((100, 250))[::-1], np.zeros((100, 250))], -1).astype(np.uint8)  # x and y
    config = compose([*TINY_SACCADE, {"mode": {"warp": "patched", "fovea_radius_scale": 1.0}}])
    crop = augment.Crop(jnp.array([0.2, 0.1]), jnp.array([0.5, 0.8]), jnp.array(True))  # 50 × 200 pixels
    view = WholeView(*OwnSize(3).inputs(ramps).values(), crop)
    pixels, *_ = jax.jit(lambda view: view.glimpse(jnp.array([0.25, 0.5, 0.01 / 0.47]), config))(view)
    seen = 255 * augment.denormalize(
        pixels, augment.AugmentConfig()
    )  # a radius of 0.04 · 50 pixels, so a pixel a sample
    np.testing.assert_allclose(seen[0, :, 0], [176, 175, 174, 173], atol=0.01)
    np.testing.assert_allclose(seen[:, 0, 1], [43, 44, 45, 46], atol=0.01)


def test_training_sees_single_pixels_of_pictures_far_larger_than_image_size():
    folder = write_folder((60, 300), (90, 70))
    mode = {"warp": "patched", "glimpse_size": 4, "fovea_radius_scale": 0.2}

    def contrast(*sources):
        task = saccade_task.SaccadeTask(config := compose([*TINY_SACCADE, folder, {"mode": mode}, *sources]))
        context = bdh.Context(0, jax.random.key(0), True, jnp.arange(2))

        @jax.jit
        def glimpses(batch):
            views = views_of(config, task.prepare({}, batch, context), context)
            return jax.vmap(lambda view: view.glimpse(jnp.array([0.5, 0.5, 0.15]), config)[0])(views)

        return np.ptp(augment.denormalize(glimpses(task.train_data().batch(2)[0]), augment.AugmentConfig()), (1, 2, 3))

    assert contrast().min() > 0.25
    assert contrast({"dataset.max_cache_gb": 0}).tolist() == contrast().tolist()
    assert contrast({"mode.resolution": "resized"}).max() < 0.05
    assert contrast({"dataset.load_size": 16}).max() < 0.05


def test_a_batch_of_huge_pictures_is_refused_with_the_remedy():
    with pytest.raises(bdh.Error, match=r"2\.6 GB.*dataset.load_size"):
        saccade_task.SaccadeTask(compose([*TINY_SACCADE, write_folder((800, 800)), {"training.batch_size": 1024}]))


def test_look_takes_any_pictures_and_any_number_of_glimpses(_saccade_run):
    model, array = bdh.load(_saccade_run), RNG.integers(256, size=(40, 90, 3), dtype=np.uint8)
    Image.fromarray(array).save("photo.png")
    look = model.look(["photo.png", Image.fromarray(array), array / 255, np.zeros((300, 7), np.uint8)], glimpses=5)
    assert [part.shape for part in look] == [(4, 5, 2), (4, 5), (4, 5, 4, 4, 3), (4, 5, 6), (4, 5, 16, 16, 3), (4, 5)]
    assert model.classes == ["disc", "ring", "square", "triangle", "plus", "saltire"]
    for part, alone in zip(look, model.look(array), strict=True):  # neither company nor later glimpses matter
        assert_close(1.0 * part[:3, :2], 1.0 * alone.repeat(3, 0))
    for count in (0, 1.5, 10**6):
        with pytest.raises(bdh.Error, match="at least one glimpse and at most 1,024"):
            model.look(array, count)


def test_look_gives_the_accuracy_and_the_error_that_validation_reported(_saccade_run):
    images = saccade_task.SaccadeTask(compose(TINY_SACCADE)).valid_images
    pictures = [images.open(index) for index in range(len(images))]
    look, line = (
        bdh.load(_saccade_run).look(pictures),
        json.loads((_saccade_run / "metrics.jsonl").read_text().splitlines()[-1]),
    )
    error = np.square(look.reconstructions[:, -1] - np.stack(pictures) / 255).mean()
    assert line["accuracy"] == pytest.approx(np.mean(look.logits[:, -1].argmax(-1) == images.labels))
    assert line["psnr"] == pytest.approx(-10 * np.log10(error), abs=1e-3)


def test_a_released_run_looks_and_its_gaze_is_in_fractions_of_the_whole_picture():
    model, square = bdh.load(DATA / "format_1" / "saccade"), RNG.integers(256, size=(16, 16, 3), dtype=np.uint8)
    own, wide = model.look(square), model.look(np.pad(square, [(0, 0), (24, 24), (0, 0)]))
    assert_close(wide.logits, own.logits)
    assert_close(wide.centers, own.centers * [0.25, 1] + [0.375, 0])
    assert model.classes == ["0", "1"]


def test_the_command_draws_a_picture_or_an_animation(_saccade_run, capsys):
    Image.new("RGB", (300, 100), "red").save("my photo.jpg")
    for flags in ([], ["--output=out.GIF"]):
        assert main(["look", "my photo.jpg", f"--workdir={_saccade_run}", "--glimpses=5", *flags]) == 0
    with Image.open("my photo-gaze.png") as picture, Image.open("out.GIF") as animation:
        assert (animation.n_frames, animation.height, picture.width - animation.width) == (5, picture.height, 4 * 154)
        red = np.abs(np.asarray(picture)[:70].astype(int) - [254, 0, 0]).max(-1) < 3
        assert (red.any(1).sum(), red.any(0).sum()) == (50, 5 * 150)  # the photo keeps its shape
    shutil.copytree(DATA / "format_1" / "mae", "mae")
    for flags, cause in {
        ("my photo.jpg", "--workdir=mae"): "not a saccade run",
        ("my photo.jpg", "--workdir=mae", "--output=x.pdf"): "must end in .png",
        ("gone.jpg", f"--workdir={_saccade_run}"): "gone.jpg",
    }.items():
        assert main(["look", *flags]) == 2
        assert cause in capsys.readouterr().err


def test_a_long_animation_keeps_every_fixation_in_its_eyes_colour():
    rng, places = np.random.default_rng(0), (np.arange(24) % 6 + 0.5, np.arange(24) // 6 + 0.5)
    centers = np.stack(places, -1)[:, None] / 6
    look = Look(centers, np.zeros((24, 1)), rng.random((24, 1, 8, 8, 3)), None, None, np.ones(24, bool))
    columns = drawing.moments(Image.new("RGB", (60, 60)), (0, 0, 60, 60), look, ())
    _, data = encode(np.stack([drawing.sheet([column]) for column in columns]))
    with Image.open(io.BytesIO(data)) as animation:
        for frame in (0, 7, 23):
            animation.seek(frame)
            gaze = np.asarray(animation.convert("RGB"), int)[18:168, 112:262]
            below = gaze[(25 * places[1] + 4).astype(int), (25 * places[0]).astype(int)]  # each dot's number
            assert list(np.abs(below - [255, 210, 31]).max(-1) < 60) == list(np.arange(24) <= frame)


def test_metrics_by_glimpse_come_in_the_glimpses_order():
    means = dict.fromkeys(["loss", "pixel_mse_after_1", "pixel_mse_after_10", "pixel_mse_after_2"], 0.01)
    reported = saccade_task.SaccadeTask(compose(TINY_SACCADE)).summarize(means)
    assert list(reported) == ["loss", "psnr_after_1", "psnr_after_2", "psnr_after_10"]


@pytest.mark.slow
def test_two_eyes_train_on_photos_of_mixed_sizes_and_travel_as_one_file():
    mode = {"memory": "features", "num_eyes": 2, "min_glimpses": 1, "classify_reward_weight": 0.1, "policy_updates": 2}
    changes = {"mode": mode | {"gdpo": {"enabled": True, "group_size": 2}}, "runtime.mesh.data": 2}
    folder = write_folder((60, 300), (90, 70), (5, 5), (20, 20))
    run = bdh.train(bdh.load_config(*TINY_SACCADE, folder, changes, {"augment.color_jitter_prob": 0.5}), "run")
    assert all(np.isfinite(line["loss"]) for line in run.history)
    assert main(["export", "--workdir=run", "--format=native", "--output=model.safetensors"]) == 0
    model = bdh.load("model.safetensors")
    assert (model.classes, model.look("photos/val/dög/1.png").centers.shape) == (["$cat$", "dög"], (1, 2, 2, 2))
    assert bdh.evaluate("run")["loss"] == pytest.approx(run.metrics["valid"]["loss"])

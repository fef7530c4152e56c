"""Photos in cluttered scenes."""

from pathlib import Path

import numpy as np
from PIL import Image

from bdh.runs.configs import compose
from bdh.vision.saccade.task import SaccadeTask
from tests.helpers import TINY_SACCADE

SHADES = {"train": (10, 20, 30, 40), "val": (200, 210)}


def task():
    """Each photo is flat, and its class is the tens of its shade, odd or even."""
    for split, shades in SHADES.items():
        for shade in shades:
            path = Path("photos", split, str(shade // 10 % 2), f"{shade}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (50, 31), shade).save(path)
    dataset = {"type": "image_folder", "path": "photos", "scene": 36, "clutter": 9}
    return SaccadeTask(compose([*TINY_SACCADE, {"dataset": dataset}]))


def check(example, split):
    """The subject is the one whole square of 12 pixels."""
    scene = example["mipmap"][: 36 * 36, 0].reshape(example["size"])
    squares = np.lib.stride_tricks.sliding_window_view(scene, (12, 12)).reshape(-1, 144)
    [subject] = {int(each[0]) for each in squares if np.ptp(each) == 0} - {128}
    assert (scene.shape, (scene == subject).sum(), subject // 10 % 2) == ((36, 36), 144, example["label"])
    assert {128, subject} < set(scene.ravel().tolist()) <= {128, *SHADES[split]}
    return scene.tobytes()


def test_a_scene_has_one_whole_photo_on_nine_times_its_area_and_pieces_of_its_own_split():
    made = task()
    stream = made.train_stream(0, 2)
    assert len({check(stream[place], "train") for place in range(12)}) == 12
    assert [check(each, "val") for each in made.valid_data()] == [check(each, "val") for each in task().valid_data()]

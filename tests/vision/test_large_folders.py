import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bdh
from bdh.runs.configs import compose
from bdh.vision.data import decoding, images, sources
from tests.helpers import TINY_VISION, assert_identical
from tests.training.test_loop import Signal
from tests.vision.test_classify import write_photos


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(images, "MOST_SURVEYED_FILES", 20)
    folder = write_photos("photos/train")
    write_photos("photos/val", count=2)
    Path("photos/train/green/4.png").write_bytes(b"not a picture")
    return {"dataset": {**folder["dataset"], "path": "photos"}}


def opened(*layers):
    config = compose([TINY_VISION, *layers])
    return images.Images(sources.locate(config.dataset, 16).train, config.training_framing, config.dataset)


def test_nothing_is_decoded_before_it_is_read_and_a_bad_file_has_one_stand_in(large, monkeypatch, capsys):
    surveyed, read = opened(large, {"dataset.quick_start": False}), []
    monkeypatch.setattr(decoding, "to_rgb", lambda image: read.append(image) or image.convert("RGB"))
    split = opened(large)
    assert (len(split), len(surveyed), read) == (30, 29, [])
    assert_identical([split[index] for index in range(14)], [surveyed[index] for index in range(14)])
    stand_in = split[14]
    assert "4.png: not an image" in capsys.readouterr().err
    assert_identical(stand_in, opened(large)[int(stand_in["index"])])
    assert_identical(stand_in, opened(large)[14])


def test_its_fingerprint_survives_a_move_but_not_a_new_file(large):
    before = opened(large).fingerprint
    shutil.move("photos", "moved")
    assert opened(large, {"dataset.path": "moved"}).fingerprint == before
    shutil.copy("moved/train/red/0.png", "moved/train/red/new.png")
    assert opened(large, {"dataset.path": "moved"}).fingerprint != before


def test_at_their_own_size_there_is_room_for_the_largest(large):
    Image.new("RGB", (64, 32)).save("photos/train/red/9.png")
    split = opened(large, {"mode": {"type": "saccade", "memory": "synapses"}})
    assert split[0]["mipmap"].shape == split[29]["mipmap"].shape == (2048 + 512 + 128 + 32 + 8 + 2 + 1, 3)


@pytest.mark.thorough
def test_it_resumes_exactly(large):
    config = bdh.load_config(TINY_VISION, large, {"training": {"shown_images": 0, "eval_frequency": 3}})
    unbroken = bdh.train(config, "unbroken")
    with pytest.raises(KeyboardInterrupt):
        bdh.train(config, "broken", sinks=[Signal(3)])
    assert_identical(bdh.train(config, "broken").state, unbroken.state)


def test_a_reduced_jpeg_is_upright_and_gives_nearly_the_same_pixels():
    ramp = np.linspace(0, 255, 640)[None, :, None] * np.linspace(0, 1, 480)[:, None, None] * [1, 0.5, 0.2]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(ramp.astype(np.uint8)).save("photo.jpg", exif=exif)
    framing = decoding.Framing(24, 3, 28)
    whole, reduced = (decoding.read_image(Path("photo.jpg"), 10**6, side) for side in (None, framing.least_side))
    assert (whole.size, reduced.size) == ((480, 640), (60, 80))
    assert np.abs(framing.apply(whole).astype(int) - framing.apply(reduced)).max() <= 4

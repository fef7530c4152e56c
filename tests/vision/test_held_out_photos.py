"""A photo keeps its side of a split, and one that has trained never validates."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bdh
from bdh.training.lineage import Lineage
from bdh.training.run_folder import RunFolder
from bdh.vision.data import sources
from bdh.vision.data.config import ImagesConfig
from bdh.vision.encoder import EncoderConfig
from bdh.vision.teacher import TeacherConfig, open_features
from tests.helpers import TINY_VISION
from tests.vision.test_images import opened, save


def noise(folder, classes, numbers):
    for name in classes:
        for number in numbers:
            pixels = np.random.default_rng([ord(name), number]).integers(256, size=(8, 8, 3), dtype=np.uint8)
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder}/{name}/{number}.png")


def contents(path="data", **options):
    source = sources.locate(ImagesConfig(type="image_folder", path=path, **options), 8)
    return [{item.read_bytes() for item in listing.items} for listing in source[:2]]


def test_a_photo_and_its_copies_keep_one_side():
    noise("data", "ab", range(60))
    train, valid = contents()
    assert 4 <= len(valid) <= 24
    for file in list(Path("data").glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    Path("data/a").rename("data/z")
    assert contents() == [train, valid]
    noise("data", "bc", range(60, 90))
    assert all(before < after for before, after in zip((train, valid), contents("./data"), strict=True))


def test_a_copy_of_a_validation_photo_does_not_train():
    noise("data/train", "ab", range(5))
    noise("data/val", "ab", range(3, 7))
    train, valid = contents()
    assert (len(train), len(valid), train & valid) == (6, 8, set())
    assert len(contents(lineage=Lineage(rules=1))[0]) == 10


def test_features_are_matched_to_their_images():
    noise("data/train", "ab", range(2))
    save("data/val/a/0.png")
    Path("features").mkdir()
    np.zeros((4, EncoderConfig().projection_dim), np.float32).tofile("features/train_cls.bin")
    options = TeacherConfig(type="features", features_dir="features"), EncoderConfig(), "train"
    assert len(open_features(*options, opened()[0], patches=False)[0]) == 4
    Path("data/train/b").rename("data/train/B")
    with pytest.raises(bdh.Error, match="other train images, or in another order"):
        open_features(*options, opened()[0], patches=False)


@pytest.mark.thorough
def test_a_classifier_is_scored_on_all_new_photos_by_their_class_names():
    noise("data", "abc", range(10))
    changes = {"dataset": {"type": "image_folder", "path": "data", "max_records": None}, "training.max_iters": 2}
    config = bdh.load_config(TINY_VISION, changes, {"mode.type": "classify", "training.shown_images": 0})
    bdh.train(config, "run")
    train, valid = contents()

    noise("later", "bc", range(20, 24))
    lm, record = bdh.load("run"), bdh.evaluate("run", data="later")
    assert (record["scored"], list(record["confusion"])) == (8, ["b", "c"])
    files = sorted(Path("later").glob("*/*"))
    assert record["accuracy"] == np.mean(
        [
            name == file.parent.name
            for name, file in zip(np.array(lm.classes)[lm.predict(files).argmax(1)], files, strict=True)
        ]
    )
    noise("later", "z", range(2))
    with pytest.raises(bdh.Error, match="classes z, which the model lacks"):
        bdh.evaluate("run", data="later")

    noise("data", "a", range(10, 14))
    with pytest.raises(bdh.Error, match="have changed since the run"):
        bdh.evaluate("run")
    assert bdh.evaluate("run", sources=[{"dataset.path": "./data"}])["scored"] == len(valid) + 4
    lineage = RunFolder("run").lineage()
    assert not train & contents(lineage=lineage, train_split_ratio=0.1)[1]

"""Folders and photos as people have them, through `bdh data`."""

import re
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from bdh.cli import main
from bdh.vision.data import decoding
from tests.vision.test_images import GREY, PICTURE, PIXELS, save


def fill(folders, count=2):
    for folder in folders.split():
        for number in range(count):
            save(f"data/{folder}/{number}.png")


@pytest.fixture
def read(capsys):
    """For each split, its images as folder=class; and the messages."""

    def run(**options):
        options = {"type": "image_folder", "path": "data", "cache_dir": "cache", **options}
        command = ["data", "-c", "vision/base", *(f"--config.dataset.{key}={value}" for key, value in options.items())]
        splits, messages = [], ""
        for split in ("train", "valid"):
            main([*command, f"--show={split}"])
            out, messages = capsys.readouterr()
            rows = [line.split("\t") for line in out.splitlines()]
            splits.append(
                " ".join(f"{Path(path).parent.relative_to(Path('data').resolve())}={name}" for path, name in rows)
            )
        return *splits, messages

    return run


@pytest.mark.parametrize(
    ("folders", "options", "train", "valid", "message"),
    [
        ("w/train/a w/train/b w/val/a", {}, "w/train/a=a w/train/b=b", "w/val/a=a", ""),
        ("Training/a Training/b Testing/B", {"val_dir": "Testing"}, "Training/a=a Training/b=b", "Testing/B=b", ""),
        ("x_train/x/a x_train/x/b x_val/x/b", {}, "x_train/x/a=a x_train/x/b=b", "x_val/x/b=b", ""),
        ("train/a train/b dev/a test/b", {}, "train/a=a train/b=b", "dev/a=a", "Leaving out the test split"),
        ("train/a train/b val/a test/b", {"val_dir": "test"}, "train/a=a train/b=b", "test/b=b", ""),
        ("a b val/a test/b", {}, "a=a b=b", "val/a=a", "Leaving out the test split"),
        ("a b val/a", {"val_dir": "val"}, "a=a b=b", "val/a=a", ""),
        ("train/a train/b val/b", {"train_dir": "train"}, "train/a=a train/b=b", "val/b=b", ""),
        ("train/a train/b extra/a val/b", {}, "train/a=a train/b=b", "val/b=b", "warning: .*extra is not used"),
        ("train val", {}, "train=", "val=", ""),
        ("a/train a/val b/train b/val", {}, "a/train=a b/train=b", "a/val=a b/val=b", ""),
        ("p/a p/b q/a q/b", {}, "", "", "error: .*look like splits.*dataset.train_dir"),
        ("p/a p/b q/a q/b", {"train_dir": "q", "val_dir": "p"}, "q/a=a q/b=b", "p/a=a p/b=b", ""),
        ("a b", {"val_dir": "b"}, "", "", "error: .*overlap"),
    ],
)
def test_layouts(folders, options, train, valid, message, read):
    fill(folders, 1)
    *splits, messages = read(**options)
    assert splits == [train, valid]
    assert re.search(message, messages)


@pytest.mark.parametrize("names", ["bus car train", "bullet_train car test_tube", "invalid valid"])
def test_classes_may_be_named_as_splits_are(names, read):
    fill(names)
    assert read()[:2] == (" ".join(f"{name}={name}" for name in names.split()),) * 2


@pytest.mark.parametrize(
    ("folders", "expected", "message"),
    [
        ("train/a train/b val/unknown", "train/a=a train/b=b", "val has no labels"),
        ("train/a train/b test/a", "train/a=a train/b=b", "Leaving out the test split"),
        ("a b test", "a=a b=b", "Leaving out the test split"),
        ("a/train a/test b/train b/test", "a/train=a b/train=b", ""),
    ],
)
def test_without_a_labelled_validation_split_some_training_images_validate(folders, expected, message, read):
    fill(folders)
    *splits, messages = read()
    assert splits == [expected] * 2 and message in messages


@pytest.mark.parametrize("broken", range(3))
def test_each_side_of_a_drawn_split_has_a_readable_image(broken, read):
    fill("a", 3)
    Path(f"data/a/{broken}.png").write_text("torn")
    assert read()[:2] == ("a=a", "a=a")


def test_heic_photos_are_read_through_the_extra_and_else_named(read, monkeypatch):
    fill("a b")
    Path("data/c").mkdir()
    for name, quality in (("1.HEIC", 95), ("2.heic", 60)):
        pillow_heif.from_pillow(PICTURE).save(f"data/c/{name}", quality=quality)
    assert read()[:2] == ("a=a b=b c=c",) * 2
    assert (
        np.abs(np.asarray(decoding.read_image(Path("data/c/1.HEIC"), 10**6)) - PIXELS.astype(int))[8::16, 12::24].max()
        < 6
    )
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    monkeypatch.setattr(decoding, "extensions", decoding.extensions.__wrapped__)
    train, _, messages = read()
    assert train == "a=a b=b" and re.search(r"warning: .* no image in c.*\[heic\]", messages)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_deep_pixels_keep_their_differences(dtype):
    def pixels(values):
        return np.asarray(decoding.read_image(save("a.tif", Image.fromarray(values.astype(dtype))), 10**6))[..., 0]

    np.testing.assert_array_equal(pixels(GREY), GREY)
    np.testing.assert_array_equal(pixels(np.array([[-1000, -490, 1550]])), [[0, 51, 255]])
    np.testing.assert_array_equal(pixels(np.array([[0, 200_000, 1_000_000]])), [[0, 51, 255]])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_in_spite_of_a_malformed_tag(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "72"
    with Image.open(save("good.png", exif=exif)) as good:
        expected = np.asarray(ImageOps.exif_transpose(good))
    malformed = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")  # a resolution that is text
    assert malformed != exif.tobytes()
    np.testing.assert_array_equal(decoding.read_image(save("bad.png", exif=malformed), 10**6), expected)


def test_a_png_may_have_large_notes():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 2_000_000, zip=True)
    for options in ({"pnginfo": notes}, {"icc_profile": bytes(2_000_000)}):
        np.testing.assert_array_equal(decoding.read_image(save("a.png", **options), 10**6), PIXELS)


def test_the_summary_counts_each_class(capsys):
    fill("cat", 10)
    fill("dog", 4)
    assert main(["data", "-c", "vision/base", "--config.dataset.type=image_folder", "--config.dataset.path=data"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    found = re.match(
        r"train (.*) images classes cat (.*), dog (.*) valid (.*) images classes cat (.*), dog (.*?) ", words
    )
    assert np.array(found.groups(), int).reshape(2, 3).sum(0).tolist() == [14, 10, 4]


def test_a_folder_that_is_named_for_both_splits_is_split(read):
    fill("train/a train/b", 10)
    both = read(train_dir="train", val_dir="train")[:2]
    assert both == read(train_dir="train")[:2] and len(both[0].split()) > len(both[1].split()) > 0

import io
from pathlib import Path

import numpy as np
import pytest

import bdh
from bdh.runs.configs import compose
from bdh.vision.saccade.task import SaccadeTask
from tests.helpers import serving


def write_digits(file="mnist.npz", **changes):
    """Each digit is a flat square, whose shade is its number: 1 to 24 in training, and from 31 in the test set."""
    shades = {"train": np.arange(1, 25, dtype=np.uint8), "test": np.arange(31, 36, dtype=np.uint8)}
    arrays = {f"x_{name}": np.tile(each[:, None, None], (1, 28, 28)) for name, each in shades.items()}
    np.savez(file, **arrays | {f"y_{name}": each % 10 for name, each in shades.items()} | changes)


def task(**dataset):
    return SaccadeTask(compose(["vision/cluttered_mnist", {"dataset": {"path": "mnist.npz", **dataset}}]))


def picture(example):
    return example["mipmap"][: example["size"].prod()].reshape(example["size"]).astype(int)


def test_a_picture_is_one_whole_digit_and_four_pieces_of_others():
    write_digits()
    for clean, example in zip(task(clutter=0).valid_data(), task().valid_data(), strict=True):
        digit, pieces = picture(clean), picture(example) - picture(clean)
        assert (digit.shape, np.count_nonzero(digit), digit.max() % 10) == ((60, 60), 28 * 28, example["label"])
        assert pieces.min() == 0 and pieces.sum() == 4 * 8 * 8 * ({23, 24} - {digit.max()}).pop()
    assert picture(task(side=100).valid_data()[0]).shape == (100, 100)


def test_training_pictures_are_made_afresh_and_no_digit_is_in_two_splits():
    write_digits()
    stream, again, other = (task(clutter=0).train_stream(seed, 2) for seed in (0, 0, 1))
    pictures = [picture(stream[place]) for place in range(66)]
    assert sorted(each.max() for each in pictures) == sorted(3 * list(range(1, 23)))
    assert len({each.tobytes() for each in pictures}) == 66
    assert all(each.max() % 10 == stream[place]["label"] for place, each in enumerate(pictures))
    assert picture(again[40]).tobytes() == pictures[40].tobytes() != picture(other[40]).tobytes()
    for split, shades in {"held_out": [23, 24], "test": [31, 32, 33, 34, 35]}.items():
        assert sorted(picture(each).max() for each in task(clutter=0, validate_on=split).valid_data()) == shades


def test_a_sum_is_of_the_two_digits_that_the_picture_shows():
    write_digits()
    sums, pairs = task(type="digit_sums", side=100, clutter=0), set()
    stream = sums.train_stream(0, 2)
    for example in [*sums.valid_data(), *(stream[place] for place in range(66))]:
        shades, areas = np.unique(picture(example), return_counts=True)
        first, second = shades[areas >= 28 * 20][1:].tolist()  # their margins of 4 pixels may overlap
        assert example["label"] == first % 10 + second % 10
        pairs.add((first, second))
    assert len(pairs) > 40 and all((first > 22) == (second > 22) for first, second in pairs)
    assert list(sums.source.names) == [str(total) for total in range(19)]
    with pytest.raises(bdh.Error, match="at least 68"):
        task(type="digit_sums", side=60)


def test_the_file_is_downloaded_once_without_a_path():
    write_digits(data := io.BytesIO())
    with serving(lambda _: (200, {}, data.getvalue())) as url:
        assert len(task(path=None, url=url, cache_dir="cache").train_images) == 22
    assert len(task(path=None, url=url, cache_dir="cache").valid_images) == 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": np.zeros((24, 784), np.uint8)}, r"uint8 \(24, 784\)"),
        ({"y_train": np.arange(24)}, "as many digits"),
    ],
)
def test_another_file_is_refused(changes, cause):
    write_digits(**changes)
    with pytest.raises(bdh.Error, match=cause):
        task()
    Path("mnist.npz").write_text("<html>")
    with pytest.raises(bdh.Error, match=r"is not an mnist\.npz"):
        task()

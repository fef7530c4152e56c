import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bdh
from bdh.vision.data import sources
from bdh.vision.data.config import ImagesConfig
from bdh.vision.data.decoding import Framing, read_image
from bdh.vision.data.images import Images
from tests.helpers import serving

QUARTERS = np.uint8([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [120, 120, 120]]])
PIXELS = QUARTERS.repeat(16, 0).repeat(24, 1)
PICTURE = Image.fromarray(PIXELS)
GREY = np.asarray(PICTURE.convert("L"))


def save(name, image=PICTURE, format=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, format, **options)
    with open(name, "ab") as file:  # so that it is no copy of another
        file.write(str(name).encode())
    return Path(name)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    return save("a.jpg", PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif, quality=95)


def veiled():
    alpha = np.where(np.arange(48) < 24, 255, 0).astype(np.uint8)[None, :, None].repeat(32, 0)
    return save("a.png", Image.fromarray(np.concatenate([PIXELS, alpha], -1)))


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda: save("a.png", PICTURE.convert("L")), GREY[..., None]),
        (lambda: save("a.jpg", PICTURE.convert("CMYK"), quality=95), PIXELS),
        (lambda: save("a.gif", PICTURE.quantize(4)), PIXELS),
        (veiled, np.where(np.arange(48)[:, None] < 24, PIXELS, 255)),
        (lambda: save("a.png", Image.fromarray(GREY.astype(np.uint16) * 257)), GREY[..., None]),
        (lambda: save("a.tif", Image.fromarray(GREY / np.float32(255))), GREY[..., None]),
        (turned, PIXELS),
        (lambda: save("a.webp", lossless=True), PIXELS),
        (lambda: save("a.JPEG", format="PNG"), PIXELS),
    ],
    ids=["grey", "cmyk", "palette", "rgba", "16-bit", "float", "exif", "webp", "misnamed"],
)
def test_images_as_people_have_them_give_the_right_pixels(write, expected):
    pixels = np.asarray(read_image(write(), 10**6)).astype(int)
    assert pixels.shape == (32, 48, 3)
    assert np.abs(pixels - expected)[8::16, 12::24].max() <= 3


def test_framing_crops_the_centre_or_keeps_all():
    np.testing.assert_array_equal(Framing(16, 3, 32).apply(PICTURE), PIXELS[8:24, 16:32])
    np.testing.assert_array_equal(Framing(16, 1).apply(PICTURE)[2::11, 2::11, 0], GREY[::31, ::47])


def opened(path="data", **options):
    config = ImagesConfig(**{"type": "image_folder", "path": path, "cache_dir": "cache", **options})
    source = sources.locate(config, 8)
    return Images(source.train, Framing(8, 3), config), Images(source.val, Framing(8, 3, 8), config), source.classes


@pytest.mark.parametrize("max_cache_gb", [1, 0], ids=["cached", "too large to cache"])
def test_a_messy_folder(max_cache_gb, capsys):
    save("data/train/caf\u00e9 noir/Un été.PNG", PICTURE.resize((10, 40)))
    save("data/train/caf\u00e9 noir/.ipynb_checkpoints/copy.png")
    save("data/train/.ipynb_checkpoints/copy.png")
    whole = save("data/train/dog/b.JPG").read_bytes().removesuffix(b"data/train/dog/b.JPG")
    save("data/Val/cafe\u0301 noir/c.webp")
    for name in ["dog/a torn.jpg", "dog/._b.jpg", "dog/Thumbs.db", ".DS_Store", "dog/notes.txt"]:
        Path("data/train", name).write_bytes(whole[:-40])
    Path("data/train/dog/empty.png").touch()
    for _ in range(2):  # the second time from the cache
        train, valid, classes = opened(max_cache_gb=max_cache_gb)
        assert (classes, train.labels.tolist(), valid.labels.tolist()) == (2, [0, 1], [0])
        assert [train[index]["aspect"] for index in range(2)] == [0.25, 1.5]
        np.testing.assert_allclose(train[1]["image"][1::5, 1::5], QUARTERS, atol=12)
        train.warn_of_skips("training")
        warnings = capsys.readouterr().err
        assert all(part in warnings for part in ["a torn.jpg", "empty.png: not an image", "Skipped 2 unreadable"])
    assert {file.stat().st_size > 0 for file in Path("cache").rglob("pixels.bin")} == {bool(max_cache_gb)}
    save("data/train/dog/a torn.jpg")
    assert len(opened(max_cache_gb=max_cache_gb)[0]) == 3


def test_unsplit_unlabelled_and_capped_folders():
    for number in range(30):
        save(f"data/{'ab'[number < 10]}/{number}.png", Image.new("L", (8, 8), number))
    train, valid, _ = opened()
    assert set(train.labels) == set(valid.labels) == {0, 1} and len(valid) < 10
    shades = [split[index]["image"][0, 0, 0] for split in (train, valid) for index in range(len(split))]
    assert sorted(shades) == list(range(30))
    assert np.bincount(opened(max_records=6)[0].labels).tolist() == [3, 3]
    train, valid, classes = opened("data/a")
    assert (len(train) + len(valid), classes) == (20, 0)


def test_mistakes_in_folders():
    with pytest.raises(bdh.Error, match="data is not a folder"):
        opened()
    Path("data/train/cat").mkdir(parents=True)
    with pytest.raises(bdh.Error, match="holds no images"):
        opened()
    save("data/train/cat/a.png")
    save("data/val/cat/a.png")
    with pytest.raises(bdh.Error, match=r"a.png has more than the limit of 1,000 pixels.*dataset.max_pixels"):
        opened(max_pixels=1000)
    save("data/val/lynx/a.png")
    with pytest.raises(bdh.Error, match="classes that training lacks: lynx"):
        opened()


@pytest.mark.parametrize(
    ("kind", "labels", "names"),
    [("cifar10", [7], ["data_batch_1", "test_batch"]), ("cifar100", [3, 77], ["train", "test"])],
)
def test_cifar_is_downloaded_and_read(kind, labels, names):
    image = QUARTERS.repeat(16, 0).repeat(16, 1)
    records, archive = 2 * (bytes(labels) + image.transpose(2, 0, 1).tobytes()), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as contents:
        for name in names:
            member = tarfile.TarInfo(f"binary/{name}.bin")
            member.size = len(records)
            contents.addfile(member, io.BytesIO(records))
    with serving(lambda path: (200, {}, archive.getvalue())) as url:
        config = ImagesConfig(type=kind, url=url, cache_dir="cache", validate_on="test")
        source = sources.locate(config, 32)
    assert source.train.labels.tolist() == source.val.labels.tolist() == [labels[-1]] * 2
    np.testing.assert_array_equal(source.train.open(1), image)
    held_out = sources.locate(ImagesConfig(type=kind, url=url, cache_dir="cache"), 32)
    assert sorted([*held_out.train.items, *held_out.val.items]) == [0, 1]  # of the training file
    next(Path("cache").rglob(f"{names[0]}.bin")).write_bytes(records[:-1])
    with pytest.raises(bdh.Error, match="not a whole number"):
        sources.locate(config, 32)


def test_shapes_are_repeatable_and_the_splits_differ():
    first, again = (sources.locate(ImagesConfig(max_records=12), 32) for _ in range(2))
    assert np.bincount(first.train.labels).tolist() == [2] * 6
    assert first.train.open(5).tobytes() == again.train.open(5).tobytes() != first.val.open(5).tobytes()

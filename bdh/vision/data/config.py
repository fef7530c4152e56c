"""The `dataset` table of a vision run."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from bdh.config import NON_NEGATIVE, POSITIVE, Check, Options, Unused, option
from bdh.errors import Error
from bdh.training.lineage import Lineage

_FOLDERS = ("image_folder", "imagenette")
DIGITS = ("cluttered_mnist", "digit_sums")
_NAMED = ("cifar10", "cifar100", "imagenette", *DIGITS)


@dataclasses.dataclass(frozen=True)
class ImagesConfig(Options):
    prefix = "dataset."

    type: Literal["shapes", "image_folder", "cifar10", "cifar100", "imagenette", "cluttered_mnist", "digit_sums"] = (
        option("shapes", "Where the images come from.")
    )
    path: str | None = option(
        None, "The folder, or mnist.npz; a named set is downloaded without one.", only=("image_folder", *_NAMED)
    )
    train_dir: str | None = option(None, "The subfolder that trains; found by its name by default.", only=_FOLDERS)
    val_dir: str | None = option(None, "The subfolder that validates, likewise.", only=_FOLDERS)
    url: str | None = option(None, "A mirror of the named set's archive.", only=_NAMED)
    short_side: int = option(
        320, "Of the archive that is downloaded.", Check(lambda x: x in (160, 320), "160 or 320"), only=("imagenette",)
    )
    quick_start: bool = option(
        False, "Decodes JPEGs at a reduced size where that suffices, and a large folder only as it is read."
    )
    cache_dir: str | None = option(None, "For downloads and pixels; $BDH_CACHE_DIR or ~/.cache/bdh by default.")
    max_records: int | None = option(None, "Caps each split, evenly across classes.", POSITIVE)
    train_split_ratio: float = option(
        0.9,
        "About this share of an unsplit folder trains.",
        Check(lambda x: 0 < x < 1, "in (0, 1)"),
        only=("image_folder",),
    )
    load_size: int | None = option(
        None,
        "The side at which training images wait to be cropped; augment.resize_short by default. "
        "At their own resolution, pictures with more than its square of pixels are shrunk to that.",
        POSITIVE,
    )
    max_pixels: int = option(80_000_000, "A larger image is an error.", POSITIVE)
    max_cache_gb: float = option(8.0, "A split whose pixels need more is decoded as it is read.", NON_NEGATIVE)
    object_size: float = option(
        0.6,
        "The shape's width as a share of the image's.",
        Check(lambda x: 0 < x <= 0.8, "in (0, 0.8]"),
        only=("shapes",),
    )
    scene: int | None = option(
        None,
        "If set, each photo is shrunk to a third of this side, and lies anywhere on a scene of this side.",
        Check(lambda x: 12 <= x <= 4096, "from 12 to 4,096"),
        only=_FOLDERS,
    )
    clutter: int = option(
        0, "Dull strokes, or pieces of other digits or photos.", NON_NEGATIVE, only=("shapes", *DIGITS, *_FOLDERS)
    )
    side: int = option(60, "Of the picture.", Check(lambda x: 28 <= x <= 4096, "from 28 to 4,096"), only=DIGITS)
    validate_on: Literal["held_out", "test"] = option(
        "held_out",
        "Some of the training images, which then never train; or the test split.",
        only=("cifar10", "cifar100", *DIGITS),
    )
    lineage: Lineage = dataclasses.field(default_factory=Lineage, compare=False)  # of the weights that it meets
    whole: bool = False  # whether it was given to be scored, so that all of it validates
    classes: tuple[str, ...] = ()  # a trained model's, whose numbers a folder's classes take

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        if self.type in _FOLDERS and not self.scene:
            yield "clutter", "dataset.scene is not set"

    def validate(self) -> None:
        if self.type == "digit_sums" and self.side < 68:
            raise Error(
                f"dataset.side must be at least 68, so that a second digit fits beside any first, not {self.side}"
            )
        if self.type == "image_folder" and not self.path:
            raise Error("dataset.path is required when dataset.type is image_folder")

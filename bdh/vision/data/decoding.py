"""Image files as people have them, to the pixels that a viewer would show."""

import contextlib
import functools
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageCms

from bdh.errors import Error, first_line

HEIC = {".heic", ".heif", ".hif"}
_EXTENSIONS = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}
_ORIENTATION = 0x0112
_UPRIGHT = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "HEIF")  # not EPS, which Pillow would execute

T = TypeVar("T")
Pixels = UInt8[np.ndarray, "H W C"]
Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels


class Unreadable(Error):
    """A file that is truncated, or no image at all."""


class TooLarge(Error):
    """More pixels than the limit."""


class Framing(NamedTuple):
    """How an image of any shape becomes size × size × channels.

    With `resize_short`, the short side is resized to that and the centre is cut out. Without it the
    whole image is squeezed in, and augmentation undoes the squeeze as it crops.
    """

    size: int
    channels: int
    resize_short: float | None = None

    @property
    def least_side(self) -> int:
        """From a picture whose sides are at least this long, the result is as good as from the whole."""
        return math.ceil(2 * (self.resize_short or self.size))

    def box(self, width: int, height: int) -> Box:
        if not self.resize_short:
            return (0, 0, width, height)
        side = min(width, height) * self.size / self.resize_short
        left, top = (width - side) / 2, (height - side) / 2
        if side == self.size:  # nothing to resize, so keep to whole pixels
            left, top = left // 1, top // 1
        return (left, top, left + side, top + side)

    def apply(self, image: Image.Image) -> Pixels:
        return _pixels(
            image.resize((self.size, self.size), Image.Resampling.BICUBIC, self.box(*image.size)), self.channels
        )

    def inputs(self, pixels: Pixels, room: int = 0) -> dict[str, np.ndarray]:
        return {"image": pixels}


class OwnSize(NamedTuple):
    """An image keeps its size and shape, unless it has more than `most_side`² pixels."""

    channels: int
    most_side: int | None = None

    def box(self, width: int, height: int) -> Box:
        return (0, 0, width, height)

    def shrunk(self, width: int, height: int) -> tuple[int, int]:
        scale = min((self.most_side or math.inf) / math.sqrt(width * height), 1)
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def apply(self, image: Image.Image) -> Pixels:
        return _pixels(image.resize(self.shrunk(*image.size), Image.Resampling.BICUBIC), self.channels)

    def inputs(self, pixels: Pixels, room: int = 0) -> dict[str, np.ndarray]:
        """A mipmap, padded to `room` texels: the image, then its halves down to one pixel, row by row."""
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        mipmap, start = np.zeros((max(room, mipmap_texels(*pixels.shape[:2])), pixels.shape[2]), np.uint8), 0
        for height, width in _halves(*pixels.shape[:2]):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
            mipmap[start : (start := start + height * width)] = np.asarray(image).reshape(height * width, -1)
        return {"mipmap": mipmap, "size": np.array(pixels.shape[:2], np.int32)}


def _halves(height: int, width: int) -> list[tuple[int, int]]:
    return [(max(height >> level, 1), max(width >> level, 1)) for level in range(max(height, width).bit_length())]


def mipmap_texels(height: int, width: int) -> int:
    return sum(map(math.prod, _halves(height, width)))


def _pixels(image: Image.Image, channels: int) -> Pixels:
    return np.asarray(image.convert("RGB" if channels == 3 else "L")).reshape(image.height, image.width, channels)


@functools.cache
def extensions() -> set[str]:
    """Of the files that can be read. The `heic` extra adds some."""
    try:
        import pi_heif
    except ImportError:
        return _EXTENSIONS
    pi_heif.register_heif_opener()
    return _EXTENSIONS | HEIC


def _without_notes(png: bytes) -> io.BytesIO:
    """Without text and profile chunks. Pillow refuses large ones, and its limit is the whole process's."""
    kept, at = [png[:8]], 8
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4])
        kept += [png[at:end]] * (png[at + 4 : at + 8] not in (b"tEXt", b"zTXt", b"iTXt", b"iCCP"))
        at = end
    return io.BytesIO(b"".join(kept))


def read_image(path: Path, max_pixels: int, least_side: int | None = None) -> Image.Image:
    """Decodes a file by its content, whatever its extension. A JPEG may come reduced, down to `least_side`."""

    def read(image: Image.Image) -> Image.Image:
        if image.width * image.height > max_pixels:
            raise TooLarge(
                f"{path} has more than the limit of {max_pixels:,} pixels; shrink or remove it, "
                "or raise dataset.max_pixels"
            )
        if least_side:
            image.draft(None, (least_side, least_side))
        return to_rgb(image)

    return _opened(path, read)


def read_size(path: Path) -> tuple[int, int]:
    """From the header alone."""
    try:
        return _opened(path, lambda image: image.size)
    except TooLarge as error:
        raise Unreadable(str(error)) from error


def _opened(path: Path, use: Callable[[Image.Image], T]) -> T:
    Image.init()
    if path.suffix.lower() in HEIC - extensions():
        raise Unreadable(f"{path}: HEIC photos need an extra, as in pip install '.[heic]'")

    def read(source: Path | io.BytesIO) -> T:
        with Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            return use(image)

    try:
        try:
            return read(path)
        except ValueError as error:
            if "MAX_TEXT" not in str(error):
                raise
            return read(_without_notes(path.read_bytes()))
    except Image.DecompressionBombError as error:
        raise TooLarge(f"{path} is too large ({first_line(error)}); shrink or remove it") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise Unreadable(f"{path}: {cause}") from error


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Deep pixels carry no scale. It is the usual one that holds them, or else their own range."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    for scale in (1, 255) if values.dtype.kind == "f" else (255, 65535):
        if -0.1 * scale * (scale == 1) <= low and high <= scale * (1.1 if scale == 1 else 1):
            low, high = 0, scale
            break
    shares = (np.nan_to_num(values.astype(np.float64), nan=low) - low) / (high - low or 1)
    return np.round(np.clip(shares, 0, 1) * 255).astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, 8 bits a channel, in sRGB, and over white where it is transparent."""
    image.load()
    profile = image.info.get("icc_profile")
    with contextlib.suppress(Exception):  # no orientation, or tags that cannot be read; viewers ignore those too
        image = image.transpose(_UPRIGHT[image.getexif()[_ORIENTATION]])
        image.info = {name: value for name, value in image.info.items() if name in ("icc_profile", "transparency")}
    if image.mode.startswith("I") or image.mode == "F":  # converting these would clip at 255
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = converted or image
        except ImageCms.PyCMSError:  # viewers also ignore a broken profile
            pass
    return image.convert("RGB")

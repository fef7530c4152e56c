"""Image files as people have them, to the pixels that a viewer would show."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from bdh.errors import Error, first_line

EXTENSIONS = {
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
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")  # not EPS, which Pillow would execute


class Unreadable(Error):
    """A file that is truncated, or no image at all."""


class Framing(NamedTuple):
    """How an image of any shape becomes size × size × channels.

    With `resize_short`, the short side is resized to that and the centre is cut out. Without it the
    whole image is squeezed in, and augmentation undoes the squeeze as it crops.
    """

    size: int
    channels: int
    resize_short: float | None = None

    def apply(self, image: Image.Image) -> np.ndarray:
        box = None
        if self.resize_short:
            side = min(image.size) * self.size / self.resize_short
            left, top = (image.width - side) / 2, (image.height - side) / 2
            if side == self.size:  # nothing to resize, so keep to whole pixels
                left, top = left // 1, top // 1
            box = (left, top, left + side, top + side)
        framed = image.resize((self.size, self.size), Image.Resampling.BICUBIC, box)
        return np.asarray(framed if self.channels == 3 else framed.convert("L")).reshape(self.size, self.size, -1)


def read_image(path: Path, max_pixels: int) -> Image.Image:
    """Decodes a file by its content, whatever its extension."""
    too_large = f"{path} has more than the limit of {max_pixels:,} pixels; shrink or remove it"
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > max_pixels:
                raise Error(f"{too_large}, or raise dataset.max_pixels")
            return to_rgb(image)
    except Image.DecompressionBombError as error:
        raise Error(f"{path} is too large ({first_line(error)}); shrink or remove it") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise Unreadable(f"{path}: {cause}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, 8 bits a channel, in sRGB, and over white where it is transparent."""
    image.load()
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # converting these would clip at 255
        full_scale = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.round(np.clip(np.asarray(image) / full_scale, 0, 1) * 255).astype(np.uint8))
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

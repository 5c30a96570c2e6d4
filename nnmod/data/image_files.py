"""Decoding image files to 8 bits, with the results of OpenCV."""

from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from optim.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

# An explicit list excludes the formats that Pillow passes to external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_PHOTOMETRIC_INTERPRETATION = 262
_TIFF_WHITE_IS_ZERO = 0


def decode_image(file: Path | IO[bytes], is_color: bool | None) -> np.ndarray:
    """The pixels of `read_image` as uint8 of shape (C, H, W), in Caffe's BGR order."""
    return np.atleast_3d(np.asarray(read_image(file, is_color))).transpose(2, 0, 1)[::-1]


def read_image(file: Path | IO[bytes], is_color: bool | None) -> Image:
    """The image in 8-bit RGB or grayscale, rotated by its EXIF orientation.

    If `is_color` is None, a grayscale image has one channel and any other image has three.
    """
    pillow = require("PIL.Image", extra="images")
    try:
        with pillow.open(file, formats=_FORMATS) as source:
            image = require("PIL.ImageOps", extra="images").exif_transpose(source)
            if image.mode == "F" or image.mode.startswith("I"):  # convert() would clip at 255
                image = pillow.fromarray(_reduce_to_8_bits(np.asarray(image), source))
    except pillow.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    if is_color is None:
        is_color = pillow.getmodebase(image.mode) != "L"
    return image.convert("RGB" if is_color else "L")


def _reduce_to_8_bits(pixels: np.ndarray, source: Image) -> np.ndarray:
    """The most significant 8 bits of a grayscale image with up to 16 unsigned bits per pixel."""
    # Pillow's 32-bit mode "I" holds a 16-bit PGM, but also a signed or 32-bit TIFF.
    if source.mode == "F" or (source.mode == "I" and source.format == "TIFF"):
        raise ValueError(
            f"expected unsigned pixels of at most 16 bits, got {pixels.dtype}; convert the image, "
            "or store the values in HDF5 (for Caffe, use HDF5Data)"
        )
    tiff_tags = getattr(source, "tag_v2", {})
    bit_depth = tiff_tags.get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
    reduced = (pixels >> (bit_depth - 8)).astype(np.uint8)
    is_inverted = tiff_tags.get(_TIFF_PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO
    return 255 - reduced if is_inverted else reduced

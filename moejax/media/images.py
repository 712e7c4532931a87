"""Images as people have them, to upright 8-bit RGB."""

from typing import Any, BinaryIO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from moejax.errors import MoejaxError

MOST_SOURCE_PIXELS = 1 << 27
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow has others, and one runs Ghostscript
_TOO_LARGE = f"over the limit of {MOST_SOURCE_PIXELS:,} pixels"


def require_size(height: int, width: int) -> None:
    if not height * width:
        raise MoejaxError("it has no pixels")
    if height * width > MOST_SOURCE_PIXELS:
        raise MoejaxError(f"it is {width:,} by {height:,}, {_TOO_LARGE}")


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip wider greys."""
    if image.mode[0] not in "IF":
        return image
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
        raise MoejaxError("its pixels are floats or have 32 bits, which leaves white unknown; save it with 8 or 16")
    levels = np.round(np.arange(0x10000) / 257).astype(np.uint8)
    return Image.fromarray(np.where(grey == image.info.get("transparency", -1), 255, levels[grey]))


def as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    require_size(image.height, image.width)
    image = _with_8_bits(ImageOps.exif_transpose(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(file: BinaryIO) -> Image.Image:
    Image.init()
    try:
        return as_rgb(Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]))
    except MoejaxError:
        raise
    except Image.DecompressionBombError:
        raise MoejaxError(f"it is {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise MoejaxError(f"it does not decode as any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has its own
        raise MoejaxError(f"it does not decode: {error}") from error


def resized(image: Any, size: tuple[int, int]) -> UInt8[np.ndarray, "height width 3"]:
    """From an image of Pillow's, or an array."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))

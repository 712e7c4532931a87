"""Images as people have them, to upright 8-bit RGB."""

from typing import Any, BinaryIO

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, UnidentifiedImageError

from moejax.errors import MoejaxError

MOST_SOURCE_PIXELS = 1 << 27
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow has others, and one runs Ghostscript
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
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


def _upright(image: Image.Image) -> Image.Image:
    """`exif_transpose` also rewrites the other tags, and fails on odd ones. A viewer ignores EXIF that is damaged."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return image
    return image if turn is None else image.transpose(turn)


def as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    require_size(image.height, image.width)
    image.load()  # which turns a TIFF, and takes its tag away
    image = _with_8_bits(_upright(image))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGB", image.size, "white")
    clear = image.convert("RGBA")
    white.paste(clear, mask=clear)
    return white


def read_image(given: BinaryIO | Image.Image) -> Image.Image:
    Image.init()
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        return as_rgb(given if isinstance(given, Image.Image) else Image.open(given, formats=formats))
    except MoejaxError:
        raise
    except Image.DecompressionBombError:
        raise MoejaxError(f"it is {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise MoejaxError(f"it does not decode as any of {', '.join(_FORMATS)}; convert others, such as HEIC") from None
    except Exception as error:  # each of Pillow's decoders has its own
        raise MoejaxError(f"it does not decode: {str(error) or 'its file may be closed'}") from error


def resized(image: Any, size: tuple[int, int]) -> UInt8[np.ndarray, "height width 3"]:
    """Resizes a Pillow image or an array."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))

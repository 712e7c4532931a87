"""A message's image, video or sound, however it is given, as what its encoder takes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO, TextIOBase
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Float64, UInt8

from moejax.errors import MoejaxError, require_extra, require_number
from moejax.media.config import VisionConfig
from moejax.media.patches import as_patches, frame_size, image_size, in_pairs, sampled_frames
from moejax.media.spectrogram import SAMPLING_RATE, WINDOW

Part = Mapping[str, Any]
_BYTES = (bytes, bytearray, memoryview)
_ARRAYS = {
    "image": "uint8 [height, width, 3]",
    "video": 'uint8 [frames, height, width, 3] with "fps"',
    "audio": 'float [samples] with "sampling_rate"',
}
_LOUDEST = 100  # far past any clipping, and short of what integers reach if they are not scaled
_BESIDE_ARRAYS = {"image": None, "video": "fps", "audio": "sampling_rate"}


class Pictures(NamedTuple):
    patches: UInt8[np.ndarray, "patches values"]
    grid: tuple[int, int, int]  # pairs of frames, rows and columns, in patches
    times: Float64[np.ndarray, " pairs"] | None = None  # of a video, in seconds
    seconds_per_pair: float = 0


def _array(kind: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError):
        array = np.zeros(0, object)
    if kind == "audio":
        fits = array.ndim == 1 and array.dtype.kind == "f"
    else:
        axes = 4 if kind == "video" else 3
        fits = array.dtype == np.uint8 and array.ndim == axes and array.shape[-1] == 3 and array.size > 0
    if not fits:
        found = f"{array.dtype} of shape {array.shape}" if array.dtype != object else f"{given!r:.60}"
        raise MoejaxError(f"it must be a path, a file's bytes or an array, {_ARRAYS[kind]}; not {found}")
    return array


@contextmanager
def _opened(part: Part, number: int) -> Iterator[Any]:
    """Gives an open file, or whatever else the part holds. Errors inside are blamed on the part."""
    kind = part["type"]
    given = part.get(kind)
    is_file = isinstance(given, (str, os.PathLike, *_BYTES))
    name = f"{kind} {number + 1}" + (f" ({os.fspath(given)!r:.200})" if isinstance(given, str | os.PathLike) else "")
    try:
        if spare := part.keys() - {"type", kind, None if is_file else _BESIDE_ARRAYS[kind]}:
            raise MoejaxError(
                f"the part has no use for {min(map(str, spare))!r:.60}. A path, bytes or an array goes under {kind!r}, "
                "only an array has a rate, and max_pixels and fps are keywords of the call"
            )
        if isinstance(given, str) and re.match(r"\w+://|data:", given):
            raise MoejaxError("no URL is fetched; give a path, or the file's bytes")
        if isinstance(given, TextIOBase):
            raise MoejaxError('its file is open as text; open it with "rb"')
        if isinstance(given, str | os.PathLike):
            if "\0" in (path := os.path.expanduser(given)):
                raise MoejaxError("a path has no NUL; give a file's content as bytes")
            with open(path, "rb") as file:
                yield file
        else:
            yield BytesIO(given) if isinstance(given, _BYTES) else given
    except (MoejaxError, OSError) as error:
        raise MoejaxError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def image_part(config: VisionConfig, part: Part, number: int, max_pixels: int | None) -> Pictures:
    require_extra("media", "PIL")
    from moejax.media import images

    with _opened(part, number) as given:
        decodes = hasattr(given, "read") or isinstance(given, images.Image.Image)
        image = images.read_image(given if decodes else images.Image.fromarray(_array("image", given)))
        size = image_size(config, (image.height, image.width), max_pixels)
        frame = images.resized(image, size)
    grid = 1, size[0] // config.patch_size, size[1] // config.patch_size
    return Pictures(as_patches(config, np.stack([frame, frame])), grid)


def video_part(config: VisionConfig, part: Part, number: int, max_pixels: int | None, fps: float) -> Pictures:
    require_extra("media", "PIL", "av")
    from moejax.media.images import resized
    from moejax.media.videos import Video, read_video

    with _opened(part, number) as given:
        if hasattr(given, "read"):
            video = read_video(given)
        else:
            array = _array("video", given)
            require_number('beside an array, "fps"', part.get("fps"), 1e-3, 1e4)
            video = Video(len(array), part["fps"], array.shape[1:3], lambda wanted: (array[at] for at in wanted))
        taken = sampled_frames(config, video.frame_count, video.rate, fps)
        pairs = in_pairs(taken)
        size = frame_size(config, (round(video.size[0]) or 1, round(video.size[1]) or 1), pairs.size, max_pixels)
        frames = np.stack([resized(frame, size) for frame in video.frames(pairs.ravel().tolist())])
    grid = len(pairs), size[0] // config.patch_size, size[1] // config.patch_size
    seconds_per_pair = pairs.shape[1] * video.frame_count / video.rate / len(taken)
    return Pictures(as_patches(config, frames), grid, (pairs / video.rate).mean(axis=1), seconds_per_pair)


def audio_part(part: Part, number: int) -> Float32[np.ndarray, " samples"]:
    require_extra("media", "av")
    from moejax.media.sounds import at_our_rate, read_sound, require_rate

    with _opened(part, number) as given:
        if hasattr(given, "read"):
            samples = read_sound(given)
        else:
            array = _array("audio", given)
            require_rate('beside an array, "sampling_rate"', part.get("sampling_rate"))
            samples = at_our_rate(array, int(part["sampling_rate"]))
        if len(samples) <= WINDOW // 2:
            raise MoejaxError(f"it must last more than {WINDOW / 2 / SAMPLING_RATE * 1000} ms")
        if not (peak := max(samples.max(), -samples.min())) <= _LOUDEST:
            raise MoejaxError(f"its samples belong between -1 and 1, and reach {peak:g}")
    return samples

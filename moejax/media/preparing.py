"""From a chat with images, videos and sounds to its `Inputs`."""

import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO, TextIOBase
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Float64, UInt8

from moejax.errors import ContextError, MoejaxError, require_extra, require_integer, require_number
from moejax.media.config import MOST_PIXELS, VisionConfig
from moejax.media.encoders import Encoders
from moejax.media.layout import FIELDS, Inputs
from moejax.media.patches import as_patches, frame_size, image_size, in_pairs, normalised, sampled_frames
from moejax.media.towers import HOP, SAMPLING_RATE, WINDOW, log_mel
from moejax.text import Message
from moejax.text.markers import KINDS, MARKERS, media_parts

# A message's image, video or sound, however it is given, as what its encoder takes.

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
    from moejax.media.decoding import Video, read_video
    from moejax.media.images import resized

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
    from moejax.media.decoding import at_our_rate, read_sound, require_rate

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


MOST_PARTS = 1024
_ANY_PAD = "|".join(re.escape(MARKERS[kind]) for kind in KINDS)
_KIND_OF = {MARKERS[kind]: kind for kind in KINDS}
_REMEDIES = {"image": "a lower max_pixels", "video": "a lower max_pixels or fps", "audio": "a shorter one"}
_START, _END = MARKERS["vision_start"], MARKERS["vision_end"]


class _Gathering:
    """A prompt's tokens and items, as far as they have been read."""

    def __init__(
        self,
        encoders: Encoders,
        encode: Callable[[str], list[int]],
        limit: int,
        max_pixels: int | None,
        fps: float | None,
    ) -> None:
        self._encoders, self._encode, self._limit = encoders, encode, limit
        self._max_pixels, self._fps = max_pixels, fps
        self._ids: list[int] = []
        self.items: dict[str, list[Any]] = {kind: [] for kind in KINDS}

    def write(self, text: str) -> None:
        self._ids += self._encode(text)
        if len(self._ids) > self._limit:
            raise ContextError(f"the prompt has more tokens than the context of {self._limit:,}")

    def _pad(self, kind: str, count: int) -> None:
        self._ids += [self._encoders.token_id(kind)] * count
        if len(self._ids) > self._limit:
            raise ContextError(
                f"with {kind} {len(self.items[kind]) + 1} the prompt has {len(self._ids):,} tokens, too many for the "
                f"context of {self._limit:,}; try {_REMEDIES[kind]}"
            )

    def _pad_pictures(self, kind: str, item: Pictures) -> None:
        config = self._encoders.vision
        tokens = item.grid[1] * item.grid[2] // config.merge_size**2
        if item.times is None or not config.writes_times:
            return self._pad(kind, item.grid[0] * tokens)
        for time in item.times:
            self.write(f"<{time:.1f} seconds>{_START}")
            self._pad("video", tokens)
            self.write(_END)

    def add(self, part: Part) -> None:
        kind = part["type"]
        own = self.items[kind]
        if kind == "audio":
            audio, samples = self._encoders.audio, audio_part(part, len(own))
            self._pad(kind, audio.tokens_for(len(samples) // HOP))
            return own.append(log_mel(samples, audio.mel_bins))
        config = self._encoders.vision
        if kind == "image":
            item = image_part(config, part, len(own), self._max_pixels)
        else:
            item = video_part(config, part, len(own), self._max_pixels, self._fps or config.fps)
        self._pad_pictures(kind, item)
        own.append(item)

    def inputs(self) -> Inputs:
        arrays: dict[str, Any] = {}
        videos, sounds = self.items["video"], self.items["audio"]
        for kind in ("image", "video"):
            if pictures := self.items[kind]:
                patches_name, grid_name = FIELDS[kind]
                arrays[patches_name] = np.concatenate([each.patches for each in pictures])
                arrays[grid_name] = np.array([each.grid for each in pictures])
        if videos and not self._encoders.vision.writes_times:
            arrays["video_second_per_grid"] = np.array([video.seconds_per_pair for video in videos])
        if sounds:
            lengths = np.array([sound.shape[1] for sound in sounds])
            arrays["feature_attention_mask"] = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int8)
            arrays["input_features"] = np.zeros((len(sounds), len(sounds[0]), lengths.max()), np.float32)
            for padded, sound in zip(arrays["input_features"], sounds, strict=True):
                padded[:, : sound.shape[1]] = sound
        return Inputs(np.array(self._ids, np.int32), **arrays)


def _with_pads_broken(value: Any, seam: str) -> Any:
    """Breaks any placeholder token in the user's text with `seam`, so that only the template can write one."""
    if isinstance(value, str):
        return re.sub(_ANY_PAD, lambda pad: pad[0][:2] + seam + pad[0][2:], value)
    if isinstance(value, Mapping):
        return {key: _with_pads_broken(each, seam) for key, each in value.items()}
    return [_with_pads_broken(each, seam) for each in value] if isinstance(value, list) else value


def prepare_media(
    encoders: Encoders,
    messages: Sequence[Message],
    tools: Any,
    render: Callable[[Sequence[Message], Any], str],
    encode: Callable[[str], list[int]],
    limit: int,
    max_pixels: int | None,
    fps: float | None,
) -> Inputs:
    """Makes a chat's inputs, with patches still in uint8. `render` applies the chat template."""
    if len(parts := media_parts(messages)) > MOST_PARTS:
        raise MoejaxError(f"a chat may have at most {MOST_PARTS:,} images, videos and sounds, not {len(parts):,}")
    waiting = {kind: [part for part in parts if part["type"] == kind] for kind in KINDS}
    for kind in filter(waiting.get, KINDS):
        encoders.config(kind)  # a missing encoder is the first thing to say
    seam = secrets.token_hex(16)
    text = render(_with_pads_broken(list(messages), seam), _with_pads_broken(tools, seam))
    if waiting["video"] and encoders.vision.writes_times:  # each pair of frames gets its own markers
        text = text.replace(_START + MARKERS["video"] + _END, MARKERS["video"])
    if spare := [pad for pad, kind in _KIND_OF.items() if text.count(pad) > len(waiting[kind])]:
        raise MoejaxError(f"the chat's text has a {spare[0]} that stands for no part")
    gathering = _Gathering(encoders, encode, limit, max_pixels, fps)
    for stretch in re.split(f"({_ANY_PAD})|{seam}", text):
        if stretch in _KIND_OF:
            gathering.add(waiting[_KIND_OF[stretch]].pop(0))
        elif stretch:
            gathering.write(stretch)
    return gathering.inputs()


def require_sizes(max_pixels: int | None, fps: float | None) -> None:
    if max_pixels is not None:
        require_integer("max_pixels", max_pixels, 1, MOST_PIXELS)
    if fps is not None:
        require_number("fps", fps, 1e-3, 1e3)


def with_float_pixels(encoders: Encoders, inputs: Inputs) -> Inputs:
    patches = {name: array for name, array in inputs._arrays.items() if name.startswith("pixel_values")}
    return replace(inputs, **{name: normalised(encoders.vision, array) for name, array in patches.items()})

"""From a chat with images, videos and sounds to its `Inputs`."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moejax.errors import ContextError, MoejaxError, require_integer, require_number
from moejax.media.config import MOST_PIXELS
from moejax.media.encoders import Encoders
from moejax.media.inputs import FIELDS, Inputs
from moejax.media.parts import Part, Pictures, audio_part, image_part, video_part
from moejax.media.patches import normalised
from moejax.media.spectrogram import HOP, log_mel
from moejax.text import Message
from moejax.text.placeholders import KINDS, MARKERS, media_parts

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
    """So that only the template can write one."""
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
    """Its patches are still bytes. `render` applies the chat template."""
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

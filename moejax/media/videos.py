"""Video as people have it, to the upright frames that are asked for. Only those are ever held."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import UInt8

from moejax.errors import MoejaxError
from moejax.media.containers import opened_stream, require_duration, shortfall, stated_seconds
from moejax.media.images import MOST_SOURCE_PIXELS, require_size

MOST_DECODED_PIXELS = 1 << 38  # in all frames: an hour of 1080p
_MOST_SOURCE_FRAMES = 1 << 19

Frame = UInt8[np.ndarray, "height width 3"]


class Video(NamedTuple):
    frame_count: int
    rate: float
    size: tuple[float, float]  # height and width, as it is shown
    frames: Callable[[Sequence[int]], Iterator[Frame]]  # by their numbers, which never fall


def _times(stream: Any) -> list[float]:
    """Of its frames, from the packets, which takes no decoding. Headers often have no count, or a wrong one."""
    times: list[float] = []
    for packet in stream.container.demux(stream):
        if packet.size and not packet.is_discard:
            times.append(float((packet.dts or 0 if packet.pts is None else packet.pts) * stream.time_base))
            require_duration(times[-1] - times[0])
            if len(times) > _MOST_SOURCE_FRAMES:
                raise MoejaxError(f"it has more than the limit of {_MOST_SOURCE_FRAMES:,} frames")
    return sorted(times)


def _rate(stream: Any, times: list[float]) -> float:
    """The header's is exact, where times are rounded; but it is wrong for a recording whose rate varies."""
    stated, span = float(stream.average_rate or stream.guessed_rate or 1), times[-1] - times[0]
    return stated if not span or abs(span * stated - (len(times) - 1)) < 1 else (len(times) - 1) / span


def _decoded(stream: Any, count: int) -> Iterator[Any]:
    stream.thread_type, pixels = "AUTO", 0
    stream.codec_context.options = {"max_pixels": str(MOST_SOURCE_PIXELS)}
    for number, frame in enumerate(stream.container.decode(stream)):
        if (pixels := pixels + frame.height * frame.width) + (
            count - number - 1
        ) * frame.height * frame.width > MOST_DECODED_PIXELS:
            raise MoejaxError(f"its frames together have more than the limit of {MOST_DECODED_PIXELS:,} pixels")
        yield frame


def _upright(frame: Any) -> Frame:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def _frames(file: BinaryIO, count: int, rate: float, wanted: Sequence[int]) -> Iterator[Frame]:
    """A few packets may give no frame, such as those before the first keyframe. The last frame then stands in."""
    with opened_stream(file, "video") as stream:
        decoded, number, frame = enumerate(_decoded(stream, count)), -1, None
        for target in wanted:
            while number < target and (following := next(decoded, None)):
                number, frame = following
            if problem := shortfall(target / rate, number / rate):
                raise MoejaxError(problem)
            yield _upright(frame)


def read_video(file: BinaryIO) -> Video:
    with opened_stream(file, "video") as stream:
        require_duration(stated := stated_seconds(stream))
        require_size(stream.height or 1, stream.width or 1)
        if not (times := _times(stream)):
            raise MoejaxError("it has no frames")
        count, rate = len(times), _rate(stream, times)
        if stream.frames > count and (problem := shortfall(stated, count / rate)):
            raise MoejaxError(problem)
    with opened_stream(file, "video") as stream:
        if (first := next(_decoded(stream, count), None)) is None:
            raise MoejaxError("none of its frames decodes")
        size = first.height, first.width * float(stream.sample_aspect_ratio or 1)
        return Video(
            count, rate, size[::-1] if round(first.rotation / 90) % 2 else size, partial(_frames, file, count, rate)
        )

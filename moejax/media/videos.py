"""Video as people have it, to the upright frames that are asked for. Only those are ever held."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import UInt8

from moejax.errors import MoejaxError
from moejax.media.containers import MOST_SECONDS, opened_stream, require_duration, shortfall, stated_seconds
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
    container, times, end = stream.container, list[float](), 0.0
    for packet in (packet for packet in container.demux() if packet.size and not packet.is_discard):
        time = float((packet.dts or 0 if packet.pts is None else packet.pts) * packet.time_base)
        end = max(end, time + float((packet.duration or 0) * packet.time_base))
        if packet.stream_index == stream.index:
            times.append(time)
            require_duration(time - times[0])
            if len(times) > _MOST_SOURCE_FRAMES:
                raise MoejaxError(f"it has more than the limit of {_MOST_SOURCE_FRAMES:,} frames")
    if not times:
        raise MoejaxError("it has no frames")
    last_frame = (max(times) - min(times)) / (len(times) - 1) if times[1:] else MOST_SECONDS  # which may not be given
    if problem := shortfall((container.duration or 0) / 1e6, max(end, max(times) + last_frame)):
        raise MoejaxError(problem)
    return sorted(times)


def _rate(stream: Any, times: list[float]) -> float:
    """The header's is exact, where times are rounded; but it is wrong for a recording whose rate varies."""
    stated, span = float(stream.average_rate or stream.guessed_rate or 1), times[-1] - times[0]
    return stated if not span or abs(span * stated - (len(times) - 1)) < 1 else (len(times) - 1) / span


def _decoded(stream: Any, count: int) -> Iterator[Any]:
    stream.codec_context.thread_type, pixels = "AUTO", 0
    stream.codec_context.options = {"max_pixels": str(MOST_SOURCE_PIXELS)}
    for number, frame in enumerate(stream.container.decode(stream)):
        own = frame.height * frame.width
        if pixels + own * max(1, count - number) > MOST_DECODED_PIXELS:  # if the rest are like this one
            raise MoejaxError(f"its frames together have more than the limit of {MOST_DECODED_PIXELS:,} pixels")
        pixels += own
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
        require_duration(stated_seconds(stream))
        require_size(stream.codec_context.height or 1, stream.codec_context.width or 1)
        count, rate = len(times := _times(stream)), _rate(stream, times)
    with opened_stream(file, "video") as stream:
        if (first := next(_decoded(stream, count), None)) is None:
            raise MoejaxError("none of its frames decodes")
        size = first.height, first.width * float(stream.sample_aspect_ratio or 1)
        return Video(
            count, rate, size[::-1] if round(first.rotation / 90) % 2 else size, partial(_frames, file, count, rate)
        )

"""Video as people have it, to the upright frames that are asked for. Only those are ever held."""

from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from jaxtyping import Float64, UInt8
from PIL import Image

from moejax.errors import MoejaxError
from moejax.media.containers import MOST_SECONDS, opened_stream, require_duration, shortfall
from moejax.media.images import MOST_SOURCE_PIXELS, as_rgb, require_size

MOST_DECODED_PIXELS = 1 << 38  # in all frames: an hour of 1080p
_MOST_SOURCE_FRAMES = 1 << 19
_JITTER_SECONDS = 0.1  # frames that are all this near to an even pace are taken to keep it
_EVEN_RATE = 30  # at which any others are seen

Frame = UInt8[np.ndarray, "height width 3"]


class Video(NamedTuple):
    """At an even pace."""

    frame_count: int
    rate: float
    size: tuple[float, float]  # height and width, as it is shown
    frames: Callable[[Sequence[int]], Iterator[Frame]]  # by their numbers, which never fall


def _times(stream: Any) -> Float64[np.ndarray, " frames"]:
    """From the first keyframe. They come from the packets, which takes no decoding: headers often have no count."""
    container, times, end, begun = stream.container, list[float](), 0.0, False
    for packet in (packet for packet in container.demux() if packet.size):
        time = float(((packet.dts if packet.pts is None else packet.pts) or 0) * packet.time_base)
        end = max(end, time + float((packet.duration or 0) * packet.time_base))
        if packet.stream_index != stream.index:
            continue
        begun = begun or packet.is_keyframe
        if begun and not packet.is_discard:
            times.append(time)
            require_duration(time - times[0])
            if len(times) > _MOST_SOURCE_FRAMES:
                raise MoejaxError(f"it has more than the limit of {_MOST_SOURCE_FRAMES:,} frames")
    if not times:
        raise MoejaxError("it has no frames")
    require_duration(span := max(times) - min(times))
    last_frame = span / (len(times) - 1) if len(times) > 1 else MOST_SECONDS  # whose length may not be given
    if problem := shortfall((container.duration or 0) / av.time_base, max(end, max(times) + last_frame)):
        raise MoejaxError(problem)
    return np.sort(times) - min(times)


def _even_rate(stream: Any, times: np.ndarray) -> float | None:
    """The header's is exact, where times are rounded."""
    stated = float(stream.average_rate or stream.guessed_rate or 1)
    steps, span = len(times) - 1, times[-1]
    if not span:
        return stated
    rate = stated if abs(span * stated - steps) < 1 else steps / span
    return rate if np.abs(times - np.arange(len(times)) / rate).max() < _JITTER_SECONDS else None


def _decoded(stream: Any, count: int) -> Iterator[Any]:
    stream.codec_context.thread_type, pixels = "AUTO", 0
    stream.codec_context.options = {"max_pixels": str(MOST_SOURCE_PIXELS)}
    packets = dropwhile(lambda packet: not packet.is_keyframe, stream.container.demux(stream))
    for number, frame in enumerate(frame for packet in packets for frame in packet.decode()):
        own = frame.height * frame.width
        if pixels + own * max(1, count - number) > MOST_DECODED_PIXELS:  # if the rest are like this one
            raise MoejaxError(f"its frames together have more than the limit of {MOST_DECODED_PIXELS:,} pixels")
        pixels += own
        yield frame


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether its rows are shown as columns, and then the direction of each: down and to the right is 1."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    x_to_x, x_to_y, _, y_to_x, y_to_y = np.frombuffer(matrix, np.int32, 5).tolist() if matrix else (1, 0, 0, 0, 1)
    turned = abs(x_to_y) > abs(x_to_x)
    down, across = (x_to_y, y_to_x) if turned else (y_to_y, x_to_x)
    return turned, -1 if down < 0 else 1, -1 if across < 0 else 1


def _shown(frame: Any) -> Frame:
    if any(part.is_alpha for part in frame.format.components):
        pixels = np.asarray(as_rgb(Image.fromarray(frame.to_ndarray(format="rgba"))))
    else:
        pixels = frame.to_ndarray(format="rgb24")
    turned, down, across = _orientation(frame)
    return (pixels.swapaxes(0, 1) if turned else pixels)[::down, ::across]


def _frames(file: BinaryIO, times: np.ndarray, wanted: Sequence[int]) -> Iterator[Frame]:
    """A few packets may give no frame. The last one then stands in."""
    with opened_stream(file, "video") as stream:
        decoded, number, frame = enumerate(_decoded(stream, len(times))), -1, None
        for target in wanted:
            while number < target and (following := next(decoded, None)):
                number, frame = following
            if problem := shortfall(times[target], times[number]):
                raise MoejaxError(problem)
            yield _shown(frame)


def read_video(file: BinaryIO) -> Video:
    with opened_stream(file, "video") as stream:
        if stream.disposition & av.stream.Disposition.attached_pic:
            raise MoejaxError("it has no video stream, but only a cover")
        require_size(stream.codec_context.height or 1, stream.codec_context.width or 1)
        times = _times(stream)
        rate = _even_rate(stream, times)
    with opened_stream(file, "video") as stream:
        if (first := next(_decoded(stream, len(times)), None)) is None:
            raise MoejaxError("none of its frames decodes")
        size = first.height, first.width * float(stream.sample_aspect_ratio or 1)
        size = size[::-1] if _orientation(first)[0] else size
    moments = (np.arange(round(times[-1] * _EVEN_RATE) + 1) + 0.5) / _EVEN_RATE
    on_show = np.arange(len(times)) if rate else np.searchsorted(times, moments, "right") - 1
    return Video(len(on_show), rate or _EVEN_RATE, size, lambda wanted: _frames(file, times, on_show[wanted].tolist()))

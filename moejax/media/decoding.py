"""Sound and video as people have them, through FFmpeg."""

import os
import re
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, dropwhile, groupby
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from jaxtyping import Float, Float32, Float64, UInt8
from PIL import Image

from moejax.errors import MoejaxError, require_integer
from moejax.media.images import MOST_SOURCE_PIXELS, as_rgb, require_size
from moejax.media.towers import SAMPLING_RATE

# Opening a file of sound or video with FFmpeg, which may read that file and nothing else.

MOST_SECONDS = 3600
# A playlist names other files and addresses. Either setting alone refuses one.
_FORMATS = ("wav", "flac", "mp3", "ogg", "aac", "aiff", "mov", "matroska", "avi", "mpegts", "gif")
_SEALED = {"protocol_whitelist": "none", "format_whitelist": ",".join(_FORMATS)}
# Before 19, PyAV refuses a file whose tags are not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
_SLACK_SECONDS, _SLACK_SHARE = 0.25, 0.1  # by which a header's duration may be too long


def require_duration(seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise MoejaxError(f"it lasts longer than the limit of {MOST_SECONDS:,} seconds")


def shortfall(stated: float, found: float) -> str | None:
    if found < stated * (1 - _SLACK_SHARE) - _SLACK_SECONDS:
        return f"it is cut short: it holds {found:.1f} of the {stated:.1f} seconds that its header gives"
    return None


@contextmanager
def opened_stream(file: BinaryIO, kind: str) -> Iterator[Any]:
    """The file's main stream of "audio" or "video", from its start."""
    file.seek(0)
    problem = f"it does not decode as any of {', '.join(_FORMATS)}"
    try:
        with av.open(file, "r", container_options=dict(_SEALED), **_ANY_TAGS) as container:
            if (stream := container.streams.best(kind)) is None or stream.codec_context is None:  # type: ignore[arg-type]
                raise MoejaxError(f"it has no {kind} stream that can be decoded")
            problem = "it does not decode to its end"
            yield stream
    except (av.FFmpegError, ValueError, OSError) as error:
        raise MoejaxError(f"{problem} (FFmpeg: {getattr(error, 'strerror', error)})") from error


# Sound as people have it, to one channel at 16 kHz.

_LOOSE_FORMATS = ("mp3", "aac")  # bare runs of packets, often with junk between, whose length may be a guess
_UNKNOWN_SIZE = 0x7FFF0000  # and above: what programs that write to a pipe put in a WAV's header
_MP3_BYTE_COUNT = re.compile(rb"(?:(?:Xing|Info)\0{3}[\x03\x07\x0b\x0f].{4}|VBRI.{6})(.{4})", re.DOTALL)
_MISCOUNTED_BYTES = 256  # some programs count a WAV's header twice


def require_rate(what: str, rate: Any) -> None:
    require_integer(what, rate, 1000, 768_000)


def _resampled(frames: Iterable[Any]) -> Iterator[Any]:
    seconds = 0.0
    for (rate, *_), alike in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        require_rate("its sampling rate", rate)
        resampler = av.AudioResampler("flt", rate=SAMPLING_RATE)
        for frame in chain(alike, [None]):
            seconds += frame.samples / rate if frame else 0
            require_duration(round(seconds, 3))
            yield from resampler.resample(frame)


def _mono(frames: Iterable[Any]) -> Float32[np.ndarray, " samples"]:
    """The mean of the channels. FFmpeg's own mix is louder."""
    means = [frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1) for frame in _resampled(frames)]
    return np.concatenate([np.zeros(0, np.float32), *means])


def _require_whole_wav(file: BinaryIO) -> None:
    """FFmpeg takes such a file's duration from what is there."""
    file.seek(0)
    first, stated, kind = struct.unpack("<4sI4s", file.read(12).ljust(12))
    size = file.seek(0, os.SEEK_END)
    if first + kind == b"RIFFWAVE" and size + _MISCOUNTED_BYTES < stated < _UNKNOWN_SIZE:
        raise MoejaxError(f"it is cut short: it holds {size:,} of the {stated + 8:,} bytes that its header gives")


def _mp3_lacks_bytes(file: BinaryIO) -> bool:
    """Whether the file is shorter than its first frame says. FFmpeg does not tell if its own length is a guess."""
    file.seek(0)
    header = file.read(10)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(header[:5:-1]))  # seven bits in each of four bytes
    start = file.seek(len(header) + tag_size if header.startswith(b"ID3") else 0)
    count = _MP3_BYTE_COUNT.search(file.read(64))
    return bool(count and int.from_bytes(count[1]) > file.seek(0, os.SEEK_END) - start)


def _stated_seconds(stream: Any) -> float:
    """The duration in the header, which may be wrong, or 0 if it gives none."""
    container = stream.container
    if stream.duration or len(container.streams) > 1:
        return float((stream.duration or 0) * stream.time_base)
    return max(0, (container.duration or 0) - (container.start_time or 0)) / av.time_base


def _decoded_samples(stream: Any, skipped: list[int] | None) -> Iterator[Any]:
    """With a list, packets that do not decode are noted there by their size."""
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if skipped is None:
                raise
            skipped.append(packet.size)


def read_sound(file: BinaryIO) -> Float32[np.ndarray, " samples"]:
    _require_whole_wav(file)
    with opened_stream(file, "audio") as stream:
        require_duration(stated := _stated_seconds(stream))
        skipped = list[int]() if stream.container.format.name in _LOOSE_FORMATS else None
        samples = _mono(_decoded_samples(stream, skipped))
    problem = shortfall(stated, len(samples) / SAMPLING_RATE)
    if not len(samples) or (problem and (skipped is None or _mp3_lacks_bytes(file))):
        raise MoejaxError(problem or "it does not decode to any sound")
    if skipped:
        warnings.warn(f"{sum(skipped):,} bytes of a sound do not decode, and are left out", stacklevel=2)
    return samples


def at_our_rate(samples: Float[np.ndarray, " samples"], rate: int) -> Float32[np.ndarray, " samples"]:
    require_duration(len(samples) / rate)
    if rate == SAMPLING_RATE or not len(samples):
        return samples.astype(np.float32)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None], np.float32), "flt", "mono")
    frame.sample_rate = rate
    return _mono([frame])


# Video as people have it, to the upright frames that are asked for. Only those are ever held.

MOST_DECODED_PIXELS = 1 << 38  # in all frames: an hour of 1080p
_MOST_SOURCE_FRAMES = 1 << 19
_JITTER_SECONDS = 0.1  # frames that are all this near to an even pace are taken to keep it
_EVEN_RATE = 30  # at which any others are seen

Frame = UInt8[np.ndarray, "height width 3"]


class Video(NamedTuple):
    """A video at a constant frame rate."""

    frame_count: int
    rate: float
    size: tuple[float, float]  # height and width, as it is shown
    frames: Callable[[Sequence[int]], Iterator[Frame]]  # by their numbers, which never fall


def _times(stream: Any) -> Float64[np.ndarray, " frames"]:
    """The frames' times from the first keyframe, read from the packets, since headers often have no count."""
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
    """The frame rate, or None if it varies. The header's is preferred, since timestamps are rounded."""
    stated = float(stream.average_rate or stream.guessed_rate or 1)
    steps, span = len(times) - 1, times[-1]
    if not span:
        return stated
    rate = stated if abs(span * stated - steps) < 1 else steps / span
    return rate if np.abs(times - np.arange(len(times)) / rate).max() < _JITTER_SECONDS else None


def _decoded_frames(stream: Any, count: int) -> Iterator[Any]:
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
        decoded, number, frame = enumerate(_decoded_frames(stream, len(times))), -1, None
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
        if (first := next(_decoded_frames(stream, len(times)), None)) is None:
            raise MoejaxError("none of its frames decodes")
        size = first.height, first.width * float(stream.sample_aspect_ratio or 1)
        size = size[::-1] if _orientation(first)[0] else size
    moments = (np.arange(round(times[-1] * _EVEN_RATE) + 1) + 0.5) / _EVEN_RATE
    on_show = np.arange(len(times)) if rate else np.searchsorted(times, moments, "right") - 1
    return Video(len(on_show), rate or _EVEN_RATE, size, lambda wanted: _frames(file, times, on_show[wanted].tolist()))

"""Sound as people have it, to one channel at 16 kHz."""

import os
import re
import struct
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, BinaryIO

import av
import numpy as np
from jaxtyping import Float, Float32

from moejax.errors import MoejaxError, require_integer
from moejax.media.containers import opened_stream, require_duration, shortfall
from moejax.media.spectrogram import SAMPLING_RATE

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
    first, stated, kind = struct.unpack("<4sI4s", file.read(12).ljust(12))
    size = file.seek(0, os.SEEK_END)
    if first + kind == b"RIFFWAVE" and size + _MISCOUNTED_BYTES < stated < _UNKNOWN_SIZE:
        raise MoejaxError(f"it is cut short: it holds {size:,} of the {stated + 8:,} bytes that its header gives")


def _mp3_lacks_bytes(file: BinaryIO) -> bool:
    """Most count them in their first frame, after any ID3 tag. FFmpeg does not say if its own length is a guess."""
    file.seek(0)
    header = file.read(10)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(header[:5:-1]))  # seven bits in each of four bytes
    start = file.seek(len(header) + tag_size if header.startswith(b"ID3") else 0)
    count = _MP3_BYTE_COUNT.search(file.read(64))
    return bool(count and int.from_bytes(count[1]) > file.seek(0, os.SEEK_END) - start)


def _stated_seconds(stream: Any) -> float:
    """0 if the header does not say. It may also lie."""
    container = stream.container
    if stream.duration or len(container.streams) > 1:
        return float((stream.duration or 0) * stream.time_base)
    return max(0, (container.duration or 0) - (container.start_time or 0)) / av.time_base


def _decoded(stream: Any, skipped: list[int] | None) -> Iterator[Any]:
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
        samples = _mono(_decoded(stream, skipped))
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

"""Sound as people have it, to one channel at 16 kHz."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import av
import numpy as np
from jaxtyping import Float, Float32

from moejax.errors import MoejaxError
from moejax.media.containers import opened_stream, require_duration, shortfall, stated_seconds
from moejax.media.spectrogram import SAMPLING_RATE

_GUESSED_DURATIONS = ("mp3", "aac")  # FFmpeg may have only the bit rate to go by
_UNKNOWN_SIZE = 0x7FFF0000  # and above: what programs that write to a pipe put in a WAV's header


def _resampled(frames: Iterable[Any]) -> Iterator[Any]:
    resampler, seconds = av.AudioResampler("flt", rate=SAMPLING_RATE), 0.0
    for frame in frames:
        require_duration(round(seconds := seconds + frame.samples / frame.sample_rate, 3))
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _mono(frames: Iterable[Any]) -> Float32[np.ndarray, " samples"]:
    """The mean of the channels. FFmpeg's own mix is louder."""
    means = [frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1) for frame in _resampled(frames)]
    return np.concatenate([np.zeros(0, np.float32), *means])


def _require_whole_wav(file: BinaryIO) -> None:
    """FFmpeg takes such a file's duration from what is there."""
    header, size = file.read(12), file.seek(0, 2)
    if (
        header[:4] + header[8:] == b"RIFFWAVE"
        and size < (stated := int.from_bytes(header[4:8], "little")) < _UNKNOWN_SIZE
    ):
        raise MoejaxError(f"it is cut short: it holds {size:,} of the {stated + 8:,} bytes that its header gives")


def read_sound(file: BinaryIO) -> Float32[np.ndarray, " samples"]:
    _require_whole_wav(file)
    with opened_stream(file, "audio") as stream:
        require_duration(stated := stated_seconds(stream))
        samples, guessed = _mono(stream.container.decode(stream)), stream.container.format.name in _GUESSED_DURATIONS
    if problem := shortfall(stated, len(samples) / SAMPLING_RATE):
        if not guessed:
            raise MoejaxError(problem)
        warnings.warn(f"a sound may have lost its end, for it seems that {problem}", stacklevel=2)
    return samples


def at_our_rate(samples: Float[np.ndarray, " samples"], rate: int) -> Float32[np.ndarray, " samples"]:
    require_duration(len(samples) / rate)
    if rate == SAMPLING_RATE or not len(samples):
        return samples.astype(np.float32)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None], np.float32), "flt", "mono")
    frame.sample_rate = rate
    return _mono([frame])

"""Whisper's log-mel spectrogram, of a whole clip."""

import numpy as np
from jaxtyping import Float32, Float64

SAMPLING_RATE, WINDOW, HOP = 16_000, 400, 160
_DECADES = 8  # that are kept below the loudest
_FRAMES_AT_ONCE = 4096


def _triangles(bins: int) -> Float64[np.ndarray, "bins frequencies"]:
    """Of equal area, and evenly spaced on Slaney's scale: linear up to 15 at 1 kHz, and then 27 for a factor of 6.4."""
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLING_RATE / 2000) / np.log(6.4), bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz, corners = np.fft.rfftfreq(WINDOW, 1 / SAMPLING_RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def log_mel(samples: Float32[np.ndarray, " samples"], bins: int) -> Float32[np.ndarray, "bins frames"]:
    padded, filters, hann = np.pad(samples, WINDOW // 2, mode="reflect"), _triangles(bins), np.hanning(WINDOW + 1)[:-1]
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][: len(samples) // HOP]
    result = np.empty((bins, len(frames)), np.float32)
    for run in (slice(start, start + _FRAMES_AT_ONCE) for start in range(0, len(frames), _FRAMES_AT_ONCE)):
        result[:, run] = np.log10(np.maximum(filters @ np.square(np.abs(np.fft.rfft(frames[run] * hann))).T, 1e-10))
    return (np.maximum(result, result.max() - _DECADES) + 4) / 4

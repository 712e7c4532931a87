"""Checkpoints may hold scales for rounding activations or the cache, which no kernel here uses."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from moejax.checkpoints.tensors.pool import TensorPool

_NAMES = re.compile(
    r".*([._](input|output|activation)_(global_scale|scale|zero_point)|\.(q|k|v|kv|prob)_(scale|zero_point|bias))"
)


def take_activation_scales(pool: TensorPool) -> list[str]:
    return [pool.take(name).name for name in pool if _NAMES.fullmatch(name)]


def warn_of_activations(origin: Path, signs: Sequence[str]) -> None:
    """`signs` are the keys or tensors that ask for them to be quantized, if any do."""
    if signs:
        warnings.warn(
            f"{origin} was made to run with quantized activations ({signs[0]}). moejax uses only its weights, "
            "so its logits will differ a little from those of an engine that quantizes both",
            stacklevel=2,
        )

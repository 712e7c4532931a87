"""A checkpoint's encoders as its files hold them. Nothing is looked for, checked or read until it is needed."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.checkpoints.stored import StoredTensor
from moejax.checkpoints.validation import require_whole
from moejax.errors import CheckpointError, MoejaxError
from moejax.media.config import AudioConfig, VisionConfig
from moejax.quant import dequantize


class EncoderTensor(NamedTuple):
    stored: StoredTensor  # a matrix or one row
    arrange: Callable[[np.ndarray], np.ndarray] | None = None  # from that to the shape and order that we use

    def floats(self) -> np.ndarray:
        """In their own type, or as float32 if they were packed."""
        weight = self.stored.read()
        values = weight if isinstance(weight, np.ndarray) else np.asarray(dequantize(weight))
        if not np.isfinite(values).all():
            raise self.stored.error("has NaN or infinite weights")
        return self.arrange(values) if self.arrange else values


def require_dimensions(tensor: StoredTensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        raise tensor.error(f"has shape {tensor.shape}, where the encoder's settings give {shapes[0]}")


def flattened(tensor: StoredTensor, arrange: Callable[[np.ndarray], np.ndarray]) -> EncoderTensor:
    """For one of more than two axes, which `arrange` gets in its own shape."""
    matrix = replace(tensor, shape=(tensor.shape[0], int(np.prod(tensor.shape[1:]))))
    return EncoderTensor(matrix, lambda values: arrange(values.reshape(tensor.shape)))


@dataclass(frozen=True)
class StoredEncoders:
    """Checked against their settings. The tensors have the names and shapes of each config's `shapes`."""

    origin: Path
    vision: VisionConfig | None
    audio: AudioConfig | None
    tensors: Mapping[str, EncoderTensor]
    token_ids: Mapping[str, int] = field(default_factory=dict)  # of the markers, where the files give them

    def __post_init__(self) -> None:
        require_whole(tensor.stored for tensor in self.tensors.values())

    @property
    def files(self) -> set[Path]:
        return {path for tensor in self.tensors.values() for path in tensor.stored.files}

    @property
    def is_omni(self) -> bool:
        return bool(self.audio or (self.vision and self.vision.positions_per_second))


@dataclass(frozen=True, eq=False)
class EncoderFiles:
    find: Callable[[], StoredEncoders | None] = lambda: None
    absence: str = "it takes only text"  # what to say if there are none
    stated_ids: Mapping[str, int] = field(default_factory=dict)  # by the checkpoint's config

    @cached_property
    def stored(self) -> StoredEncoders | None:
        found = self.find()
        return found and replace(found, token_ids={**found.token_ids, **self.stated_ids})

    @property
    def token_ids(self) -> Mapping[str, int]:
        return self.stored.token_ids if self.stored else {}

    def config(self, sense: str) -> Any:
        if not (stored := self.stored):
            raise MoejaxError(f"this model has no {sense} encoder: {self.absence}")
        if not (config := getattr(stored, sense)):
            raise MoejaxError(f"this model has no {sense} encoder: there is none in {stored.origin}")
        return config

    def floats(self, name: str) -> np.ndarray:
        assert self.stored
        return self.stored.tensors[name].floats()

    def to_keep(self) -> StoredEncoders | None:
        """For saving. Encoders that could not have run must not cost a user the model."""
        try:
            if self.stored:
                require_whole(tensor.stored for tensor in self.stored.tensors.values())
            return self.stored
        except (CheckpointError, OSError) as error:
            warnings.warn(f"the model is written without its encoders: {error}", stacklevel=2)
            return None

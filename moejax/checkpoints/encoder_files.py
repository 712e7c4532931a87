"""A checkpoint's encoders as its files hold them. No weight is read until it is needed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.checkpoints.tensors.stored import RawTensor, StoredTensor
from moejax.checkpoints.tensors.validation import require_whole
from moejax.errors import CheckpointError, MoejaxError
from moejax.media.config import AudioConfig, VisionConfig
from moejax.quant import dequantize
from moejax.settings import Settings
from moejax.text.markers import MARKERS


class EncoderTensor(NamedTuple):
    stored: StoredTensor  # a matrix or one row
    arrange: Callable[[np.ndarray], np.ndarray] | None = None  # converts it to the shape and order that we use

    def floats(self) -> np.ndarray:
        """Reads the values in their stored float type, or as float32 if they are packed."""
        weight = self.stored.read()
        values = weight if isinstance(weight, np.ndarray) else np.asarray(dequantize(weight))
        return self.arrange(values) if self.arrange else values


def require_dimensions(tensor: StoredTensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        raise tensor.error(f"has shape {tensor.shape}, where the encoder's settings give {shapes[0]}")


def flattened(tensor: StoredTensor, arrange: Callable[[np.ndarray], np.ndarray]) -> EncoderTensor:
    """Reads a tensor of more than two axes as a matrix. `arrange` gets the values in their original shape."""
    matrix = replace(tensor, shape=(tensor.shape[0], int(np.prod(tensor.shape[1:]))))
    return EncoderTensor(matrix, lambda values: arrange(values.reshape(tensor.shape)))


@dataclass(frozen=True)
class StoredEncoders:
    """Encoders that have been checked against their settings. The tensors match each config's `shapes`."""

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

    def is_at(self, path: Path) -> bool:
        """Says whether all the tensors are in the file that is now at this path."""
        stored = (tensor.stored for tensor in self.tensors.values())
        return all(isinstance(each, RawTensor) and each.held and each.held.is_at(path) for each in stored)

    @property
    def is_omni(self) -> bool:
        return bool(self.audio or (self.vision and not self.vision.writes_times))


def stated_ids(config: Settings) -> dict[str, int]:
    """Returns the token ids that a config gives for the media markers."""
    ids = {marker: config.get(f"{marker}_token_id", int, -1) for marker in MARKERS}
    return {marker: id_ for marker, id_ in ids.items() if id_ in range(2**31)}


def stamps_of(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """Returns the size and modification time of each file that exists."""
    return {path.absolute(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()}


@dataclass(frozen=True, eq=False)
class EncoderFiles:
    find: Callable[[], StoredEncoders | None] = lambda: None  # whose tensors hold their files open
    absence: str = "it takes only text"  # what to say if there are none
    stated: Settings | None = None  # the checkpoint's config, which may give the markers' ids
    stamps: dict[Path, Any] = field(default_factory=dict)  # of the model's files, if `find` looks beside them
    none_at_load: bool = False
    adapted: bool = False  # a part of the model's adapter is merged into them

    def found_now(self) -> "EncoderFiles":
        """Opens the encoders now, so that their files may be moved or deleted. If that fails, it is retried on use."""
        try:
            stored = self.stored
        except CheckpointError:
            return self
        return EncoderFiles(lambda: stored, stated=self.stated) if stored else replace(self, none_at_load=True)

    @cached_property
    def stored(self) -> StoredEncoders | None:
        now = stamps_of(self.stamps)
        for path, stamp in now.items():
            if stamp != self.stamps[path]:
                raise CheckpointError(f"{path} has changed since the model was loaded; load it again")
        if found := self.find():
            return replace(found, token_ids={**found.token_ids, **(stated_ids(self.stated) if self.stated else {})})
        if (gone := self.stamps.keys() - now.keys()) and not self.none_at_load:
            raise CheckpointError(f"{min(gone)} is gone, and with it any encoders that lay beside it; put them back")
        return None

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
        if not np.isfinite(values := self.stored.tensors[name].floats()).all():
            raise self.stored.tensors[name].stored.error("has NaN or infinite weights")
        return values

    def to_keep(self) -> StoredEncoders | None:
        """Returns the encoders to save, and checks before anything is written that they can be read."""
        try:
            if self.stored:
                require_whole(tensor.stored for tensor in self.stored.tensors.values())
            return self.stored
        except (CheckpointError, OSError) as error:
            raise unwritable(str(error)) from error


def unwritable(reason: str) -> CheckpointError:
    return CheckpointError(
        f"the model's encoders cannot be written: {reason}. `save(..., encoders=False)` leaves them out"
    )

"""Tensors that are plain bytes in files, as in GGUF and safetensors."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from moejax.checkpoints.holding import HeldFile
from moejax.checkpoints.opening import open_file
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.errors import CheckpointError


@dataclass(frozen=True)
class RawTensor(StoredTensor):
    path: Path
    start: int
    held: HeldFile | None = field(default=None, kw_only=True)  # read in place of whatever is at the path by then

    @property
    def files(self) -> set[Path]:
        return {self.path}

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if not self.held:
            with open_file(self.path) as file:
                yield file.fileno()
            return
        try:
            yield self.held.descriptor()
        except OSError as error:  # a network's disk may forget a deleted file
            raise CheckpointError(f"{self.path}: {error.strerror}") from error

    def require_whole(self) -> None:
        if self.held:
            self.held.descriptor()  # which fails if the file has changed
        if (end := self.start + self.size) > (size := self.held.size if self.held else self.path.stat().st_size):
            raise CheckpointError(
                f"{self.path} is cut short: tensor {self.name} ends at byte {end:,}, and the file at {size:,}"
            )

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        """Without the file's own buffer, which would read ahead into other devices' bytes."""
        stride = self.row_bytes
        first = self.start + (matrix * math.prod(self.shape[-2:-1]) + row) * stride + byte
        with self._opened() as descriptor:
            for index, run in enumerate(out.reshape(1, -1) if out.shape[1] == stride else out):
                at = first + index * stride
                while len(run):
                    if not (count := os.preadv(descriptor, [run.data], at)):
                        raise CheckpointError(f"{self.path} was cut short while tensor {self.name} was being read")
                    run, at = run[count:], at + count


def held_open(tensors: Iterable[RawTensor]) -> list[RawTensor]:
    """For those that are read long after the model is loaded."""
    hold = cache(HeldFile)
    return [replace(tensor, path=tensor.path.absolute(), held=hold(tensor.path)) for tensor in tensors]

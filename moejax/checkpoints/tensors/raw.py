"""Tensors that are plain bytes in files, as in GGUF and safetensors."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moejax.checkpoints.opening import open_file
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.errors import CheckpointError


@dataclass(frozen=True)
class RawTensor(StoredTensor):
    path: Path
    start: int

    @property
    def files(self) -> set[Path]:
        return {self.path}

    def require_whole(self) -> None:
        if (end := self.start + self.size) > (size := self.path.stat().st_size):
            raise CheckpointError(
                f"{self.path} is cut short: tensor {self.name} ends at byte {end:,}, and the file at {size:,}"
            )

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        """Without the file's own buffer, which would read ahead into other devices' bytes."""
        stride = self.row_bytes
        first = self.start + (matrix * math.prod(self.shape[-2:-1]) + row) * stride + byte
        with open_file(self.path) as file:
            for index, run in enumerate(out.reshape(1, -1) if out.shape[1] == stride else out):
                at = first + index * stride
                while len(run):
                    if not (count := os.preadv(file.fileno(), [run.data], at)):
                        raise CheckpointError(f"{self.path} was cut short while tensor {self.name} was being read")
                    run, at = run[count:], at + count

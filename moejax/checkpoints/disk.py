"""Filling large files in any order."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from moejax.errors import CheckpointError

Table = Mapping[str, tuple[str, tuple[int, ...]]]  # by a tensor's name, its type and shape
Write = Callable[[str, int, np.ndarray], None]  # to this tensor, from this byte on; safe in any thread


def require_space(what: object, size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(f"{what} needs {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free")


def write_at(path: Path, start: int, data: np.ndarray) -> None:
    """By rows, whatever the array's order in memory. Safe in any thread."""
    with path.open("r+b") as file:
        file.seek(start)
        file.write(np.ascontiguousarray(data).view(np.uint8).data)


def flush(paths: Iterable[Path]) -> None:
    """A network's disk may say only now that it is full."""
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file)

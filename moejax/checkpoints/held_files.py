"""Keeping what a model reads only later, so that its files may be moved, replaced or deleted meanwhile."""

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from moejax.errors import CheckpointError
from moejax.quant.packed import aligned_empty
from moejax.settings import Settings, open_file, parse_json, read_text

_MOST_MATCHES = 64  # of one pattern
_SECTOR = 4096  # a direct read's place, size and buffer are multiples of this
_LEAST_BUFFER = 4 << 20  # from which NumPy asks for huge pages, which a disk fills with fewer requests
_of_this_thread = threading.local()


def _buffer(size: int) -> UInt8[np.ndarray, " size"]:
    if len(getattr(_of_this_thread, "buffer", ())) < size:
        _of_this_thread.buffer = aligned_empty((max(size, _LEAST_BUFFER),), np.uint8, _SECTOR)
    return _of_this_thread.buffer[:size]


class HeldFile:
    """Open for as long as anything refers to it. Only writing into the file itself can spoil it.

    With `direct`, it is also opened past the system's cache, where the file system allows. For a file that cannot stay
    in that cache, this spares a copy of every byte.
    """

    def __init__(self, path: Path, direct: bool = False) -> None:
        self._path = path
        with open_file(path) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.size = self._status.st_size
        self._direct: int | None = None
        if direct and hasattr(os, "O_DIRECT"):
            with suppress(OSError):
                descriptor = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_DIRECT)
                weakref.finalize(self, os.close, descriptor)
                os.preadv(descriptor, [_buffer(_SECTOR).data], 0)
                self._direct = descriptor

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldFile":
        return self

    @property
    def stamp(self) -> tuple[int, ...]:
        """Identifies the file as it was when it was opened."""
        return self._status.st_dev, self._status.st_ino, self.size, self._status.st_mtime_ns

    def descriptor(self) -> int:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise CheckpointError(f"{self._path} has changed since the model was loaded")
        return self._descriptor

    def read_directly(self, start: int, size: int) -> UInt8[np.ndarray, " size"] | None:
        """Bypasses the page cache, or returns None if it cannot. The bytes are valid until this thread's next call."""
        if self._direct is None:
            return None
        before = start % _SECTOR
        sectors = _buffer(before + size + -(before + size) % _SECTOR)
        count = os.preadv(self._direct, [sectors.data], start - before)
        return sectors[before : before + size] if count >= before + size else None

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(path.stat(), self._status)


class TextCopies:
    """Copies in memory of a folder's files that match some patterns. A damaged one raises only when it is used."""

    def __init__(self, folder: Path, patterns: Iterable[str]) -> None:
        self.folder = folder
        self._texts: dict[str, str] = {}
        self._errors: dict[str, str] = {}
        for path in (path for pattern in patterns for path in islice(folder.glob(pattern), _MOST_MATCHES)):
            name = path.relative_to(folder).as_posix()
            try:
                self._texts[name] = read_text(path)
            except CheckpointError as error:
                self._errors[name] = str(error)

    @property
    def names(self) -> list[str]:
        return sorted([*self._texts, *self._errors])

    def text(self, name: str) -> str:
        if name not in self._texts:
            raise CheckpointError(self._errors.get(name, f"{self.folder / name} is missing"))
        return self._texts[name]

    def json(self, name: str) -> Settings:
        """Returns empty settings if there is no such file."""
        path = self.folder / name
        return parse_json(path, self.text(name)) if name in self.names else Settings(path, {})

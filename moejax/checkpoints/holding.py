"""Keeping what a model reads only later, so that its files may be moved, replaced or deleted meanwhile."""

import os
import weakref
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from moejax.checkpoints.opening import open_file
from moejax.checkpoints.settings import Settings, parse_json, read_text
from moejax.errors import CheckpointError

_MOST_MATCHES = 64  # of one pattern


class HeldFile:
    """Open for as long as anything refers to it. Only writing into the file itself can spoil it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open_file(path) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.size = self._status.st_size

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldFile":
        return self

    def descriptor(self) -> int:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise CheckpointError(f"{self._path} has changed since the model was loaded")
        return self._descriptor

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(path.stat(), self._status)


class TextCopies:
    """Of the small files of a folder that match some patterns. One that is damaged fails only when it is used."""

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
        """Empty if there is no such file."""
        path = self.folder / name
        return parse_json(path, self.text(name)) if name in self.names else Settings(path, {})

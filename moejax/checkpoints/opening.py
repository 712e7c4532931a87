"""Opening files that may be absent, damaged or hostile."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from moejax.errors import CheckpointError


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error


def refuse_placeholder(path: Path, start: bytes) -> None:
    """What failed downloads leave behind."""
    if not start:
        raise CheckpointError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def printable(name: str) -> str:
    """A name from a file may end up in a message on a terminal."""
    return repr(name)[1:-1][:200]

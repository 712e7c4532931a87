"""Paths as users give them, and where moejax keeps what it can make again."""

import os
import re
from pathlib import Path

from moejax.errors import CheckpointError

# One slash is enough, since a `Path` has already made "gs:/bucket" of "gs://bucket".
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def local_path(given: str | os.PathLike[str]) -> Path:
    """With `~` expanded. An address such as gs://bucket/run is refused, or it would become a folder named "gs:"."""
    if scheme := _SCHEME.match(name := os.fspath(given)):
        raise CheckpointError(
            f"{name} is a {scheme[1]}:// address, and moejax reads and writes only local paths; "
            "use a folder on which it is mounted, or copy the files"
        )
    return Path(os.path.expanduser(name))


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moejax" / name

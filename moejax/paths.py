"""Paths as users give them, on a disk or in a bucket, and where moejax keeps what it can make again."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from moejax.errors import CheckpointError, MoejaxError, require_extra

# One slash is enough, since a `Path` has already made "gs:/bucket" of "gs://bucket".
_ADDRESS = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)
_BUCKET_CLIENTS = {"gs": "gcsfs", "s3": "s3fs"}
_READ_AHEAD = 1 << 18  # bytes. The clients' default is up to 50 MB, far more than a host's share of a file


def local_path(given: str | os.PathLike[str]) -> Path:
    """Expands `~`. Refuses an address such as gs://bucket/run, which would become a folder named "gs:"."""
    if address := _ADDRESS.match(name := os.fspath(given)):
        raise CheckpointError(
            f"{name} is a {address[1]}:// address, and this takes only local paths; "
            "use a folder on which it is mounted, or copy the files"
        )
    return Path(os.path.expanduser(name))


def in_bucket(path: str | os.PathLike[str]) -> bool:
    address = _ADDRESS.match(os.fspath(path))
    return address is not None and address[1] in _BUCKET_CLIENTS


def any_path(given: str | os.PathLike[str]) -> Path:
    """Takes a local path or a bucket's address. The latter becomes an `epath.Path`, which has a `Path`'s methods."""
    address = _ADDRESS.match(os.fspath(given))
    if address is None or not in_bucket(given):
        return local_path(given)
    if not address[2]:
        raise CheckpointError(f"{os.fspath(given)} names no bucket")
    require_extra("buckets", _BUCKET_CLIENTS[address[1]])
    os.environ.setdefault("EPATH_USE_TF", "0")  # or it would use TensorFlow where it finds it, which lacks s3://
    from etils import epath

    return cast(Path, epath.Path(f"{address[1]}://{address[2]}"))


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else Path(os.path.abspath(path))


def file_system(path: Path) -> Any:
    """Returns the fsspec file system that `epath` uses for this path."""
    from etils.epath.backend import fsspec_backend

    return fsspec_backend.fs(path)


@contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Turns the errors of a bucket's client, such as for missing credentials, into a `CheckpointError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MoejaxError) or not in_bucket(path):
            raise
        reason = str(error).partition("\n")[0][:300]
        raise CheckpointError(f"cannot reach {path}: {type(error).__name__}: {reason}") from error


def refreshed(path: Path) -> Path:
    """Drops the listings that a bucket's client has cached, since others may have written there."""
    if in_bucket(path):
        with reaching(path):
            file_system(path).invalidate_cache()
            path.exists()
    return path


def names_in(folder: Path) -> list[str]:
    """Lists the folder afresh. A folder that does not exist counts as empty."""
    return sorted(path.name for path in folder.iterdir()) if refreshed(folder).is_dir() else []


def open_bytes(path: Path) -> BinaryIO:
    if not in_bucket(path):
        return path.open("rb")
    with reaching(path):
        return io.BufferedReader(file_system(path).open(os.fspath(path), "rb", block_size=_READ_AHEAD))


def remove_folder(folder: Path) -> None:
    file_system(folder).rm(os.fspath(folder), recursive=True)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "moejax" / name

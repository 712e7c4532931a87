"""Small files, and folders, that appear whole or not at all. In a job, only process 0 writes them."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import jax

from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_first_process, wait_for_all


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    if jax.process_index():
        with open(os.devnull, "wb") as nowhere:
            yield nowhere
        return
    partial = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, values: Any) -> None:
    """NumPy's numbers are written as Python's."""
    write_text(path, json.dumps(values, indent=1, default=lambda number: number.item()))


def require_unused(folder: Path) -> None:
    """What a killed process left half written does not count."""
    if folder.exists() and (not folder.is_dir() or any(".partial-" not in path.name for path in folder.iterdir())):
        raise CheckpointError(f"{folder} exists already, and nothing is overwritten; remove it or choose another name")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Under a name that `require_unused` overlooks.
        handle = os.open(folder / ".partial-lock", os.O_CREAT | os.O_WRONLY)
    except OSError as error:
        raise MoejaxError(f"cannot write {folder}: {error.strerror}") from error
    with open(handle, "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MoejaxError(f"another process is running in {folder}") from None
        yield


def claim_folder(manifest: Path, version: int, facts: dict[str, Any]) -> None:
    """Says what an unused folder is for. A manifest that is there already is left for the caller to compare."""
    if jax.process_index() == 0 and not manifest.exists():
        require_unused(manifest.parent)
        write_json(manifest, {"format_version": version} | facts)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Gives a temporary name, renamed at the end. Every process of a job must enter, and see the same folder."""
    folder, leads = path.expanduser().resolve(), jax.process_index() == 0
    partial = folder.with_name(f"{folder.name}.partial-{from_first_process(secrets.token_bytes(4)).hex()}")
    try:
        require_unused(folder)
        wait_for_all()  # or a slow process might find the finished folder, and take it for an older one
        yield partial
        if leads:
            partial.rename(folder)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise CheckpointError(f"cannot write {path}: {str(error).partition(' [')[0]}") from error
    finally:
        if leads:
            shutil.rmtree(partial, ignore_errors=True)
    wait_for_all()

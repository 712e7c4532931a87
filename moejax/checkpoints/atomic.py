"""Small files, and folders, that appear whole or not at all. In a job, only process 0 writes them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import jax

from moejax.checkpoints.locks import on_first_process
from moejax.checkpoints.staging import SUFFIX, Attempt, clear_leftovers, staging
from moejax.errors import CheckpointError
from moejax.parallel.job import from_first_process, wait_for_all
from moejax.paths import local_path


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    if jax.process_index():
        with open(os.devnull, "wb") as nowhere:
            yield nowhere
        return
    with staging(local_path(path), wait=True) as attempt:
        with (new := attempt.folder / path.name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)  # or a power cut could leave an empty file under the finished name
        attempt.publish([new])


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, values: Any) -> None:
    """NumPy's numbers are written as Python's."""
    write_text(path, json.dumps(values, indent=1, default=lambda number: number.item()))


def require_unused(folder: Path) -> None:
    """A lock does not count, nor does what a killed process left half written."""

    def is_content(path: Path) -> bool:
        return ".partial-" not in path.name and not path.name.endswith(SUFFIX)

    if folder.exists() and (not folder.is_dir() or any(map(is_content, folder.iterdir()))):
        raise CheckpointError(f"{folder} exists already, and nothing is overwritten; remove it or choose another name")


def claim_folder(manifest: Path, version: int, facts: dict[str, Any]) -> None:
    """Says what an unused folder is for. A manifest that is there already is left for the caller to compare."""
    if jax.process_index() or manifest.exists():
        return
    with staging(manifest, wait=True) as attempt:
        if not manifest.exists():  # unless another process has just claimed it
            require_unused(manifest.parent)
            write_json(new := attempt.folder / manifest.name, {"format_version": version} | facts)
            attempt.publish([new])


@contextmanager
def _staging_folder(folder: Path) -> Iterator[Attempt]:
    require_unused(folder)
    with staging(folder) as attempt:
        clear_leftovers(folder.parent)
        yield attempt


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Gives a temporary name, renamed at the end. Every process of a job must enter, and see the same folder."""
    folder = local_path(path).resolve()
    with on_first_process(_staging_folder(folder)) as attempt:
        shared = from_first_process(os.fsencode(attempt.folder) if attempt else b"")
        new = Path(os.fsdecode(shared), folder.name)
        try:
            yield new
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise CheckpointError(f"cannot write {path}: {str(error).partition(' [')[0]}") from error
        if attempt:
            attempt.publish([new])
    wait_for_all()

"""Writing files and folders so that they appear whole or not at all, with one writer at a time."""

import errno
import fcntl
import io
import json
import os
import secrets
import shutil
import socket
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import jax
import numpy as np

from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_first_process, wait_for_all
from moejax.paths import in_bucket, local_path, reaching

# Keeping a folder to one writer. The system frees a lock when its process ends, however that happens.

LOCK = ".partial-lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre, unless it is mounted with them
T = TypeVar("T")


class FolderInUse(CheckpointError):
    """Another writer holds its lock."""


def _take(lock: Path, wait: bool) -> int | None:
    """Returns the locked descriptor, or None if the last holder removed the file meanwhile, which voids the lock."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        handle = os.open(lock, os.O_CREAT | os.O_WRONLY, 0o666)
    except FileNotFoundError:
        if lock.parent.exists():
            raise
        return None  # the last holder has just removed the folder too
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            os.close(handle)
            raise
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(handle), lock.stat()):
            return handle
    os.close(handle)
    return None


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Makes the folder if need be. Unless it may `wait`, a second writer is refused. A bucket has no locks."""
    if in_bucket(folder):
        yield
        return
    lock = folder / LOCK
    try:
        for _ in range(100):
            if (handle := _take(lock, wait)) is not None:
                break
        else:
            raise BlockingIOError
    except BlockingIOError:
        raise FolderInUse(f"another process is running in {folder}") from None
    except OSError as error:
        raise CheckpointError(f"cannot write {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        os.close(handle)


@contextmanager
def on_first_process(manager: AbstractContextManager[T]) -> Iterator[T | None]:
    """Every process of a job calls this. Process 0 enters the manager, and if it is refused, all of them raise."""
    with ExitStack() as stack:
        entered, refusal = None, None
        if jax.process_index() == 0:
            try:
                entered = stack.enter_context(manager)
            except MoejaxError as error:
                refusal = error
        if message := from_first_process(str(refusal or "").encode()).decode():
            raise refusal or CheckpointError(message)
        yield entered


# Where an output is written before it gets its name: in `NAME.moejax-partial/`, beside its place.
#
# That folder's lock keeps the name to one writer. Each attempt works in a folder of its own within it. What a killed
# attempt leaves is removed by a later one, but a finished attempt that could not be moved into place is never removed.

SUFFIX = ".moejax-partial"
_FINISHED = ".finished"


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


@dataclass(frozen=True)
class Attempt:
    target: Path
    folder: Path

    def _moves(self, outputs: Sequence[Path], obsolete: Sequence[Path]) -> list[tuple[Path, Path]]:
        places = [self.target.with_name(output.name) for output in outputs]
        arriving = list(zip(outputs, places, strict=True))
        if len(outputs) == 1 and not obsolete:
            return arriving
        # The first file leaves first and arrives last, so that a mixture of old and new can never be opened.
        old = [path for path in dict.fromkeys([places[0], *obsolete, *places]) if path.is_file()]
        return [(path, self.folder / f"old-{path.name}") for path in old] + arriving[::-1]

    def publish(self, outputs: Sequence[Path], obsolete: Sequence[Path] = ()) -> None:
        """Moves all the outputs beside the target, and removes the `obsolete` files there; or else changes nothing."""
        done: list[tuple[Path, Path]] = []
        mark = self.folder.with_suffix(_FINISHED)
        try:
            mark.touch()
            for source, destination in self._moves(outputs, obsolete):
                source.replace(destination)
                done.append((source, destination))
        except BaseException as error:
            with suppress(OSError):
                for source, destination in reversed(done):
                    destination.replace(source)
            if not isinstance(error, OSError):
                raise
            raise CheckpointError(
                f"cannot move the finished {outputs[0].name} into {self.target.parent}: {error.strerror}. "
                f"It is kept as {outputs[0]}"
            ) from error
        mark.unlink()


def _clear(area: Path) -> None:
    """Removes the unfinished attempts. The caller holds the area's lock."""
    for attempt in area.iterdir():
        if attempt.is_dir() and not attempt.with_suffix(_FINISHED).exists():
            shutil.rmtree(attempt, ignore_errors=True)


def clear_leftovers(folder: Path) -> None:
    """Removes what this host's killed writers left. Other hosts' work stays, since their locks may not show here."""
    for area in {attempt.parent for attempt in folder.glob(f"*{SUFFIX}/{_host()}-*")}:
        with suppress(CheckpointError, OSError):
            with locked(area):
                _clear(area)
            area.rmdir()


@contextmanager
def staging(target: Path, wait: bool = False) -> Iterator[Attempt]:
    """Unless it may `wait`, a second writer of the same target is refused."""
    area = target.with_name(target.name + SUFFIX)
    attempt = Attempt(target, area / f"{_host()}-{secrets.token_hex(4)}")
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, area)
        try:
            stack.enter_context(locked(area, wait))
        except FolderInUse:
            raise FolderInUse(f"another process is writing {target}") from None
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(str(area), str(target))) from error
        try:
            _clear(area)
            for kept in filter(Path.is_dir, area.iterdir()):
                warnings.warn(f"{kept} holds finished work that never reached its place", stacklevel=1)
            stack.callback(_clear, area)
            attempt.folder.mkdir()
            yield attempt
        except OSError as error:
            raise CheckpointError(f"cannot write {target}: {error.strerror}") from error


def _remove_if_empty(area: Path) -> None:
    with suppress(OSError):
        area.rmdir()


# Small files, and folders, that appear whole or not at all. In a job, only process 0 writes them.


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    if jax.process_index():
        with open(os.devnull, "wb") as nowhere:
            yield nowhere
        return
    if in_bucket(path):  # where an object appears only once all of it has arrived
        yield (content := io.BytesIO())
        with reaching(path):
            path.write_bytes(content.getvalue())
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
    """Refuses a folder that has content. A lock does not count, nor does what a killed process left half written."""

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


# Filling large files in any order.

Table = Mapping[str, tuple[str, tuple[int, ...]]]  # by a tensor's name, its type and shape
Write = Callable[[str, int, np.ndarray], None]  # to this tensor, from this byte on; safe in any thread


def require_space(what: object, size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(f"{what} needs {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free")


def write_at(path: Path, start: int, data: np.ndarray) -> None:
    """Writes in row-major order, whatever the array's order in memory. It is safe in any thread."""
    with path.open("r+b") as file:
        file.seek(start)
        file.write(np.ascontiguousarray(data).view(np.uint8).data)


def flush(paths: Iterable[Path]) -> None:
    """Syncs the files to disk. A network file system may report only now that it is full."""
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file)

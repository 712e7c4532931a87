"""Keeping a folder to one writer. The system frees a lock when its process ends, however that happens."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import jax

from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_first_process

LOCK = ".partial-lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre, unless it is mounted with them
T = TypeVar("T")


class FolderInUse(CheckpointError):
    """Another writer holds its lock."""


def _take(lock: Path, wait: bool) -> int | None:
    """Its descriptor, or None if the last holder removed the file meanwhile, which makes a lock on it worthless."""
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
    """Makes the folder if need be. Unless it may `wait`, a second writer is refused."""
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

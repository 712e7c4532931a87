"""Compiled programs are kept on disk from one process to the next, by JAX's own cache.

JAX has one folder for the whole process. Unless the user has named it, it is ours only while moejax may be compiling.
"""

import os
import shutil
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache  # only to tell whether an entry is whole
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from moejax.paths import cache_folder

MOST_BYTES, MOST_FILES = 1 << 30, 8192
_LEAST_FREE_BYTES = 1 << 30  # of the disk
_TIDY_EVERY_SECONDS = 600
_CLOCK_SLACK_SECONDS = 2  # some file systems keep no finer times
_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_USUAL_LEAST_SECONDS = 1  # JAX keeps no program that compiles sooner, and most of ours do


def _is_whole(entry: Path) -> bool:
    try:
        return bool(compilation_cache.decompress_executable(entry.read_bytes()))
    except Exception:  # each kind of compression has errors of its own
        return False


def tidy(folder: Path) -> None:
    """Removes what a kill or a full disk has cut short, which JAX would never replace; then the least lately used."""
    stamp = folder / "tidied"
    since = stamp.stat().st_mtime - _CLOCK_SLACK_SECONDS if stamp.exists() else 0
    stamp.touch()
    kept = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # another process is tidying too
            status = path.stat()
            if path.name.endswith("-cache") and status.st_mtime >= since and not _is_whole(path):
                path.unlink()
            elif path != stamp and path.is_file():
                kept.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    kept.sort(reverse=True)
    totals = accumulate(size for _, size, _ in kept)
    for count, (total, (*_, path)) in enumerate(zip(totals, kept, strict=True)):
        if total > MOST_BYTES or count >= MOST_FILES:
            path.unlink(missing_ok=True)


@lru_cache(maxsize=1)
def _is_usable(folder: Path, period: int) -> bool:
    """The folder is tidied once in each `period`. Only its owner may enter it, since programs are native code."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tidy(folder)
        problem = None if shutil.disk_usage(folder).free > _LEAST_FREE_BYTES else "its disk is nearly full"
    except OSError as error:
        problem = error.strerror
    if problem:
        warnings.warn(f"compiled programs are not kept in {folder}: {problem}; XDG_CACHE_HOME moves it", stacklevel=1)
    return not problem


def _wanted_settings() -> dict[str, Any]:
    config: Any = jax.config
    if not config.jax_enable_compilation_cache:
        return {}
    is_chosen = getattr(config, _LEAST_SECONDS) != _USUAL_LEAST_SECONDS or _LEAST_SECONDS.upper() in os.environ
    wanted: dict[str, Any] = {} if is_chosen else {_LEAST_SECONDS: 0}
    if getattr(config, _FOLDER):
        return wanted
    # Only a job's first process writes. Hosts with folders of their own would differ in what they must compile.
    if jax.distributed.is_initialized():
        return {}
    folder, period = cache_folder("programs"), int(time.monotonic() // _TIDY_EVERY_SECONDS)
    return wanted | {_FOLDER: str(folder)} if _is_usable(folder, period) else {}


def _update(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if _FOLDER in settings:
        reset_cache()  # or JAX would go on with the folder that it first opened


class _Loan:
    """Of JAX's settings, for as long as any thread is within `keeping_programs`."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.RLock(), 0
        self._ours: dict[str, Any] = {}
        self._theirs: dict[str, Any] = {}

    def take(self) -> None:
        with self._lock:
            if not self._holders:
                self._ours = _wanted_settings()
                self._theirs = {name: getattr(jax.config, name) for name in self._ours}
                _update(self._ours)
            self._holders += 1

    def give_back(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:  # what the user has changed meanwhile stays
                untouched = [name for name, value in self._ours.items() if getattr(jax.config, name) == value]
                _update({name: self._theirs[name] for name in untouched})


_loan = _Loan()


@contextmanager
def keeping_programs() -> Iterator[None]:
    """Around whatever may compile. It takes microseconds."""
    _loan.take()
    try:
        yield
    finally:
        _loan.give_back()

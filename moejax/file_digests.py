"""A digest of every byte of some files, which moving or copying them leaves as it is."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from moejax.digests import digest
from moejax.errors import CheckpointError
from moejax.paths import cache_folder

_SEGMENT = 64 << 20  # for one thread. A part of the digest's definition
_BUFFER = 1 << 19  # which stays in the processor's cache
_LEAST_REMEMBERED = 64 << 20


def _segment_digest(path: Path, start: int) -> str:
    summary, buffer, left = xxhash.xxh3_128(), memoryview(bytearray(_BUFFER)), _SEGMENT
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            summary.update(buffer[:count])
            left -= count
    return summary.hexdigest()


def _read_digest(paths: Sequence[Path], sizes: Sequence[int]) -> str:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        pending = [
            [pool.submit(_segment_digest, path, start) for start in range(0, size, _SEGMENT)]
            for path, size in zip(paths, sizes, strict=True)
        ]
    return digest([[segment.result() for segment in file] for file in pending])


def files_identity(paths: Sequence[Path]) -> dict[str, object]:
    """Large files are read once: their digest is remembered until the file system shows any change to them.

    That includes the time of their last change of status, which no program can set back.
    """
    try:
        stats = [path.stat() for path in paths]
        sizes = [stat.st_size for stat in stats]
        stamps = [
            [os.path.realpath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            for path, stat in zip(paths, stats, strict=True)
        ]
        note, found = cache_folder("digests") / digest(stamps), ""
        with suppress(OSError, UnicodeError):
            found = note.read_text()
        if len(found) != len(note.name):  # absent, or half written
            found = _read_digest(paths, sizes)
            if sum(sizes) >= _LEAST_REMEMBERED:
                with suppress(OSError):  # they will only be read again
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.write_text(found)
    except OSError as error:
        raise CheckpointError(f"{error.filename}: {error.strerror}") from error
    return {"bytes": sum(sizes), "digest": found}

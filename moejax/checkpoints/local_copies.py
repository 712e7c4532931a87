"""Formats that are written or read in any order need a disk. For a bucket, they pass through a temporary folder."""

import fnmatch
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from moejax.background import in_background
from moejax.errors import CheckpointError
from moejax.parallel.job import done_on_first_process, when_all_finish
from moejax.paths import cache_folder, file_system, in_bucket, names_in, reaching


class LocalCopy:
    """A local copy of some files of a folder, or the folder itself if it is local.

    In a job, every process makes the same calls.
    """

    def __init__(self, folder: Path, local: Path) -> None:
        self.folder, self.local = folder, local
        self._shared: set[Path] = set()

    def _upload(self) -> None:
        with reaching(self.folder):
            for path in sorted(set(filter(Path.is_file, self.local.rglob("*"))) - self._shared):
                target = self.folder / path.relative_to(self.local).as_posix()
                file_system(target).put_file(os.fspath(path), os.fspath(target))
                self._shared.add(path)

    def upload(self) -> None:
        """Uploads the new files that process 0 has written."""
        if in_bucket(self.folder):
            done_on_first_process(self._upload)

    def _download(self, pattern: str) -> None:
        with reaching(self.folder):
            for name in fnmatch.filter(names_in(self.folder), pattern):
                if not (path := self.local / name).exists():
                    file_system(self.folder).get_file(os.fspath(self.folder / name), os.fspath(path))
                    self._shared.add(path)

    def fetch(self, pattern: str) -> None:
        """Gives every process the files that match, including any that process 0 has just written."""
        self.upload()
        if in_bucket(self.folder):
            when_all_finish(in_background(lambda: self._download(pattern)))


@contextmanager
def local_copy(folder: Path) -> Iterator[LocalCopy]:
    if not in_bucket(folder):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot write {folder}: {error.strerror}") from error
        yield LocalCopy(folder, folder)
        return
    (home := cache_folder("buckets")).mkdir(parents=True, exist_ok=True)  # the usual place may be small, or in memory
    with TemporaryDirectory(dir=home) as local:
        yield LocalCopy(folder, Path(local))

"""Where an output is written before it gets its name: in `NAME.moejax-partial/`, beside its place.

That folder's lock keeps the name to one writer. Each attempt works in a folder of its own within it. What a killed
attempt leaves is removed by a later one, but a finished attempt that could not be moved into place is never removed.
"""

import secrets
import shutil
import socket
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from moejax.checkpoints.locks import FolderInUse, locked
from moejax.errors import CheckpointError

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
    """The caller holds its lock."""
    for attempt in area.iterdir():
        if attempt.is_dir() and not attempt.with_suffix(_FINISHED).exists():
            shutil.rmtree(attempt, ignore_errors=True)


def clear_leftovers(folder: Path) -> None:
    """Of this host's killed writers. Another host's lock might not be seen from here, so its work is left alone."""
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

"""The folder in which a training keeps its checkpoints: one that is named, or for a long training one of its own.

Beside the checkpoints it holds `training.json`, which says what is being trained. Version 1 says less of that.
"""

import os
import secrets
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax

from moejax.background import in_background
from moejax.checkpoints.identity import Identity
from moejax.checkpoints.output import LOCK, locked, on_first_process, require_unused, write_json, write_text
from moejax.errors import CheckpointError, MoejaxError
from moejax.kernels.memory import free_host_bytes
from moejax.parallel.job import done_on_first_process, read_on_first_process, true_on_first_process, when_all_finish
from moejax.paths import absolute, in_bucket, refreshed, remove_folder
from moejax.settings import read_json, read_text
from moejax.training.checkpoints import Checkpoints
from moejax.training.identity import OLD_DEFAULTS, TrainingIdentity, with_old_defaults
from moejax.training.trainer import Progress

_MANIFEST, _WRITER = "training.json", ".partial-writer"
_FORMAT_VERSION = 2
_SECONDS_TO_APPEAR = 60  # for which NFS may remember that a file was absent
_UNNAMED_FOLDERS = Path("runs/checkpoints")
_SECONDS_BETWEEN_UNNAMED = 600


def begun_with(folder: Path | None) -> dict[str, Any]:
    """The settings whose defaults depend on the release or on the mesh, as the training in this folder has them."""
    if folder is None or not true_on_first_process((refreshed(folder) / _MANIFEST).exists()):
        return {}
    stored = read_json(folder / _MANIFEST)
    stored.require_version(_FORMAT_VERSION)
    identity = with_old_defaults(stored.table("identity"))
    return {name: identity[name] for name in (*OLD_DEFAULTS, "batch_size") if name in identity}


def _require_same_work(manifest: Path, wanted: TrainingIdentity) -> int:
    """Checks that the manifest is of this training, and returns its format version."""
    stored = read_json(manifest)
    stored.require_version(_FORMAT_VERSION)
    version = stored.get("format_version", int)
    if differing := wanted.differences(stored.table("identity"), version):
        raise CheckpointError(
            f"{manifest.parent} holds a fine-tuning that differs in its {differing}; name a new folder, or pass "
            "allow_mismatch=True to go on from it even so"
        )
    return int(version)


def _require_shared(folder: Path) -> None:
    """Checks that this process sees the same folder as process 0, by waiting for that one's lock to appear."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (folder / LOCK).exists():
        if time.monotonic() > deadline:
            raise CheckpointError(f"{folder} is not the folder that process 0 sees; name a shared one, or a bucket")
        time.sleep(0.2)


def _require_latest_writer(folder: Path, token: str) -> None:
    if read_text(refreshed(folder / _WRITER)) != token:
        raise CheckpointError(f"another training has started in {folder}, so this one ends")


def _require_room_on_host(progress: Progress) -> None:
    """Checks that the host has memory for a checkpoint's copy, or the system could kill the process."""
    shards = (shard for array in jax.tree.leaves((progress.state, progress.best)) for shard in array.addressable_shards)
    if (size := sum(shard.data.nbytes for shard in shards if shard.replica_id == 0)) > (free := free_host_bytes()):
        raise CheckpointError(f"one takes {size / 1e9:.1f} GB of the host's memory, and {free / 1e9:.1f} GB are free")


class NamedFolder:
    """The user's folder of checkpoints, locked while the `stack` lasts. One with no steps left is only read."""

    def __init__(self, folder: Path, wanted: TrainingIdentity, allow_mismatch: bool, stack: ExitStack) -> None:
        folder, settings = folder if in_bucket(folder) else folder.resolve(), wanted.work.settings
        self.path, self.checkpoints = folder, Checkpoints(folder, wanted.work.model, settings.keep_every)
        # Written with the next checkpoint, so that an attempt that fails before then leaves the folder as it was.
        self._unrecorded: Identity | None = None
        self._validates_alike = True  # or else the stored validation losses could not be set against new ones

        self.checkpoints.find_latest()
        if not (is_finished := self.checkpoints.latest_step >= (settings.steps or 0)):
            stack.enter_context(on_first_process(locked(folder)))
            stack.callback(self.checkpoints.give_up)
            if not in_bucket(folder):
                when_all_finish(in_background(partial(_require_shared, folder)))
        version = self._version_if_ours(wanted, allow_mismatch)
        if is_finished:
            return
        if in_bucket(folder):  # which has no locks, so there the training that started last has it
            done_on_first_process(partial(write_text, folder / _WRITER, token := secrets.token_hex(16)))
            self.checkpoints.require_ours = partial(_require_latest_writer, folder, token)
        self.checkpoints.remove_unfinished()
        self.checkpoints.find_latest()  # a training that was ending may have written another
        if version != _FORMAT_VERSION:
            self._unrecorded = wanted.identity()

    def _version_if_ours(self, wanted: TrainingIdentity, allow_mismatch: bool) -> int | None:
        if not true_on_first_process((manifest := self.path / _MANIFEST).exists()):
            done_on_first_process(partial(require_unused, self.path))
        elif not allow_mismatch:
            return _require_same_work(manifest, wanted)
        else:
            stored = read_json(manifest).table("identity").values
            self._validates_alike = all(stored.get(key) == own for key, own in wanted.additions().items())
        return None

    def restore(self, fresh: Progress, most_steps: int) -> Progress:
        return self.checkpoints.restore(fresh, most_steps, self._validates_alike)

    def claim(self) -> None:
        """Checks that the folder is still ours before a write. The first call also writes the manifest."""
        done_on_first_process(self.checkpoints.require_ours)
        if self._unrecorded:
            facts = {"format_version": _FORMAT_VERSION, "identity": self._unrecorded}
            done_on_first_process(partial(write_json, self.path / _MANIFEST, facts))
            self._unrecorded = None

    def save(self, progress: Progress) -> None:
        self.claim()
        if self.checkpoints.latest_step < len(progress.history.rows):  # a step that stops may have been saved already
            self.checkpoints.save(progress)

    def finish(self) -> None:
        self.checkpoints.finish()


class UnnamedFolder:
    """The folder of a training that was given none. It is made at the first checkpoint, and removed at the end.

    Nobody asked for it, so trouble with it is a warning, and ends no training.
    """

    def __init__(self, wanted: TrainingIdentity, stack: ExitStack) -> None:
        self._wanted, self._stack, self._home = wanted, stack, absolute(_UNNAMED_FOLDERS)
        self._folder: NamedFolder | None = None
        self._last_saved, self._has_failed = time.monotonic(), False

    @property
    def path(self) -> Path | None:
        return None if self._has_failed or self._folder is None else self._folder.path

    @property
    def is_due(self) -> bool:
        return not self._has_failed and time.monotonic() - self._last_saved >= _SECONDS_BETWEEN_UNNAMED

    def _open(self, name: str) -> NamedFolder:
        with ExitStack() as stack:
            folder = NamedFolder(self._home / name, self._wanted, False, stack)
            self._stack.enter_context(stack.pop_all())
        return folder

    def restore(self, fresh: Progress, most_steps: int) -> Progress:
        """Resumes from a folder that the same training left. GRPO never does: rewards cannot be fully compared."""
        names = read_on_first_process(lambda: b"/".join(os.fsencode(path.name) for path in self._home.glob("*")))
        if not names or "reward" in self._wanted.work.data.identity:
            return fresh
        own = self._wanted.short_name()
        for name in (name for name in os.fsdecode(names).split("/") if name.startswith(own)):
            try:
                progress = (folder := self._open(name)).restore(fresh, most_steps)
            except MoejaxError as error:  # it is of other work, in use or damaged
                print(f"Not going on from an earlier training: {str(error).partition('; ')[0]}", file=sys.stderr)
                continue
            self._folder = folder
            print(f"Going on from step {len(progress.history.rows):,} in {folder.path}", file=sys.stderr)
            return progress
        return fresh

    def _try(self, action: Callable[[], None]) -> None:
        try:
            if not self._has_failed:
                action()
        except MoejaxError as error:
            self._has_failed = True
            warnings.warn(f"this training keeps no checkpoints, since {error}", stacklevel=1)
            if self._folder is not None:  # or half a checkpoint could leave the disk full
                self._folder.checkpoints.give_up()
                with suppress(MoejaxError):
                    self._folder.checkpoints.remove_unfinished()

    def _save(self, progress: Progress) -> None:
        if self._folder is not None:
            self._folder.finish()  # which frees the last one's copy
        when_all_finish(in_background(partial(_require_room_on_host, progress)))
        if self._folder is None:
            suffix = read_on_first_process(lambda: secrets.token_hex(3).encode()).decode()
            self._folder = self._open(f"{self._wanted.short_name()}-{suffix}")
            print(f"Until this training ends, its checkpoints are in {self._folder.path}", file=sys.stderr)
        self._folder.save(progress)

    def save(self, progress: Progress) -> None:
        self._try(partial(self._save, progress))
        self._last_saved = time.monotonic()

    def finish(self) -> None:
        if self._folder is not None:
            self._try(self._folder.finish)

    def remove(self) -> None:
        if self._folder is not None and jax.process_index() == 0:
            with suppress(OSError):  # the trained model matters more
                remove_folder(self._folder.path)

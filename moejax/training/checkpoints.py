"""A training's checkpoints, written while it goes on. Experts are in their own order, so any mesh can resume them.

Each is a folder `step_N/`, with the arrays in `state/` and perhaps `best/`. Nothing is renamed, which a bucket cannot
do at once: a checkpoint counts from when it has its history.
"""

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moejax.background import in_background
from moejax.checkpoints.live import is_random_key
from moejax.checkpoints.output import write_text
from moejax.checkpoints.sharded_arrays import OwnShards, join_shards, own_shards, read_shards, write_own_shards
from moejax.decoder import Decoder
from moejax.errors import CheckpointError
from moejax.parallel import WeightSpec
from moejax.parallel.job import done_on_first_process, read_on_first_process, when_all_finish
from moejax.parallel.mesh import occupants
from moejax.paths import names_in, reaching, refreshed, remove_folder
from moejax.roles import EXPERT_MAP
from moejax.training.history import History
from moejax.training.parameters import is_by_expert
from moejax.training.stored_history import HISTORY, read_history, write_history
from moejax.training.trainer import Progress

_KEPT = "kept"  # marks one that is never removed, whatever the settings are by then
_SECONDS_AFTER_A_FAILURE = 30  # that a job waits for its last checkpoint, which may need a process that is gone


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")


class Checkpoints:
    """The latest is kept, and any whose step is a multiple of `keep_every`. Every process of a job makes each call."""

    def __init__(self, folder: Path, model: Decoder, keep_every: int | None) -> None:
        self.folder, self._keep_every = folder, keep_every
        self._partition, self._config = model.runtime.partition, model.config
        self._expert_maps = {
            str(name[0]): np.asarray(row) for name, row in model.weights().items() if name[1] == EXPERT_MAP
        }
        self.latest_step = 0  # that is whole, or is being written
        self.require_ours: Callable[[], None] = lambda: None  # raises if another training has taken the folder
        self._steps_in_history = 0
        self._writing: Future[None] | None = None
        self._given_up = threading.Event()

    @contextmanager
    def _using_files(self) -> Iterator[None]:
        with reaching(self.folder):
            try:
                yield
            except OSError as error:
                raise CheckpointError(f"cannot use {self.folder}: {error.strerror or error}") from error

    def _steps(self) -> dict[int, bool]:
        """The steps that have a folder, and whether each one's checkpoint is complete."""
        with self._using_files():
            found = (re.fullmatch(r"step_(\d+)", name) for name in names_in(self.folder))
            return {int(each[1]): (self.folder / each[0] / HISTORY).exists() for each in found if each}

    def find_latest(self) -> None:
        def latest() -> bytes:
            return b"%d" % max((step for step, is_whole in self._steps().items() if is_whole), default=0)

        self.latest_step = int(read_on_first_process(latest))

    def remove_unfinished(self) -> None:
        """Removes what a killed training left, which could be taken for a part of the next checkpoint."""
        done_on_first_process(lambda: self._remove([step for step, is_whole in self._steps().items() if not is_whole]))

    def _remove(self, steps: list[int]) -> None:
        for folder in (self.folder / f"step_{step}" for step in steps):
            with self._using_files():
                (folder / HISTORY).unlink(missing_ok=True)  # first, so that what is left never counts as whole
                if refreshed(folder).exists():
                    remove_folder(folder)

    def _remove_before(self, step: int) -> None:
        """Removes older checkpoints. One that cannot be removed is tried again after the next checkpoint."""
        try:
            with self._using_files():
                older = [each for each in self._steps() if each < step]
                self._remove([each for each in older if not (self.folder / f"step_{each}" / _KEPT).exists()])
        except CheckpointError as error:
            warnings.warn(f"an old checkpoint is still there: {error}", stacklevel=1)

    # The arrays, by name and in the experts' own order.

    def _expert_map_of(self, path: tuple[Any, ...], leaf: Any) -> Any:
        """The placement of a stack of experts on a mesh, or None. Its layer is one of the keys in its path."""
        keys = [str(getattr(step, "key", "")) for step in path]
        if not all(is_by_expert(key, leaf) for key in keys):
            return None
        return next((self._expert_maps[key] for key in keys if key in self._expert_maps), None)

    def _as_stored(self, path: tuple[Any, ...], leaf: Any) -> Any:
        if (expert_map := self._expert_map_of(path, leaf)) is None:
            return jax.random.key_data(leaf) if is_random_key(leaf) else leaf
        return self._partition.unplace(WeightSpec("gate", "F32", (len(expert_map), *leaf.shape[1:])), leaf, expert_map)

    def _as_held(self, path: tuple[Any, ...], leaf: Any, stored: Any) -> Any:
        if is_random_key(leaf):
            return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(leaf))
        expert_map = self._expert_map_of(path, leaf)
        if expert_map is None or np.array_equal(expert_map, np.arange(len(leaf))):
            return stored
        places = occupants(expert_map, self._partition.splits.devices, range(len(expert_map)))
        return jax.device_put(self._partition.take_experts(stored, places), leaf.sharding)

    def _read_arrays(self, folder: Path, like: Any) -> Any:
        def wanted(array: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

        shapes = {_name(path): wanted(self._as_stored(path, leaf)) for path, leaf in jax.tree.leaves_with_path(like)}
        arrays = when_all_finish(in_background(partial(read_shards, folder, shapes)))
        return jax.tree.map_with_path(lambda path, leaf: self._as_held(path, leaf, arrays.pop(_name(path))), like)

    def restore(self, fresh: Progress, most_steps: int, with_validation: bool) -> Progress:
        """Reads the latest complete checkpoint. If there is none, it returns `fresh`."""
        if not self.latest_step:
            return fresh
        if self.latest_step > most_steps:
            raise CheckpointError(
                f"{self.folder} is at step {self.latest_step} already, past the {most_steps} asked for"
            )
        folder = refreshed(self.folder / f"step_{self.latest_step}")
        reading = in_background(partial(read_history, folder, self._config))
        history, self._steps_in_history, position = when_all_finish(reading)
        if len(history.rows) != self.latest_step:
            raise CheckpointError(f"{folder} is damaged: its history has {len(history.rows):,} steps")
        state = self._read_arrays(folder / "state", fresh.state)
        if not with_validation:
            return Progress(state, replace(history, validation=[]), None, position)
        best = self._read_arrays(folder / "best", state.trained) if (folder / "best").exists() else None
        return Progress(state, history, best, position)

    # Writing.

    def _write(self, arrays: dict[str, dict[str, OwnShards]], history: History, position: Any) -> None:
        step = len(history.rows)
        folder = self.folder / f"step_{step}"
        for name in arrays:
            write_own_shards(folder / name, arrays[name])
        if jax.process_index():
            return
        for name in arrays:
            join_shards(folder / name, self._given_up)
        self.require_ours()
        with self._using_files():
            if self._keep_every and step % self._keep_every == 0:
                write_text(folder / _KEPT, "")
            self._steps_in_history = write_history(folder, history, self._steps_in_history, position)
        self._remove_before(step)

    def save(self, progress: Progress) -> None:
        """It waits for the checkpoint before, and for a copy into the host's memory, but not for the disk."""
        self.finish()
        arrays = {
            name: {
                _name(path): own_shards(self._as_stored(path, leaf)) for path, leaf in jax.tree.leaves_with_path(tree)
            }
            for name, tree in {"state": progress.state, "best": progress.best}.items()
            if tree is not None
        }
        live = progress.history
        history = History(list(live.rows), list(live.validation), list(live._loads))
        self.latest_step = len(history.rows)
        self._writing = in_background(partial(self._write, arrays, history, progress.position))

    def finish(self) -> None:
        """Waits until the latest is whole, however long that takes."""
        writing, self._writing = self._writing, None
        if writing is not None:
            try:
                when_all_finish(writing)
            finally:
                self._writing = None if writing.done() else writing

    def give_up(self) -> None:
        """Stops waiting for the writer after an error, when the processes can no longer count on each other."""
        if self._writing is not None:
            wait([self._writing], _SECONDS_AFTER_A_FAILURE if jax.process_count() > 1 else None)
            self._given_up.set()

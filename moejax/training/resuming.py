"""A fine-tuning's checkpoints. Experts are in their own order, so any mesh can resume them.

The folder holds `training.json`, which says what is being trained, and `step_N/`, an Orbax checkpoint with
`history.json`. Version 1 differs only in that it says less of what is being trained.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moejax.checkpoints.atomic import require_unused, write_json, writing_folder
from moejax.checkpoints.locks import locked, on_first_process
from moejax.checkpoints.saved.writer import write_with_orbax
from moejax.checkpoints.settings import read_json
from moejax.errors import CheckpointError
from moejax.model import Decoder
from moejax.model.identity import Identity
from moejax.model.weights import SLOTS
from moejax.parallel import WeightSpec
from moejax.parallel.job import from_first_process, true_on_first_process, wait_for_all
from moejax.parallel.placement import occupants
from moejax.parallel.watchdog import watched
from moejax.training.identity import Work
from moejax.training.optimizing import State

_MANIFEST = "training.json"
_FORMAT_VERSION = 2
Rows = list[dict[str, float]]


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")


class Checkpoints:
    """Only the latest is kept. In a job, all processes must see the same folder."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        self._folder, self._partition = folder, model.setup.partition
        self._slots = {str(name[0]): np.asarray(row) for name, row in model.weights().items() if name[1] == SLOTS}
        # Written with the next checkpoint, so that an attempt that fails before then leaves the folder as it was.
        self.unrecorded: Identity | None = None

    def latest_step(self) -> int:
        """0 if there is none."""
        return int(from_first_process(str(max(self._steps(), default=0)).encode()))

    def _steps(self) -> list[int]:
        paths = self._folder.glob("step_*")
        return [int(found[1]) for path in paths if (found := re.fullmatch(r"step_(\d+)", path.name))]

    def _slots_of(self, path: tuple[Any, ...], leaf: Any) -> Any:
        """For a stack of experts on a mesh. Its layer is one of the keys on the way to it."""
        keys = (getattr(step, "key", None) for step in path)
        return next((self._slots[key] for key in keys if key in self._slots), None) if leaf.ndim == 3 else None

    def _arrays(self, state: State) -> dict[str, Any]:
        def in_own_order(leaf: Any, slots: Any) -> Any:
            if slots is None:
                return leaf
            return self._partition.unplace(WeightSpec("gate", "F32", (len(slots), *leaf.shape[1:])), leaf, slots)

        leaves = jax.tree.leaves_with_path(state)
        return {_name(path): in_own_order(leaf, self._slots_of(path, leaf)) for path, leaf in leaves}

    def save(self, state: State, rows: Rows) -> None:
        if self.unrecorded:
            write_json(self._folder / _MANIFEST, {"format_version": _FORMAT_VERSION, "identity": self.unrecorded})
            self.unrecorded = None
        with writing_folder(self._folder / f"step_{len(rows)}") as partial:
            write_with_orbax(partial / "state", self._arrays(state))
            write_json(partial / "history.json", {"rows": rows})
        if jax.process_index() == 0:
            for step in self._steps():
                if step < len(rows):
                    shutil.rmtree(self._folder / f"step_{step}")
        wait_for_all()

    def restore(self, like: State, most_steps: int) -> tuple[State, Rows]:
        """The latest whole one, or else `like` itself."""
        import orbax.checkpoint as orbax

        if not (step := self.latest_step()):
            return like, []
        if step > most_steps:
            raise CheckpointError(f"{self._folder} is at step {step} already, past the {most_steps} asked for")
        folder = self._folder / f"step_{step}"
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), self._arrays(like))
        wanted = orbax.args.PyTreeRestore(shapes, orbax.checkpoint_utils.construct_restore_args(shapes))
        try:
            with watched(), orbax.Checkpointer(orbax.PyTreeCheckpointHandler()) as checkpointer:
                arrays = checkpointer.restore(folder / "state", wanted)
        except Exception as error:  # Orbax raises plain exceptions
            reason = str(error).partition(" [")[0][:300]
            raise CheckpointError(f"{folder} is damaged, or was made with another optimizer: {reason}") from error

        def in_slots(path: tuple[Any, ...], leaf: Any) -> Any:
            array, slots = arrays.pop(_name(path)), self._slots_of(path, leaf)
            if slots is None:
                return array
            return self._partition.pick_experts(
                array, occupants(slots, self._partition.splits.devices, range(len(slots)))
            )

        return jax.tree.map_with_path(in_slots, like), read_json(folder / "history.json").get_list("rows", dict)


def _require_same_work(manifest: Path, work: Work) -> int:
    """Gives the manifest's version."""
    stored = read_json(manifest)
    stored.require_version(_FORMAT_VERSION)
    version = stored.get("format_version", int)
    if differing := work.differences(stored.table("identity"), version):
        raise CheckpointError(
            f"{manifest.parent} holds a fine-tuning that differs in its {differing}; name a new folder, or pass "
            "allow_mismatch=True to go on from it even so"
        )
    return int(version)


@contextmanager
def opened_checkpoints(folder: Path, model: Decoder, work: Work, allow_mismatch: bool) -> Iterator[Checkpoints]:
    """Keeps the folder to this work and this process. One with no steps left to take is only read."""
    checkpoints, manifest = Checkpoints(folder.resolve(), model), folder / _MANIFEST
    finished = checkpoints.latest_step() >= work.settings.steps
    with on_first_process(nullcontext() if finished else locked(folder)):
        version = None
        if not true_on_first_process(manifest.exists()):
            require_unused(folder)
        elif allow_mismatch:
            read_json(manifest).require_version(_FORMAT_VERSION)
        else:
            version = _require_same_work(manifest, work)
        if version != _FORMAT_VERSION and not finished:
            checkpoints.unrecorded = work.identity()
        wait_for_all()  # until all have looked at the folder as it was
        yield checkpoints

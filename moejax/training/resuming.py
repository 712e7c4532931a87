"""A fine-tuning's checkpoints. Experts are in their own order, so any mesh can resume them.

The folder holds `training.json`, which says what is being trained, and `step_N/`, an Orbax checkpoint with
`history.json`. Version 1 differs only in that it says less of what is being trained.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from moejax.checkpoints.identity import LAYOUTS, Identity, differences, fingerprint, model_identity
from moejax.checkpoints.output import locked, on_first_process, require_unused, write_json, writing_folder
from moejax.checkpoints.saved import write_with_orbax
from moejax.checkpoints.settings import Settings, read_json
from moejax.decoder import Decoder
from moejax.digests import computation_of, unusual_fields
from moejax.errors import CheckpointError
from moejax.parallel import WeightSpec
from moejax.parallel.job import from_first_process, true_on_first_process, wait_for_all, watched
from moejax.parallel.mesh import occupants
from moejax.roles import EXPERT_MAP
from moejax.training.data import Dataset
from moejax.training.optimizer import State
from moejax.training.parameters import is_by_expert
from moejax.training.settings import Training

# What must stay the same for a fine-tuning to resume. The mesh, the backend and the files' places may change.


def _optimizer_digest(optimizer: optax.GradientTransformation, parameters: Any) -> str:
    """Of its first state and its rule, with any schedule or mask."""

    def first_step(gradients: Any, parameters: Any) -> Any:
        return optimizer.update(gradients, optimizer.init(parameters), parameters)

    return computation_of(first_step, parameters, parameters).digest


@dataclass(frozen=True)
class TrainingIdentity:
    model: Decoder
    teacher: Decoder | None
    data: Dataset
    settings: Training
    optimizer: optax.GradientTransformation | None
    parameters: Any  # their shapes, which no mesh has padded

    def _fixed_settings(self) -> dict[str, Any]:
        """Under a constant schedule, a finished run can be extended."""
        free = {"checkpoint_every"} | ({"steps"} if self.settings.schedule == "constant" else set())
        fixed = {name: value for name, value in unusual_fields(self.settings).items() if name not in free}
        return dict(json.loads(json.dumps(fixed)))  # with lists for tuples, as they are stored

    def _of_model(self, model: Decoder, owner: str, stored: Settings | None) -> Identity:
        layout = stored.choice(f"{owner} layout", LAYOUTS, "file") if stored else None
        found = model_identity(model, layout, [(self.settings.batch_size or 1, length) for length in self.data.lengths])
        return {f"{owner} {key}": value for key, value in found.items() if key not in ("backend", "dtype")}

    def identity(self, stored: Settings | None = None) -> Identity:
        """In a form that can be compared with the `stored` one, if there is one."""
        found = self._of_model(self.model, "model's", stored) | self.data.identity | self._fixed_settings()
        if self.teacher:
            found |= self._of_model(self.teacher, "teacher's", stored)
        if self.optimizer:
            found["optimizer"] = _optimizer_digest(self.optimizer, self.parameters)
        return found

    def _identity_in_version_1(self) -> Identity:
        found = {"model": fingerprint(self.model, any_layout=True), "data": self.data.identity["data"]}
        if self.teacher:
            found["teacher"] = fingerprint(self.teacher, any_layout=True)
        return found | self._fixed_settings()

    def differences(self, stored: Settings, version: int) -> str:
        return differences(dict(stored.values), self.identity(stored) if version > 1 else self._identity_in_version_1())


_MANIFEST = "training.json"
_FORMAT_VERSION = 2
Rows = list[dict[str, float]]


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")


class Checkpoints:
    """Only the latest is kept. In a job, all processes must see the same folder."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        self._folder, self._partition = folder, model.runtime.partition
        self._expert_maps = {
            str(name[0]): np.asarray(row) for name, row in model.weights().items() if name[1] == EXPERT_MAP
        }
        # Written with the next checkpoint, so that an attempt that fails before then leaves the folder as it was.
        self.unrecorded: Identity | None = None

    def latest_step(self) -> int:
        """0 if there is none."""
        return int(from_first_process(str(max(self._steps(), default=0)).encode()))

    def _steps(self) -> list[int]:
        paths = self._folder.glob("step_*")
        return [int(found[1]) for path in paths if (found := re.fullmatch(r"step_(\d+)", path.name))]

    def _expert_map_of(self, path: tuple[Any, ...], leaf: Any) -> Any:
        """For a stack of experts on a mesh. Its layer is one of the keys on the way to it."""
        keys = [str(getattr(step, "key", "")) for step in path]
        if not all(is_by_expert(key, leaf) for key in keys):
            return None
        return next((self._expert_maps[key] for key in keys if key in self._expert_maps), None)

    def _arrays(self, state: State) -> dict[str, Any]:
        def in_own_order(leaf: Any, expert_map: Any) -> Any:
            if expert_map is None:
                return leaf
            return self._partition.unplace(
                WeightSpec("gate", "F32", (len(expert_map), *leaf.shape[1:])), leaf, expert_map
            )

        leaves = jax.tree.leaves_with_path(state)
        return {_name(path): in_own_order(leaf, self._expert_map_of(path, leaf)) for path, leaf in leaves}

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

        def as_placed(path: tuple[Any, ...], leaf: Any) -> Any:
            array, expert_map = arrays.pop(_name(path)), self._expert_map_of(path, leaf)
            if expert_map is None:
                return array
            return self._partition.take_experts(
                array, occupants(expert_map, self._partition.splits.devices, range(len(expert_map)))
            )

        return jax.tree.map_with_path(as_placed, like), read_json(folder / "history.json").get_list("rows", dict)


def _require_same_work(manifest: Path, wanted: TrainingIdentity) -> int:
    """Gives the manifest's version."""
    stored = read_json(manifest)
    stored.require_version(_FORMAT_VERSION)
    version = stored.get("format_version", int)
    if differing := wanted.differences(stored.table("identity"), version):
        raise CheckpointError(
            f"{manifest.parent} holds a fine-tuning that differs in its {differing}; name a new folder, or pass "
            "allow_mismatch=True to go on from it even so"
        )
    return int(version)


@contextmanager
def opened_checkpoints(
    folder: Path, model: Decoder, wanted: TrainingIdentity, allow_mismatch: bool
) -> Iterator[Checkpoints]:
    """Keeps the folder to this work and this process. One with no steps left to take is only read."""
    checkpoints, manifest = Checkpoints(folder.resolve(), model), folder / _MANIFEST
    finished = checkpoints.latest_step() >= wanted.settings.steps
    with on_first_process(nullcontext() if finished else locked(folder)):
        version = None
        if not true_on_first_process(manifest.exists()):
            require_unused(folder)
        elif allow_mismatch:
            read_json(manifest).require_version(_FORMAT_VERSION)
        else:
            version = _require_same_work(manifest, wanted)
        if version != _FORMAT_VERSION and not finished:
            checkpoints.unrecorded = wanted.identity()
        wait_for_all()  # until all have looked at the folder as it was
        yield checkpoints

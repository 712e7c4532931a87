"""A fine-tuning's checkpoints. Experts are in their own order, so any mesh can resume them.

The folder holds `training.json`, which says what is being trained, and `step_N/`. That has the Orbax checkpoints
`state/` and perhaps `best/`, with `history.json` and `loads.npy`. Version 1 says less of what is being trained, and has
neither `best/` nor `loads.npy`.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from moejax.checkpoints.identity import LAYOUTS, Identity, differences, fingerprint, model_identity
from moejax.checkpoints.output import locked, on_first_process, replacing, require_unused, write_json, writing_folder
from moejax.checkpoints.saved import write_with_orbax
from moejax.checkpoints.settings import Settings, open_file, read_json
from moejax.decoder import Decoder
from moejax.digests import computation_of, unusual_fields
from moejax.errors import CheckpointError
from moejax.parallel import WeightSpec
from moejax.parallel.job import from_first_process, true_on_first_process, wait_for_all, watched
from moejax.parallel.mesh import occupants
from moejax.roles import EXPERT_MAP
from moejax.training.history import History
from moejax.training.optimizer import State
from moejax.training.parameters import ModelParameters, is_by_expert
from moejax.training.settings import JOINED
from moejax.training.trainer import Progress, Work

# What must stay the same for a fine-tuning to resume. The mesh, the backend and the files' places may change.

_FREE_SETTINGS = {"steps", "epochs", "checkpoint_every", "validate_every", "keep_best", "tracker", "slots"}
# Those of version 1, whose manifests leave them out.
OLD_DEFAULTS = {"learning_rate": 1e-3, "warmup_steps": 0, "schedule": "constant", "packing": JOINED}


def _with_old_defaults(stored: Settings) -> Identity:
    identity = {key: value for key, value in stored.values.items() if key not in _FREE_SETTINGS}
    return identity if "packing" in identity else OLD_DEFAULTS | identity


def _optimizer_digest(optimizer: optax.GradientTransformation, parameters: Any) -> str:
    """Of its first state and its rule, with any schedule or mask."""

    def first_step(gradients: Any, parameters: Any) -> Any:
        return optimizer.update(gradients, optimizer.init(parameters), parameters)

    return computation_of(first_step, parameters, parameters).digest


@dataclass(frozen=True)
class TrainingIdentity:
    work: Work
    parameters: Any  # their shapes, which no mesh has padded

    @property
    def _teacher(self) -> Decoder | None:
        reference = self.work.loss.reference
        return None if reference is self.work.model else reference

    def _fixed_settings(self) -> dict[str, Any]:
        unusual = unusual_fields(self.work.settings)
        fixed = {name: value for name, value in unusual.items() if name not in _FREE_SETTINGS}
        return dict(json.loads(json.dumps(fixed)))  # with lists for tuples, as they are stored

    def _of_model(self, model: Decoder, owner: str, stored: Settings | None) -> Identity:
        layout = stored.choice(f"{owner} layout", LAYOUTS, "file") if stored else None
        shapes = [(self.work.settings.rows_at_once, length) for length in self.work.data.lengths]
        found = model_identity(model, layout, shapes)
        return {f"{owner} {key}": value for key, value in found.items() if key not in ("backend", "dtype")}

    def additions(self) -> Identity:
        """What version 1 could not train with."""
        validation = self.work.validation
        return {"loss": self.work.loss.name, "validation": validation.identity["data"] if validation else None}

    def identity(self, stored: Settings | None = None) -> Identity:
        """In a form that can be compared with the `stored` one, if there is one."""
        work = self.work
        found = self._of_model(work.model, "model's", stored) | work.data.identity | self._fixed_settings()
        if self._teacher:
            found |= self._of_model(self._teacher, "teacher's", stored)
        if work.optimizer:
            found["optimizer"] = _optimizer_digest(work.optimizer, self.parameters)
        return found | self.additions()

    def _identity_in_version_1(self) -> Identity:
        found = {"model": fingerprint(self.work.model, any_layout=True), "data": self.work.data.identity["data"]}
        if self._teacher:
            found["teacher"] = fingerprint(self._teacher, any_layout=True)
        return found | self._fixed_settings() | self.additions()

    def differences(self, stored: Settings, version: int) -> str:
        own = self.identity(stored) if version > 1 else self._identity_in_version_1()
        return differences(_with_old_defaults(stored), own)


_MANIFEST, _LOADS = "training.json", "loads.npy"
_FORMAT_VERSION = 2


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")


class Checkpoints:
    """Only the latest is kept. In a job, all processes must see the same folder."""

    def __init__(self, folder: Path, model: Decoder) -> None:
        self._folder, self._partition, self._config = folder, model.runtime.partition, model.config
        self._expert_maps = {
            str(name[0]): np.asarray(row) for name, row in model.weights().items() if name[1] == EXPERT_MAP
        }
        # Written with the next checkpoint, so that an attempt that fails before then leaves the folder as it was.
        self.unrecorded: Identity | None = None
        self.validates_alike = True  # or else the stored validation losses could not be set against new ones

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

    def _arrays(self, state: State | ModelParameters) -> dict[str, Any]:
        def in_own_order(leaf: Any, expert_map: Any) -> Any:
            if expert_map is None:
                return leaf
            return self._partition.unplace(
                WeightSpec("gate", "F32", (len(expert_map), *leaf.shape[1:])), leaf, expert_map
            )

        leaves = jax.tree.leaves_with_path(state)
        return {_name(path): in_own_order(leaf, self._expert_map_of(path, leaf)) for path, leaf in leaves}

    def claim(self) -> None:
        """Says what the folder is for, before anything else is written there."""
        if self.unrecorded:
            write_json(self._folder / _MANIFEST, {"format_version": _FORMAT_VERSION, "identity": self.unrecorded})
            self.unrecorded = None

    def save(self, progress: Progress) -> None:
        state, history, best = progress
        with writing_folder(self._folder / f"step_{len(history.rows)}") as partial:
            write_with_orbax(partial / "state", self._arrays(state))
            if best is not None:
                write_with_orbax(partial / "best", self._arrays(best))
            write_json(partial / "history.json", {"rows": history.rows, "validation": history.validation})
            with replacing(partial / _LOADS) as file:
                np.save(file, history.loads)
        if jax.process_index() == 0:
            for step in self._steps():
                if step < len(history.rows):
                    shutil.rmtree(self._folder / f"step_{step}")
        wait_for_all()

    def _read_arrays(self, path: Path, like: Any) -> Any:
        import orbax.checkpoint as orbax

        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), self._arrays(like))
        wanted = orbax.args.PyTreeRestore(shapes, orbax.checkpoint_utils.construct_restore_args(shapes))
        try:
            with watched(), orbax.Checkpointer(orbax.PyTreeCheckpointHandler()) as checkpointer:
                arrays = checkpointer.restore(path, wanted)
        except Exception as error:  # Orbax raises plain exceptions
            reason = str(error).partition(" [")[0][:300]
            raise CheckpointError(f"{path.parent} is damaged, or was made with another optimizer: {reason}") from error

        def as_placed(path: tuple[Any, ...], leaf: Any) -> Any:
            array, expert_map = arrays.pop(_name(path)), self._expert_map_of(path, leaf)
            if expert_map is None:
                return array
            return self._partition.take_experts(
                array, occupants(expert_map, self._partition.splits.devices, range(len(expert_map)))
            )

        return jax.tree.map_with_path(as_placed, like)

    def _read_history(self, folder: Path) -> History:
        stored = read_json(folder / "history.json")
        rows = stored.get_list("rows", dict)
        loads = np.zeros((len(rows), len(self._config.sparse_layers), self._config.expert_count), np.int32)
        if (folder / _LOADS).exists():
            try:
                with open_file(folder / _LOADS) as file:
                    loads[:] = np.load(file)
            except (ValueError, EOFError):
                raise CheckpointError(f"{folder / _LOADS} is damaged") from None
        return History(rows, stored.get_list("validation", dict, []), list(loads))

    def restore(self, fresh: Progress, most_steps: int) -> Progress:
        """The latest whole one, or else `fresh` itself."""
        if not (step := self.latest_step()):
            return fresh
        if step > most_steps:
            raise CheckpointError(f"{self._folder} is at step {step} already, past the {most_steps} asked for")
        folder = self._folder / f"step_{step}"
        state = self._read_arrays(folder / "state", fresh.state)
        if not self.validates_alike:
            return Progress(state, replace(self._read_history(folder), validation=[]), None)
        best = self._read_arrays(folder / "best", state.trained) if (folder / "best").exists() else None
        return Progress(state, self._read_history(folder), best)


def begun_with(folder: Path | None) -> dict[str, Any]:
    """The settings whose defaults may change between releases, as the training in this folder has them."""
    if folder is None or not true_on_first_process((folder / _MANIFEST).exists()):
        return {}
    stored = read_json(folder / _MANIFEST)
    stored.require_version(_FORMAT_VERSION)
    identity = _with_old_defaults(stored.table("identity"))
    return {name: identity[name] for name in OLD_DEFAULTS if name in identity}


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
    finished = checkpoints.latest_step() >= (wanted.work.settings.steps or 0)
    with on_first_process(nullcontext() if finished else locked(folder)):
        version = None
        if not true_on_first_process(manifest.exists()):
            require_unused(folder)
        elif not allow_mismatch:
            version = _require_same_work(manifest, wanted)
        else:
            stored = read_json(manifest).table("identity").values
            checkpoints.validates_alike = all(stored.get(key) == own for key, own in wanted.additions().items())
        if version != _FORMAT_VERSION and not finished:
            checkpoints.unrecorded = wanted.identity()
        wait_for_all()  # until all have looked at the folder as it was
        yield checkpoints

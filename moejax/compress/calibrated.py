"""Writing a GGUF file a layer at a time, with each matrix's errors compensated for the inputs that it sees."""

import glob
import hashlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.live import in_memory
from moejax.checkpoints.output import flush, locked, replacing
from moejax.compress.calibration import CalibrationPass, Shared, embedded, pass_layer
from moejax.compress.queue import Job, read_in_runs
from moejax.compress.to_gguf import GGUFWriting, QuantizeReport
from moejax.digests import digest
from moejax.errors import DAMAGED_ARRAYS, CheckpointError, MoejaxError
from moejax.quant.compensate import COMPENSATED_TYPES
from moejax.roles import WeightName
from moejax.version import __version__

# What a long quantization has done so far, kept in a folder beside its output until that is whole.
#
# The folder is temporary, and has no format to keep: another release begins again, and removes it.

_KEY_LENGTH = 12


class State(NamedTuple):
    layers: int  # that are written
    hidden: Float32[np.ndarray, "chunks tokens hidden"]  # the next one's input
    sums: Float[np.ndarray, "tensors 2"]  # for the report


@dataclass(frozen=True)
class Progress:
    folder: Path

    @property
    def parts(self) -> Path:
        """The folder of the file so far."""
        return self.folder / "parts"

    @property
    def plan(self) -> Path:
        return self.folder / "types.json"

    @property
    def _state(self) -> Path:
        return self.folder / "state.npz"

    @property
    def begun(self) -> bool:
        return self.plan.exists() or self._state.exists()

    def save(self, state: State) -> None:
        flush(self.parts.iterdir())  # before anything says that it is written
        with replacing(self._state) as file:
            np.savez(file, **state._asdict())

    def load(self, outputs: list[Path]) -> State | None:
        if not all((self.parts / path.name).exists() for path in outputs):
            self._state.unlink(missing_ok=True)
        if not self._state.exists():
            return None
        try:
            with np.load(self._state) as saved:
                return State(int(saved["layers"]), saved["hidden"], saved["sums"])
        except (OSError, *DAMAGED_ARRAYS):
            raise CheckpointError(f"{self._state} is damaged; remove {self.folder} to begin again") from None


def weights_digest(checkpoint: Checkpoint) -> str:
    """Reads every weight, so this is also where a damaged one is found, in minutes and not hours."""
    summary = hashlib.sha256()
    for tensor in checkpoint.tensors.values():
        for matrix, _, weight in read_in_runs(tensor):
            if isinstance(weight, np.ndarray) and not np.isfinite(weight).all():
                where = f" (expert {matrix})" if len(tensor.shape) == 3 else ""
                raise tensor.error(f"has NaN or infinite weights{where}")
            summary.update((weight if isinstance(weight, np.ndarray) else weight.planes[0]).view(np.uint8).data)
        for name in tensor.extras:
            summary.update(tensor.read_extra(name).tobytes())
    return summary.hexdigest()


@contextmanager
def resumable(output: Path, facts: Any) -> Iterator[Progress]:
    """`facts` are all that the file depends on. They name the folder, so one request never spoils another's work."""
    prefix = f"{output.name}.partial-"
    progress = Progress(output.with_name(prefix + digest([__version__, facts])[:_KEY_LENGTH]))
    with locked(progress.folder):
        try:
            yield progress
        except BaseException:
            if not progress.begun:
                shutil.rmtree(progress.folder, ignore_errors=True)
            raise
    for folder in output.parent.glob(glob.escape(prefix) + "[0-9a-f]" * _KEY_LENGTH):
        with suppress(MoejaxError), locked(folder):  # unless it is still in use
            shutil.rmtree(folder, ignore_errors=True)


def _jobs(
    writing: GGUFWriting, layer: int | None, floats: Mapping[str, Any], inputs: Iterable[Shared]
) -> Iterator[tuple[WeightName, Job]]:
    """Yields jobs expert by expert, so that few covariances exist at once. Uncompensated tensors come last."""
    tensors, types, rest = writing.checkpoint.tensors, writing.recipe.types, dict.fromkeys(floats)
    for roles, expert, feedback in inputs:
        for name in ((layer, role) for role in roles if role in floats):
            if types[name] in COMPENSATED_TYPES and types[name] != tensors[name].type_name:
                rest.pop(name[1], None)
                (job,) = writing.jobs(name, in_memory(tensors[name].name, floats[name[1]]))
                yield name, job._replace(only=expert, feedback=feedback)
    yield from (((layer, role), job) for role in rest for job in writing.jobs((layer, role)))


def write_compensated(writing: GGUFWriting, text_pass: CalibrationPass, progress: Progress) -> QuantizeReport:
    """Each layer is given the float model's activations."""

    state = progress.load(writing.output.paths) or State(0, embedded(text_pass), writing.sums)
    writing.sums = state.sums

    def write_layer(layer: int | None) -> None:
        floats = text_pass.read(layer)
        writing.run(_jobs(writing, layer, floats, pass_layer(text_pass, layer, floats, state.hidden)))

    written = [
        (layer, role) for layer, role in text_pass.checkpoint.tensors if layer is not None and layer < state.layers
    ]
    with writing.opened(progress.parts, done=written):
        for layer in range(state.layers, text_pass.checkpoint.config.layer_count):
            write_layer(layer)
            progress.save(State(layer + 1, state.hidden, writing.sums))
        write_layer(None)
    return writing.report(written=True)

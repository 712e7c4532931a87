"""A checkpoint and a recipe, into a GGUF file."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.draft.files import KIND, as_gguf, draft_name, write_draft
from moejax.checkpoints.draft.head import Tensors, layer_count, renumbered
from moejax.checkpoints.gguf.export import gguf_metadata, in_gguf_order, keys_for_decoder
from moejax.checkpoints.gguf.names import OWN_DRAFT, latent_part_names
from moejax.checkpoints.gguf.writer import GGUFOutput, require_writable, typed
from moejax.checkpoints.mmproj import mmproj_name, write_mmproj
from moejax.checkpoints.output import Write
from moejax.checkpoints.tensors.regrouped import latent_parts
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.compress.queue import Job, run_queue
from moejax.compress.recipe import Recipe, fits, gguf_names
from moejax.errors import CheckpointError
from moejax.nn.config import ModelConfig
from moejax.parallel.job import wait_for_all
from moejax.progress import progress
from moejax.quant import FORMATS
from moejax.quant.packed import stored_bytes
from moejax.roles import WeightName

# What quantizing did, or would do.


@dataclass(frozen=True)
class TensorReport:
    """One tensor's `name`, `type`, number of `weights` and `bytes`.

    Attributes:
        error: The root mean square error, relative to the weights and weighted by importance. It is 0 in a dry run.
    """

    name: str
    type: str
    weights: int
    bytes: int
    error: float


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """What `quantize` made. Printing it gives a table by kind of tensor.

    Attributes:
        files, bytes: The files, and their total size.
        written: False after a dry run.
        tensors: A `TensorReport` for each tensor.
    """

    files: list[Path]
    tensors: list[TensorReport]
    bytes: int
    written: bool

    @property
    def types(self) -> dict[str, str]:
        """Each tensor's type, by name. This is the plan that `quantize` takes as `types`."""
        return {tensor.name: tensor.type for tensor in self.tensors}

    def __repr__(self) -> str:
        kinds = defaultdict(list)
        for tensor in self.tensors:
            kind = tensor.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]  # ssm_a has no suffix
            kinds[kind, tensor.type].append(tensor)
        heading = f"{'tensor':<16}{'type':<9}{'count':>6}{'MB':>12}{'bits':>7}"
        lines = [f"{heading}{'error':>9}" if self.written else heading]
        for (kind, type_name), tensors in [*sorted(kinds.items()), (("all", ""), self.tensors)]:
            size, weights = sum(t.bytes for t in tensors), sum(t.weights for t in tensors)
            line = f"{kind:<16}{type_name:<9}{len(tensors):>6}{size / 1e6:>12,.1f}{8 * size / weights:>7.2f}"
            if self.written:
                line += f"{math.sqrt(sum(t.weights * t.error**2 for t in tensors) / weights):>9.4f}"
            lines.append(line)
        return "\n".join(lines)


# What is written with a GGUF model's own weights: its encoders and its draft head.


def _draft_type(name: str, tensor: StoredTensor, quantizing: bool) -> str:
    """No importance is measured for the head, so it gets a type that needs none."""
    if len(tensor.shape) == 1 or "gate_inp" in name:
        return "F32"
    is_float = tensor.type_name not in FORMATS
    return "Q8_0" if quantizing and is_float and fits("Q8_0", tensor.shape[-1]) else tensor.type_name


def _is_among(path: Path, files: Sequence[Path]) -> bool:
    return any(file.exists() and path.samefile(file) for file in files)


class Companions:
    """A draft head goes into the model's file if llama.cpp would take it there, and otherwise beside it."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, path: Path) -> None:
        self._checkpoint, self.encoders = checkpoint, checkpoint.encoders_to_keep()
        self._mmproj, self._draft_file = path.with_name(mmproj_name(path.name)), path.with_name(draft_name(path))
        draft = checkpoint.draft.to_keep() if checkpoint.draft else {}
        fitting = (draft and as_gguf(draft, checkpoint.config)) or {}
        self.draft_layers = layer_count(fitting) if fitting else 0
        self._within = renumbered(fitting, checkpoint.config.layer_count)
        self._apart: Tensors = {} if fitting else draft
        self.keys = {OWN_DRAFT: self._draft_file.name} if self._apart else {}
        changed = (new for name, new in recipe.types.items() if new != checkpoint.tensors[name].type_name)
        quantizing = any(new in FORMATS for new in changed)
        self.table = {name: (_draft_type(name, each, quantizing), each.shape) for name, each in self._within.items()}

    @property
    def _needs_mmproj(self) -> bool:
        return bool(self.encoders and not self.encoders.is_at(self._mmproj))

    def obsolete(self, output: GGUFOutput) -> list[Path]:
        """The files of an older model of this name that must go with it. This refuses what may not be replaced."""
        checkpoint, encoders, draft = self._checkpoint, self.encoders, self._checkpoint.draft
        sources = [*checkpoint.files, *(encoders.files if encoders else ()), *(draft.files if draft else ())]
        stale = [part for part in output.other_splits() if not _is_among(part, sources)]
        for part in (*output.paths, *stale):
            require_writable(part, "model", sources)
        if not encoders and self._mmproj.exists():
            if stale or any(part.exists() for part in output.paths):
                stale.append(self._mmproj)
            elif checkpoint.config.rope_sections:
                raise CheckpointError(
                    f"{self._mmproj} is not this model's, but would be taken for its encoders; choose another name, "
                    "or load the model with it as mmproj="
                )
        if self._needs_mmproj or self._mmproj in stale:
            require_writable(self._mmproj, "mmproj", sources)
        if self._apart:
            require_writable(self._draft_file, KIND, sources)
        return stale

    def write_within(self, write: Write, threads: int | None) -> None:
        jobs = (Job(each, self.table[name][0], None, partial(write, name)) for name, each in self._within.items())
        with closing(run_queue(jobs, threads)) as chunks:  # type: ignore[type-var]
            for _ in chunks:
                pass

    def write_beside(self, folder: Path) -> list[Path]:
        written = []
        if self.encoders and self._needs_mmproj:
            written.append(folder / self._mmproj.name)
            write_mmproj(written[-1], self.encoders)
        if self._apart:
            written.append(folder / self._draft_file.name)
            write_draft(written[-1], self._apart)
            warnings.warn(
                f"the draft head does not fit this model, so it is kept in {self._draft_file}, where only moejax looks",
                stacklevel=2,
            )
        return written


def _scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def _parts(config: ModelConfig, name: WeightName, label: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """The tensors in the file that hold a weight."""
    if name[1] == "latent_up":
        return dict(zip(latent_part_names(name[0]), latent_parts(config, tensor), strict=True))
    return {label: in_gguf_order(config, name, tensor)}


def _table(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, tuple[str, tuple[int, ...]]]:
    table: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, label in gguf_names(checkpoint).items():
        tensor = checkpoint.tensors[name]
        parts = _parts(checkpoint.config, name, label, tensor)
        table |= {own: (recipe.types[name], part.shape) for own, part in parts.items()}
        if "multipliers" in tensor.extras and tensor.type_name == recipe.types[name]:
            table[_scale_name(label)] = "F32", tensor.shape[:-2] or (1,)
    return table


class GGUFWriting:
    """Writes one GGUF model. `labels` are extra metadata. In a job, only process 0 writes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        path: Path,
        *,
        labels: Mapping[str, Any],
        split_bytes: int = 0,
        threads: int | None = None,
    ) -> None:
        self.checkpoint, self.recipe = checkpoint.merged(), recipe
        self._threads = threads
        self._table, self._labels = _table(self.checkpoint, recipe), gguf_names(checkpoint)
        self._companions = companions = Companions(checkpoint, recipe, path)
        keys = {**labels, **keys_for_decoder(checkpoint, companions.encoders), **companions.keys}
        metadata = gguf_metadata(checkpoint, companions.draft_layers) | typed(keys)
        self.output = GGUFOutput(path, metadata, self._table | companions.table, split_bytes)
        self._obsolete = companions.obsolete(self.output)
        self.sums = np.zeros((len(self._labels), 2))

    def report(self, written: bool) -> QuantizeReport:
        tensors = []
        for (name, label), (squared_error, squared_weights) in zip(
            self._labels.items(), self.sums.tolist(), strict=True
        ):
            kind, shape = self.recipe.types[name], self.checkpoint.tensors[name].shape
            error = math.sqrt(squared_error / squared_weights) if squared_weights else 0.0
            tensors.append(TensorReport(label, kind, math.prod(shape), stored_bytes(kind, shape), error))
        return QuantizeReport(self.output.paths, tensors, self.output.size, written)

    @contextmanager
    def opened(self, kept: Path | None = None, done: Iterable[WeightName] = ()) -> Iterator[None]:
        """Opens the output. To resume, `kept` is the folder of the partial file, and `done` the weights that it has."""
        sizes = {name: math.prod(tensor.shape) for name, tensor in self.checkpoint.tensors.items()}
        total, initial = sum(sizes.values()), sum(sizes[name] for name in done)
        style: Any = {"unit": "weight", "unit_scale": True, "smoothing": 0}
        companions, leads = self._companions, jax.process_index() == 0
        output = self.output.opened(kept, companions.write_beside, self._obsolete)
        with (
            output if leads else nullcontext(lambda *_: None) as self._write,
            progress(desc="Writing", total=total, initial=initial, **style) as self._bar,
        ):
            yield
            if leads:
                companions.write_within(self._write, self._threads)

    def jobs(self, name: WeightName, tensor: StoredTensor | None = None) -> list[Job]:
        """`tensor` stands in for the checkpoint's."""
        tensor, label = tensor or self.checkpoint.tensors[name], self._labels[name]
        if _scale_name(label) in self._table:
            self._write(_scale_name(label), 0, tensor.read_extra("multipliers"))
        entry = self.recipe.importance.get(name) if name[1] != "latent_up" else None
        return [
            Job(part, self.recipe.types[name], entry.importance if entry else None, partial(self._write, own))
            for own, part in _parts(self.checkpoint.config, name, label, tensor).items()
        ]

    def run(self, jobs: Iterable[tuple[WeightName, Job]], searched: Iterable[str] = ()) -> None:
        rows, taken = {name: row for row, name in enumerate(self._labels)}, []

        def noted() -> Iterator[Job]:
            for name, job in jobs:
                taken.append(rows[name])
                yield job
                wait_for_all()  # or over a long search, a fast host would get far enough ahead to time out

        with closing(run_queue(noted(), self._threads, searched)) as chunks:  # type: ignore[type-var]
            for done in chunks:
                self.sums[taken[done.job]] += done.squared_error, done.squared_weights
                self._bar.update(done.weights)

    def write(self) -> QuantizeReport:
        tensors, types = self.checkpoint.tensors, self.recipe.types
        with self.opened():
            searched = [new for name, new in types.items() if new != tensors[name].type_name]
            self.run(((name, job) for name in self._labels for job in self.jobs(name)), searched)
        return self.report(written=True)

"""A checkpoint and a recipe, into a GGUF file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.export import gguf_metadata, in_gguf_order, keys_for_decoder
from moejax.checkpoints.gguf.writer import GGUFOutput, typed
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.compress.beside_the_model import Companions
from moejax.compress.queue import Job, run_queue
from moejax.compress.recipe import Recipe, gguf_names
from moejax.compress.report import QuantizeReport, TensorReport
from moejax.parallel.job import wait_for_all
from moejax.quant.packed import stored_bytes
from moejax.roles import WeightName


def _scale_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def _table(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, tuple[str, tuple[int, ...]]]:
    table = {}
    for name, label in gguf_names(checkpoint).items():
        tensor = checkpoint.tensors[name]
        table[label] = recipe.types[name], tensor.shape
        if "multipliers" in tensor.extras and tensor.type_name == recipe.types[name]:
            table[_scale_name(label)] = "F32", tensor.shape[:-2] or (1,)
    return table


class GGUFWriting:
    """`labels` are more metadata. In a job, only process 0 writes."""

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
        for label, (squared_error, squared_weights) in zip(self._labels.values(), self.sums.tolist(), strict=True):
            kind, shape = self._table[label]
            error = math.sqrt(squared_error / squared_weights) if squared_weights else 0.0
            tensors.append(TensorReport(label, kind, math.prod(shape), stored_bytes(kind, shape), error))
        return QuantizeReport(self.output.paths, tensors, self.output.size, written)

    @contextmanager
    def opened(self, kept: Path | None = None, done: Iterable[WeightName] = ()) -> Iterator[None]:
        """`done` are in the folder that is `kept` already."""
        sizes = {name: math.prod(tensor.shape) for name, tensor in self.checkpoint.tensors.items()}
        total, initial = sum(sizes.values()), sum(sizes[name] for name in done)
        style: Any = {"unit": "weight", "unit_scale": True, "leave": False, "disable": None, "smoothing": 0}
        companions, leads = self._companions, jax.process_index() == 0
        output = self.output.opened(kept, companions.write_beside, self._obsolete)
        with (
            output if leads else nullcontext(lambda *_: None) as self._write,
            tqdm(desc="Writing", total=total, initial=initial, **style) as self._bar,
        ):
            yield
            if leads:
                companions.write_within(self._write, self._threads)

    def job(self, name: WeightName, tensor: StoredTensor | None = None) -> Job:
        """`tensor` stands in for the checkpoint's."""
        tensor = in_gguf_order(self.checkpoint.config, name, tensor or self.checkpoint.tensors[name])
        label, entry = self._labels[name], self.recipe.importance.get(name)
        if _scale_name(label) in self._table:
            self._write(_scale_name(label), 0, tensor.read_extra("multipliers"))
        return Job(tensor, self.recipe.types[name], entry.importance if entry else None, partial(self._write, label))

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
            self.run(((name, self.job(name)) for name in self._labels), searched)
        return self.report(written=True)

"""What is written with a GGUF model's own weights: its encoders and its draft head."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.disk import Write
from moejax.checkpoints.draft.file import KIND, draft_name, write_draft
from moejax.checkpoints.draft.head import Tensors, layer_count, renumbered
from moejax.checkpoints.draft.layouts import as_gguf
from moejax.checkpoints.gguf.names import OWN_DRAFT
from moejax.checkpoints.gguf.writer import GGUFOutput, require_writable
from moejax.checkpoints.mmproj.search import mmproj_name
from moejax.checkpoints.mmproj.writer import write_mmproj
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.compress.queue import Job, run_queue
from moejax.compress.recipe import Recipe, fits
from moejax.errors import CheckpointError
from moejax.quant import FORMATS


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

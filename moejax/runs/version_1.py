"""Opening a run folder of version 1. It knew weights only by pieces of their files, and left out other defaults."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moejax.checkpoints.saved import ADAPTER, MANIFEST
from moejax.data.files import JSON_FILES
from moejax.runs.inputs import Input, adapter_files, checkpoint_files, data_named
from moejax.runs.schema import Experiment, Step
from moejax.settings import open_file
from moejax.training.identity import OLD_DEFAULTS

_PIECES, _PIECE_BYTES = 64, 1 << 16
_LEAST_STRIDE = 64 * _PIECE_BYTES
Defaults = dict[str, dict[str, Any]]  # by the kind of step
DEFAULTS: Defaults = {
    "generate": {"max_tokens": 128, "temperature": 0.0},
    "lm_eval": {"enable_thinking": True},
    "finetune": {"steps": 200} | OLD_DEFAULTS,
}


def with_old_defaults(experiment: Experiment, old: Defaults) -> Experiment:
    """A run that began with them keeps them, or its steps would not be comparable."""

    def filled(step: Step) -> Step:
        defaults = old.get(step.kind, {})
        absent = {key: value for key, value in defaults.items() if getattr(step.settings, key) is None}
        return replace(step, **{step.kind: replace(step.settings, **absent)})

    return replace(experiment, steps=list(map(filled, experiment.steps)))


def misread_data(experiments: Iterable[Experiment]) -> str | None:
    """A file of records that some step measured. Version 1 took its JSON for prose."""
    for experiment in experiments:
        for name in (name for step in experiment.steps if not step.finetune for name in step.texts):
            if experiment.data[name].lower().endswith(JSON_FILES):
                return experiment.data[name]
    return None


def _of_data(name: str) -> dict[str, object]:
    if isinstance(data := data_named(name), str):
        return {"bytes": len(data.encode()), "sha256": hashlib.sha256(data.encode()).hexdigest()}
    with open_file(data) as file:
        return {"bytes": data.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}  # type: ignore[call-overload]


def _of_weights(source: str) -> dict[str, object]:
    paths, summary = checkpoint_files(source, beside=(MANIFEST, ADAPTER, "config.json")), hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with open_file(path) as file:
            for start in range(0, size, max(_LEAST_STRIDE, size // _PIECES)):
                file.seek(start)
                summary.update(file.read(_PIECE_BYTES))
    return {"bytes": sum(path.stat().st_size for path in paths), "sha256_of_pieces": summary.hexdigest()}


def is_unchanged(stored: Mapping[str, Any], old_name: str, given: Input) -> bool:
    if given.kind == "checkpoint":
        return old_name not in stored or stored[old_name] == _of_weights(given.name)  # a tokenizer was not recorded
    if given.kind != "adapter":
        return bool(stored.get(old_name) == _of_data(given.name))
    for path in adapter_files(Path(given.name)):
        old_path = os.path.normpath(os.path.join(old_name, os.path.relpath(path, given.name)))
        if stored.get(old_path) != _of_data(str(path)):
            return False
    return True

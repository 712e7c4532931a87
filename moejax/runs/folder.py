"""A run's folder, which belongs to one config and one set of inputs. Only process 0 writes in it."""

import glob
import hashlib
import json
import os
import platform
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from moejax import __version__
from moejax.checkpoints.output import locked, on_first_process, require_unused, write_json, write_text
from moejax.checkpoints.saved import ADAPTER, MANIFEST
from moejax.checkpoints.settings import open_file, parse_json, read_json, read_text
from moejax.data.files import JSON_FILES
from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_first_process
from moejax.paths import in_bucket, refreshed
from moejax.runs.config import Point, RunConfig, as_yaml
from moejax.runs.inputs import Input, adapter_files, checkpoint_files, data_named, inputs_of, places_in
from moejax.runs.schema import Step
from moejax.training.identity import OLD_DEFAULTS

# Opening a run folder of version 1. It knew weights only by pieces of their files, and left out other defaults.

_PIECES, _PIECE_BYTES = 64, 1 << 16
_LEAST_STRIDE = 64 * _PIECE_BYTES
Defaults = dict[str, dict[str, Any]]  # by the kind of step
_DEFAULTS: Defaults = {
    "generate": {"max_tokens": 128, "temperature": 0.0},
    "lm_eval": {"enable_thinking": True},
    "finetune": {"steps": 200} | OLD_DEFAULTS,
}


def with_old_defaults(config: RunConfig, old: Defaults) -> RunConfig:
    """A run that began with them keeps them, or its steps would not be comparable."""

    def filled(step: Step) -> Step:
        defaults = old.get(step.kind, {})
        absent = {key: value for key, value in defaults.items() if getattr(step.settings, key) is None}
        return replace(step, **{step.kind: replace(step.settings, **absent)})

    points = [Point(swept, replace(own, steps=list(map(filled, own.steps)))) for swept, own in config.points]
    return replace(config, points=points)


def add_old_defaults(experiments: list[Any], old: Defaults) -> None:
    """To those of a manifest, which left them out."""
    for step in (step for experiment in experiments for step in experiment["steps"]):
        for kind in step.keys() & old.keys():
            step[kind] = old[kind] | step[kind]


def misread_data(config: RunConfig) -> str | None:
    """A file of records that some step measured. Version 1 took its JSON for prose."""
    for _, experiment in config.points:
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


_MANIFEST, _RESULT, _METRICS = "run.json", "result.json", "metrics.jsonl"
_FORMAT_VERSION = 2  # of the whole folder, with all that its steps write
_LARGEST_RESULT = 1 << 30  # bytes. It holds a training's history, at some 500 a step
_SECONDS_BETWEEN_UPLOADS = 60
_ADVICE = "results are never overwritten, so name a new folder with output=FOLDER"
Identify = Callable[[Input], dict[str, object]]


def _environment() -> dict[str, Any]:
    versions = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    devices = {"device": jax.devices()[0].device_kind, "devices": jax.device_count(), "processes": jax.process_count()}
    return {"moejax": __version__, "python": platform.python_version()} | versions | devices


def _first_difference(old: Any, new: Any) -> list[str]:
    """The keys that lead to it."""
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return []
    key = next(key for key in old | new if old.get(key) != new.get(key) or (key in old) != (key in new))
    return [str(key), *_first_difference(old.get(key), new.get(key))]


class _Manifest:
    def __init__(self, folder: Path) -> None:
        self.stored = read_json(folder / _MANIFEST)
        self.stored.require_version(_FORMAT_VERSION)
        self.version = self.stored.get("format_version", int)
        self.experiments, self.inputs = self.stored.get("experiments", list), self.stored.get("inputs", dict)

    @property
    def has_old_defaults(self) -> bool:
        return bool(self.version == 1 or self.stored.get("old_defaults", bool, False))

    @property
    def has_old_training(self) -> bool:
        """Only the manifests of runs that began with today's rates and packing say that they have not."""
        return bool(self.stored.get("old_training", bool, True))

    @property
    def defaults(self) -> Defaults:
        """Those with which the run began, where they are not today's."""
        if self.has_old_defaults:
            return _DEFAULTS
        return {"finetune": _DEFAULTS["finetune"]} if self.has_old_training else {}

    def as_it_began(self, config: RunConfig) -> RunConfig:
        return with_old_defaults(config, self.defaults)

    def config_difference(self, experiments: list[Any], on_any_mesh: bool = False) -> str | None:
        """But for where its files lie."""
        try:
            old, new = _without_paths(self.experiments), _without_paths(experiments)
            for experiment in (*old, *new):
                if on_any_mesh:
                    experiment.pop("mesh", None)
                    experiment["model"].pop("memory", None)
                for step in experiment["steps"]:
                    step.get("finetune", {}).pop("allow_mismatch", None)
            add_old_defaults(old, self.defaults)
        except (KeyError, TypeError, AttributeError):
            raise self.stored.error("experiments", "is damaged") from None
        if old == new:
            return None
        key = ".".join(_first_difference(old, new)[1:]) if len(old) == len(new) else ""  # without the point's number
        return key or "its sweep"

    def old_names(self, experiments: list[Any]) -> list[tuple[str, Input]]:
        """For each input of a config that is this run's, the name that it had."""
        pairs = zip(inputs_of(self.experiments), inputs_of(experiments), strict=True)
        return list(dict.fromkeys((old.name, new) for old, new in pairs))

    def is_unchanged(self, old_name: str, given: Input, identify: Identify) -> bool:
        if self.version == 1:
            return is_unchanged(self.inputs, old_name, given)
        return bool(self.inputs.get(old_name) == identify(given))


def _without_paths(experiments: list[Any]) -> list[Any]:
    experiments = deepcopy(experiments)
    for _, holder, key in (place for experiment in experiments for place in places_in(experiment)):
        if os.path.isabs(holder[key]) or in_bucket(holder[key]):
            holder[key] = "a path"
    return experiments


def with_its_folder(config: RunConfig, identify: Identify) -> RunConfig:
    """The default folder is named after the inputs' paths. If those have moved, this finds the folder that it had."""
    if (refreshed(config.folder) / _MANIFEST).exists():
        return _Manifest(config.folder).as_it_began(replace(config, output=str(config.folder)))
    if config.output:
        return config
    for path in sorted(config.folder.parent.glob(f"{glob.escape(config.name)}-{'?' * 8}/{_MANIFEST}")):
        with suppress(CheckpointError):  # another run's trouble is not this one's
            manifest = _Manifest(path.parent)
            own = manifest.as_it_began(replace(config, output=str(path.parent)))
            if manifest.config_difference(experiments := own.described(defaults=False)):
                continue
            moved = [(old, new) for old, new in manifest.old_names(experiments) if old != new.name]
            if all(manifest.is_unchanged(old, new, identify) for old, new in moved):
                return own
    return config


def require_own(config: RunConfig, inputs: Collection[Input], identify: Identify) -> None:
    """The folder is unused, or it holds this config, and these of its inputs as they are now."""
    if not (config.folder / _MANIFEST).exists():
        return require_unused(config.folder)
    manifest, experiments = _Manifest(config.folder), config.described(defaults=False)
    sweeps_meshes = any(key.partition(".")[0] == "mesh" or key == "model.memory" for key in config.sweep)
    if key := manifest.config_difference(experiments, on_any_mesh=not sweeps_meshes):
        raise MoejaxError(f"{config.folder} holds a run whose config differs in {key}; {_ADVICE}")
    if manifest.version == 1 and (name := misread_data(config)):
        raise MoejaxError(f"the results in {config.folder} are of {name} read as prose, and not as records; {_ADVICE}")
    mended = {
        experiment.data[name]
        for _, experiment in config.points
        for step in experiment.steps
        for name in (step.texts if step.finetune and step.finetune.allow_mismatch else ())
    }
    for old_name, given in manifest.old_names(experiments):
        if given in inputs and given.name not in mended and not manifest.is_unchanged(old_name, given, identify):
            what = "has changed since" if old_name == given.name else f"is not what {old_name} was when"
            raise MoejaxError(f"{given.name} {what} the run in {config.folder} began; {_ADVICE}")


@contextmanager
def _holding(config: RunConfig, identities: dict[Input, Any]) -> Iterator[None]:
    require_own(config, (), identities.__getitem__)  # before a lock is put into a folder that is not ours
    with locked(folder := config.folder):
        require_own(config, identities, identities.__getitem__)
        facts = {"format_version": _FORMAT_VERSION, "experiments": config.described(defaults=False)}
        facts["inputs"] = {given.name: identity for given, identity in identities.items()}
        facts |= {"environment": _environment(), "old_training": False}
        if (folder / _MANIFEST).exists():
            before = _Manifest(folder)
            facts |= {"environment": before.stored.get("environment", dict), "old_defaults": before.has_old_defaults}
            facts["old_training"] = before.has_old_training
        write_json(folder / _MANIFEST, facts)
        write_text(folder / "config.yaml", as_yaml(config.resolved()))
        yield


def claimed(config: RunConfig, identities: dict[Input, Any]) -> AbstractContextManager[None]:
    """Records the inputs under their present paths."""
    return on_first_process(_holding(config, identities))


def read_result(step: Path) -> dict[str, Any] | None:
    """None until the step is done."""
    path = step / _RESULT
    result = (
        parse_json(path, read_text(path, _LARGEST_RESULT)).values
        if jax.process_index() == 0 and path.exists()
        else None
    )
    return json.loads(from_first_process(json.dumps(result).encode()))


def write_result(step: Path, result: dict[str, Any]) -> None:
    write_json(step / _RESULT, result | {"environment": _environment()})


def _metrics_line(step: str, row: dict[str, Any]) -> str:
    return json.dumps({"task": step} | row) + "\n"


class Metrics:
    """`metrics.jsonl`. An object in a bucket cannot grow, so there it is written again every so often."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lines, self._written = folder / _METRICS, list[str](), 0.0

    def _write(self) -> None:
        self._written = time.monotonic()
        write_text(self._path, "".join(self._lines))

    def rewrite(self, results: dict[str, Any]) -> None:
        """From the steps that are done, so that one that was interrupted leaves no lines."""
        self._lines = []
        for step, result in results.items():
            if result:
                rows = [*result["history"], result["measures"] | {"seconds": result["seconds"]}]
                self._lines += [_metrics_line(step, row) for row in rows]
        self._write()

    def append(self, step: str, row: dict[str, Any]) -> None:
        if jax.process_index():
            return
        if not in_bucket(self._path):
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_metrics_line(step, row))
            return
        self._lines.append(_metrics_line(step, row))
        if time.monotonic() - self._written > _SECONDS_BETWEEN_UPLOADS:
            try:
                self._write()
            except CheckpointError as error:  # the next time makes up for it
                warnings.warn(str(error), stacklevel=1)

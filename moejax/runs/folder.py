"""A run's folder, which belongs to one config and one set of inputs. Only process 0 writes in it."""

import glob
import json
import os
import platform
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from moejax import __version__
from moejax.checkpoints.atomic import require_unused, write_json, write_text
from moejax.checkpoints.locks import locked, on_first_process
from moejax.checkpoints.settings import read_json
from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_first_process
from moejax.runs import version_1
from moejax.runs.config import RunConfig
from moejax.runs.inputs import Input, inputs_of, places_in
from moejax.runs.yaml_text import as_yaml

_MANIFEST, _RESULT, _METRICS = "run.json", "result.json", "metrics.jsonl"
_FORMAT_VERSION = 2  # of the whole folder, with all that its steps write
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

    def as_it_began(self, config: RunConfig) -> RunConfig:
        return version_1.with_old_defaults(config) if self.has_old_defaults else config

    def config_difference(self, experiments: list[Any]) -> str | None:
        """But for where its files lie."""
        try:
            old = _without_paths(self.experiments)
            if self.version == 1:
                version_1.add_old_defaults(old)
        except (KeyError, TypeError, AttributeError):
            raise self.stored.error("experiments", "is damaged") from None
        if old == (new := _without_paths(experiments)):
            return None
        key = ".".join(_first_difference(old, new)[1:]) if len(old) == len(new) else ""  # without the point's number
        return key or "its sweep"

    def old_names(self, experiments: list[Any]) -> list[tuple[str, Input]]:
        """For each input of a config that is this run's, the name that it had."""
        pairs = zip(inputs_of(self.experiments), inputs_of(experiments), strict=True)
        return list(dict.fromkeys((old.name, new) for old, new in pairs))

    def is_unchanged(self, old_name: str, given: Input, identify: Identify) -> bool:
        if self.version == 1:
            return version_1.is_unchanged(self.inputs, old_name, given)
        return bool(self.inputs.get(old_name) == identify(given))


def _without_paths(experiments: list[Any]) -> list[Any]:
    experiments = deepcopy(experiments)
    for _, holder, key in (place for experiment in experiments for place in places_in(experiment)):
        if os.path.isabs(holder[key]):
            holder[key] = "a path"
    return experiments


def with_its_folder(config: RunConfig, identify: Identify) -> RunConfig:
    """The default folder is named after the inputs' paths. If those have moved, this finds the folder that it had."""
    if (config.folder / _MANIFEST).exists():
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
    if key := manifest.config_difference(experiments):
        raise MoejaxError(f"{config.folder} holds a run whose config differs in {key}; {_ADVICE}")
    if manifest.version == 1 and (name := version_1.misread_data(config)):
        raise MoejaxError(f"the results in {config.folder} are of {name} read as prose, and not as records; {_ADVICE}")
    for old_name, given in manifest.old_names(experiments):
        if given in inputs and not manifest.is_unchanged(old_name, given, identify):
            what = "has changed since" if old_name == given.name else f"is not what {old_name} was when"
            raise MoejaxError(f"{given.name} {what} the run in {config.folder} began; {_ADVICE}")


@contextmanager
def _holding(config: RunConfig, identities: dict[Input, Any]) -> Iterator[None]:
    require_own(config, (), identities.__getitem__)  # before a lock is put into a folder that is not ours
    with locked(folder := config.folder):
        require_own(config, identities, identities.__getitem__)
        facts = {"format_version": _FORMAT_VERSION, "experiments": config.described(defaults=False)}
        facts["inputs"] = {given.name: identity for given, identity in identities.items()}
        facts["environment"] = _environment()
        if (folder / _MANIFEST).exists():
            before = _Manifest(folder)
            facts |= {"environment": before.stored.get("environment", dict), "old_defaults": before.has_old_defaults}
        write_json(folder / _MANIFEST, facts)
        write_text(folder / "config.yaml", as_yaml(config.resolved()))
        yield


def claimed(config: RunConfig, identities: dict[Input, Any]) -> AbstractContextManager[None]:
    """Records the inputs under their present paths."""
    return on_first_process(_holding(config, identities))


def read_result(step: Path) -> dict[str, Any] | None:
    """None until the step is done."""
    path = step / _RESULT
    result = read_json(path).values if jax.process_index() == 0 and path.exists() else None
    return json.loads(from_first_process(json.dumps(result).encode()))


def write_result(step: Path, result: dict[str, Any]) -> None:
    write_json(step / _RESULT, result | {"environment": _environment()})


def _metrics_line(step: str, row: dict[str, Any]) -> str:
    return json.dumps({"task": step} | row) + "\n"


def write_metrics(folder: Path, results: dict[str, Any]) -> None:
    """Anew, from the steps that are done, so that one that was interrupted leaves no lines."""
    lines = []
    for step, result in results.items():
        if result:
            rows = [*result["history"], result["measures"] | {"seconds": result["seconds"]}]
            lines += [_metrics_line(step, row) for row in rows]
    write_text(folder / _METRICS, "".join(lines))


def append_metrics(folder: Path, step: str, row: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        with (folder / _METRICS).open("a", encoding="utf-8") as file:
            file.write(_metrics_line(step, row))

"""A run's folder, which belongs to one config and one set of inputs. Only process 0 writes in it."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from moejax import __version__
from moejax.checkpoints.atomic import claim_folder, require_unused, write_json, write_text
from moejax.checkpoints.locks import locked
from moejax.checkpoints.settings import read_json
from moejax.errors import MoejaxError
from moejax.parallel.job import from_first_process, wait_for_all
from moejax.runs.config import RunConfig
from moejax.runs.yaml_text import as_yaml

_MANIFEST, _RESULT, _METRICS = "run.json", "result.json", "metrics.jsonl"
_FORMAT_VERSION = 1  # of the whole folder, with all that its steps write
_ADVICE = "results are never overwritten, so name a new folder with output=FOLDER"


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


def require_own(config: RunConfig, inputs: dict[str, Any] | None = None) -> None:
    """The folder is unused, or this config's."""
    if not (path := config.folder / _MANIFEST).exists():
        return require_unused(config.folder)
    manifest = read_json(path)
    manifest.require_version(_FORMAT_VERSION)
    if (old := manifest.get("experiments", list)) != (new := config.described(defaults=False)):
        key = ".".join(_first_difference(old, new)[1:]) if len(old) == len(new) else ""  # without the point's number
        raise MoejaxError(f"{config.folder} holds a run whose config differs in {key or 'its sweep'}; {_ADVICE}")
    for name, identity in (inputs or {}).items():
        if manifest.get("inputs", dict).get(name) != identity:
            raise MoejaxError(f"{name} has changed since the run in {config.folder} began; {_ADVICE}")


@contextmanager
def claimed(config: RunConfig, inputs: dict[str, Any]) -> Iterator[None]:
    if jax.process_index():
        wait_for_all()
        yield
        return
    require_own(config, inputs)
    with locked(folder := config.folder):
        require_own(config, inputs)
        facts = {"experiments": config.described(defaults=False), "inputs": inputs, "environment": _environment()}
        claim_folder(folder / _MANIFEST, _FORMAT_VERSION, facts)
        write_text(folder / "config.yaml", as_yaml(config.resolved()))
        wait_for_all()
        yield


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

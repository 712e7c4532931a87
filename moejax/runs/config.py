"""From a YAML file and overrides to the experiments of a run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from itertools import product
from os.path import abspath, exists
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from moejax.data.files import read_text
from moejax.digests import digest
from moejax.errors import MoejaxError, require_known
from moejax.paths import local_path
from moejax.runs.overrides import changed, parse_override, require_effect
from moejax.runs.schema import CONFIG_VERSION, TASK_FILE, Experiment
from moejax.runs.yaml_text import LARGEST_CONFIG, Lines, parse_yaml

SAMPLES = ("sample:train", "sample:test")
RUN_KEYS = ("output", "sweep")  # beside those of an experiment
_MOST_POINTS = 1024
_SCHEMA = TypeAdapter(Experiment)


class Point(NamedTuple):
    swept: dict[str, Any]
    experiment: Experiment


@dataclass(frozen=True)
class RunConfig:
    name: str
    home: Path  # relative paths start here
    output: str | None
    sweep: dict[str, list[Any]]
    points: list[Point]

    @cached_property
    def folder(self) -> Path:
        """Unless it is named, every config has its own."""
        return local_path(self.output or f"runs/{self.name}-{digest(self.described(defaults=False))[:8]}")

    def described(self, defaults: bool = True) -> list[Any]:
        return [_SCHEMA.dump_python(p.experiment, mode="json", exclude_defaults=not defaults) for p in self.points]

    def resolved(self) -> dict[str, Any]:
        """With every default written out. It is a config itself."""
        first = self.described()[0]
        steps = [{kind: settings for kind, settings in step.items() if settings is not None} for step in first["steps"]]
        return first | {"steps": steps, "sweep": self.sweep}

    def path(self, name: str) -> Path:
        return self.home / local_path(name)


def _unknown_keys(kind: Any, value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each with the keys that could stand there."""
    if is_dataclass(kind) and isinstance(value, dict):
        known = get_type_hints(kind)
        for key, item in value.items():
            here = (*path, str(key))
            if key in known:
                yield from _unknown_keys(known[key], item, here)
            else:
                yield here, list(known)
    elif get_origin(kind) is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_keys(get_args(kind)[0], item, (*path, str(index)))
    else:
        for option in get_args(kind):
            yield from _unknown_keys(option, value, path)


def _validated(origin: Path, table: dict[str, Any], lines: Lines) -> Experiment:
    def place(path: Sequence[Any]) -> str:
        line = lines.get(tuple(map(str, path)))
        return f"{origin}, line {line}" if line else str(origin)

    for path, known in _unknown_keys(Experiment, table, ()):
        *parents, key = path
        if parents:
            require_known(f"{place(path)}: in {'.'.join(parents)}, the key", key, known)
        else:
            require_known(f"{place(path)}: the key", key, [*known, *RUN_KEYS])
    try:
        return _SCHEMA.validate_python(table)
    except MoejaxError as error:
        raise MoejaxError(f"{origin}: {error}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        problem = "is missing" if fault["type"] == "missing" else f"is {fault['input']!r:.60}: {fault['msg'].lower()}"
        if fault["type"] == "dataclass_type":
            problem = f"must be a table of keys and values, not {fault['input']!r:.60}"
        raise MoejaxError(f"{place(fault['loc'])}: {'.'.join(map(str, fault['loc']))} {problem}") from None


def _sweep(origin: Path, given: Any) -> dict[str, list[Any]]:
    if not isinstance(given, dict) or not all(
        isinstance(k, str) and isinstance(v, list) and v for k, v in given.items()
    ):
        raise MoejaxError(f"{origin}: sweep is a table from dotted keys to lists, as in model.quantize: [Q4_K_M, Q8_0]")
    if (points := math.prod(map(len, given.values()))) > _MOST_POINTS:
        raise MoejaxError(f"{origin}: the sweep has {points:,} points, and the limit is {_MOST_POINTS:,}")
    return given


def read_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    """An override of a swept key takes it out of the sweep. `sweep.KEY=[...]` puts one in."""
    table, lines = parse_yaml(str(path), read_text(path, LARGEST_CONFIG))
    if not isinstance(table, dict):
        raise MoejaxError(f"{path} is not a config: it needs the keys model and steps")
    # First, or the new keys of a later version would be reported as typing mistakes.
    if isinstance(version := table.get("version"), int) and version > CONFIG_VERSION:
        raise MoejaxError(f"{path}: version is {version}, and this moejax reads up to {CONFIG_VERSION}; upgrade it")
    sweep, changes = dict(_sweep(path, table.pop("sweep", None) or {})), {}
    for text in overrides:
        dotted, value = parse_override(text)
        if dotted == "sweep":
            sweep = _sweep(path, value or {})
        elif dotted.startswith("sweep."):
            sweep = _sweep(path, sweep | {dotted.removeprefix("sweep."): value})
        else:
            changes[dotted] = value
            sweep.pop(dotted, None)
    table = changed(table, changes)
    if not isinstance(output := table.pop("output", None), str | None):
        raise MoejaxError(f"{path}: output must be a folder's name, not {output!r:.60}")
    grid = [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]
    points = [Point(swept, _validated(path, changed(table, swept), lines)) for swept in grid]
    require_effect(path, changes, [changed(table, grid[0]), changed(table, grid[-1])])
    config = RunConfig(path.stem, path.parent, output, sweep, points)
    return replace(config, points=[Point(swept, _located(config, experiment)) for swept, experiment in points])


def _located(config: RunConfig, experiment: Experiment) -> Experiment:
    """Files get absolute paths. A source that is not there may be an alias or a hub id."""

    def absolute(name: str) -> str:
        return abspath(config.path(name))

    def located(name: str | None) -> Any:
        if name and (exists(config.path(name)) or exists(config.path(name.partition(":")[0]))):  # as in folder:Q8_0
            return absolute(name)
        return name

    model = experiment.model
    model = replace(model, source=located(model.source), adapter=located(model.adapter))
    if model.tokenizer != "bytes":
        model = replace(model, tokenizer=located(model.tokenizer))
    data = {name: file if file in SAMPLES else absolute(file) for name, file in experiment.data.items()}
    steps = list(experiment.steps)
    for place, step in enumerate(steps):
        if step.lm_eval:
            tasks = [absolute(name) if name.endswith(TASK_FILE) else name for name in step.lm_eval.tasks]
            steps[place] = replace(step, lm_eval=replace(step.lm_eval, tasks=tasks))
        if step.quantize and step.quantize.types:
            steps[place] = replace(step, quantize=replace(step.quantize, types=absolute(step.quantize.types)))
    return replace(experiment, model=model, data=data, steps=steps)

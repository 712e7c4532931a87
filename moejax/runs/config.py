"""From a YAML file and overrides to the experiments of a run."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from itertools import product
from os.path import abspath, exists
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from moejax.errors import MoejaxError, require_known
from moejax.model.fingerprint import digest
from moejax.runs.schema import CONFIG_VERSION, TASK_FILE, Experiment, Step
from moejax.runs.yaml_text import LARGEST_CONFIG, Lines, parse_yaml
from moejax.text.corpus import read_corpus

SAMPLES = ("sample:train", "sample:test")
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
        return Path(self.output or f"runs/{self.name}-{digest(self.described(False))[:8]}").expanduser()

    def described(self, defaults: bool = True) -> list[Any]:
        return [_SCHEMA.dump_python(p.experiment, mode="json", exclude_defaults=not defaults) for p in self.points]

    def resolved(self) -> dict[str, Any]:
        """With every default written out. It is a config itself."""
        first = self.described()[0]
        steps = [{kind: settings for kind, settings in step.items() if settings is not None} for step in first["steps"]]
        return first | {"steps": steps, "sweep": self.sweep}

    def path(self, name: str) -> Path:
        return self.home / Path(name).expanduser()


def _unknown_keys(kind: Any, value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each with the keys that could stand there."""
    if is_dataclass(kind) and isinstance(value, dict):
        known = get_type_hints(kind)
        for key, item in value.items():
            here = (*path, str(key))
            yield from _unknown_keys(known[key], item, here) if key in known else [(here, list(known))]
    elif get_origin(kind) is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_keys(get_args(kind)[0], item, (*path, str(index)))
    else:
        for option in get_args(kind):
            yield from _unknown_keys(option, value, path)


def _validated(origin: Path, table: dict[str, Any], lines: Lines) -> Experiment:
    def place(path: Sequence[Any]) -> str:
        line = lines.get(tuple(map(str, path)))
        return f"{origin}{f', line {line}' if line else ''}"

    for path, known in _unknown_keys(Experiment, table, ()):
        within = f"in {'.'.join(path[:-1])}, " * (len(path) > 1)
        require_known(f"{place(path)}: {within}the key", path[-1], known + ["output", "sweep"] * (len(path) == 1))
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


def _with_settings(step: Any) -> Any:
    """`- save` and `- save:` stand for `- save: {}`."""
    step = {step: {}} if isinstance(step, str) else step
    return {kind: {} if own is None else own for kind, own in step.items()} if isinstance(step, dict) else step


def _with(node: Any, keys: Sequence[str], value: Any, dotted: str) -> Any:
    """A changed copy, since an alias may share the original. A step is named by its place, or by its kind."""
    if not keys:
        return value
    key: Any = int(keys[0]) if keys[0].isdecimal() else keys[0]
    node = {} if node is None else copy.copy(node)
    if isinstance(node, list) and isinstance(key, str):
        require_known(f"in {dotted}, the step", key, get_type_hints(Step))
        if len(found := [at for at, step in enumerate(node) if isinstance(step, dict) and key in step]) != 1:
            raise MoejaxError(
                f"{dotted}: there are {len(found)} {key} steps; name one by its place, as in steps.0.{key}"
            )
        return _with(node, [str(found[0]), *keys], value, dotted)
    if not isinstance(node, dict) and not (isinstance(node, list) and key < len(node)):
        raise MoejaxError(f"{dotted}: there is no {key!r} in {node!r:.60}")
    node[key] = _with(node[key] if isinstance(node, list) else node.get(key), keys[1:], value, dotted)
    return node


def _changed(table: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    for dotted, value in [("", None), *changes.items()]:
        table = _with(table, dotted.split("."), value, dotted) if dotted else dict(table)
        if isinstance(table.get("steps"), list):
            table["steps"] = list(map(_with_settings, table["steps"]))
    return table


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
    table, lines = parse_yaml(str(path), read_corpus(path, LARGEST_CONFIG))
    if not isinstance(table, dict):
        raise MoejaxError(f"{path} is not a config: it needs the keys model and steps")
    # First, or the new keys of a later version would be reported as typing mistakes.
    if isinstance(version := table.get("version"), int) and version > CONFIG_VERSION:
        raise MoejaxError(f"{path}: version is {version}, and this moejax reads up to {CONFIG_VERSION}; upgrade it")
    sweep, changes = dict(_sweep(path, table.pop("sweep", None) or {})), {}
    for text in overrides:
        dotted, equals, given = text.partition("=")
        if not equals or not 0 < len(dotted) < 256:
            raise MoejaxError(f"an override is KEY=VALUE, as in model.quantize=Q8_0, not {text!r:.60}")
        value = parse_yaml(f"the override {dotted}", given)[0]
        if dotted.partition(".")[0] == "sweep":
            sweep = _sweep(path, (value or {}) if dotted == "sweep" else sweep | {dotted.partition(".")[2]: value})
        else:
            changes[dotted] = _from_here(dotted, value)
            sweep.pop(dotted, None)
    table = _changed(table, changes)
    if not isinstance(output := table.pop("output", None), str | None):
        raise MoejaxError(f"{path}: output must be a folder's name, not {output!r:.60}")
    grid = [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]
    points = [Point(swept, _validated(path, _changed(table, swept), lines)) for swept in grid]
    _require_effect(path, table, points, changes)
    config = RunConfig(path.stem, path.parent, output, sweep, points)
    return replace(config, points=[Point(swept, _located(config, experiment)) for swept, experiment in points])


def _from_here(dotted: str, value: Any) -> Any:
    """A file named on the command line is found from the working folder."""
    names_file = dotted in ("model.source", "model.adapter", "model.tokenizer") or dotted.startswith("data.")
    names_file |= dotted.endswith("quantize.types")
    return str(Path(value).absolute()) if names_file and isinstance(value, str) and value and exists(value) else value


def _require_effect(origin: Path, table: dict[str, Any], points: list[Point], changes: dict[str, Any]) -> None:
    """A step has two names, so a sweep may overwrite an override unseen."""
    for dotted, value in changes.items():
        swept = _changed(table, points[-1].swept), _changed(table, points[0].swept)
        if (
            dotted.startswith("steps.")
            and dotted.count(".") > 1
            and any(_changed(t, {dotted: value}) != t for t in swept)
        ):
            raise MoejaxError(f"{origin}: the sweep overwrites {dotted}; spell it as the sweep does, to take it out")


def _located(config: RunConfig, experiment: Experiment) -> Experiment:
    """Files get absolute paths. A source that is not there may be an alias or a hub id."""

    def located(name: str | None) -> Any:
        folder = name and config.path(name.partition(":")[0])
        return abspath(config.path(name)) if name and folder and (exists(config.path(name)) or exists(folder)) else name

    model = experiment.model
    model = replace(model, **{key: located(getattr(model, key)) for key in ("source", "adapter")})
    if model.tokenizer != "bytes":
        model = replace(model, tokenizer=located(model.tokenizer))
    data = {name: file if file in SAMPLES else abspath(config.path(file)) for name, file in experiment.data.items()}
    steps = list(experiment.steps)
    for place, step in enumerate(steps):
        if step.lm_eval:
            tasks = [abspath(config.path(name)) if name.endswith(TASK_FILE) else name for name in step.lm_eval.tasks]
            steps[place] = replace(step, lm_eval=replace(step.lm_eval, tasks=tasks))
        if step.quantize and step.quantize.types:
            steps[place] = replace(step, quantize=replace(step.quantize, types=abspath(config.path(step.files[0]))))
    return replace(experiment, model=model, data=data, steps=steps)

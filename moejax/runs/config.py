"""From a YAML file and overrides to the experiments of a run."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from glob import iglob
from itertools import product
from os.path import abspath, exists
from pathlib import Path, PurePath
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np
import yaml
from pydantic import ValidationError

from moejax.data.files import read_text
from moejax.digests import digest
from moejax.errors import MoejaxError, require_known
from moejax.paths import any_path, in_bucket, local_path
from moejax.runs.schema import CONFIG_VERSION, FUNCTION_KEYS, SCHEMA, TASK_FILE, Experiment, Step, described, keys_of

# YAML as people write it, within limits, and with the line of every key.

Lines = dict[tuple[str, ...], int]
LARGEST_CONFIG = 1 << 20  # characters
_MOST_VALUES, _DEEPEST = 1 << 17, 32  # once aliases are expanded


class _Loader(yaml.SafeLoader):
    """As in YAML 1.2, 1e-4 is a number, while dates, 010 and 1:30 are not what YAML 1.1 makes of them."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            (tag, pattern) for tag, pattern in resolvers if not tag.endswith(("timestamp", "int", "float", "value"))
        ]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# For a config that is given as a dict.
_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))
_Dumper.add_multi_representer(dict, lambda dumper, table: dumper.represent_dict(dict(table)))
_Dumper.add_representer(range, lambda dumper, numbers: dumper.represent_list(list(numbers[: _MOST_VALUES + 1])))
for _numbers in (np.generic, np.ndarray):
    _Dumper.add_multi_representer(_numbers, lambda dumper, array: dumper.represent_data(array.tolist()))

for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _note_lines(node: Any, path: tuple[str, ...], lines: Lines) -> None:
    if len(lines) > _MOST_VALUES or len(path) > _DEEPEST:
        raise ValueError(f"it is over the limit of {_MOST_VALUES:,} values, or of {_DEEPEST} levels")
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = [(str(index), item, item) for index, item in enumerate(node.value)]
    elif isinstance(node, yaml.MappingNode):
        children = [(key.value if isinstance(key, yaml.ScalarNode) else "?", key, value) for key, value in node.value]
    for name, start, child in children:
        if (*path, name) in lines:
            raise yaml.MarkedYAMLError(problem=f"the key {name!r:.60} appears twice", problem_mark=start.start_mark)
        lines[*path, name] = start.start_mark.line + 1
        _note_lines(child, (*path, name), lines)


def parse_yaml(origin: str, text: str) -> tuple[Any, Lines]:
    lines: Lines = {}
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        _note_lines(root, (), lines)
        return root and loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if (at := text.find("\xa0")) >= 0:
            number = text.count("\n", 0, at) + 1
            advice += f"; line {number} has a no-break space, which YAML does not take for a space"
        raise MoejaxError(f"{origin}{line}: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise MoejaxError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}") from None


def as_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


# Changing a config's table by dotted keys, as overrides and sweeps do.

Table = dict[str, Any]
_LONGEST_KEY = 255


def _names_a_file(dotted: str) -> bool:
    return (
        dotted in ("model.source", "model.adapter", "model.tokenizer")
        or dotted.startswith("data.")
        or dotted.endswith("quantize.types")
    )


def _is_here(name: str) -> bool:
    return exists(name) or ("*" in name and not in_bucket(name) and any(iglob(name, recursive=True)))


def parse_override(text: str) -> tuple[str, Any]:
    """A file that it names is found from the working folder, and not from the config's."""
    dotted, equals, given = text.partition("=")
    if not equals or not 0 < len(dotted) <= _LONGEST_KEY:
        raise MoejaxError(f"an override is KEY=VALUE, as in model.quantize=Q8_0, not {text!r:.60}")
    value, _ = parse_yaml(f"the override {dotted}", given)
    is_function = dotted.endswith(tuple(map(".".join, FUNCTION_KEYS.items()))) and exists(str(value).rpartition(":")[0])
    if isinstance(value, str) and (is_function or (_names_a_file(dotted) and _is_here(value))):
        value = str(Path(value).absolute())
    return dotted, value


def _with_settings(step: Any) -> Any:
    """`- save` and `- save:` stand for `- save: {}`."""
    step = {step: {}} if isinstance(step, str) else step
    return {kind: {} if own is None else own for kind, own in step.items()} if isinstance(step, dict) else step


def _spelled_out(table: Table) -> Table:
    if not isinstance(table.get("steps"), list):
        return dict(table)
    return table | {"steps": list(map(_with_settings, table["steps"]))}


def _place_of(kind: str, steps: list[Any], dotted: str) -> int:
    require_known(f"in {dotted}, the step", kind, keys_of(Step))
    found = [place for place, step in enumerate(steps) if isinstance(step, dict) and kind in step]
    if len(found) != 1:
        raise MoejaxError(f"{dotted}: there are {len(found)} {kind} steps; name one by its place, as in steps.0.{kind}")
    return found[0]


def _with(node: Any, keys: Sequence[str], value: Any, dotted: str) -> Any:
    """A changed copy, since an alias may share the original. A step is named by its place, or by its kind."""
    if not keys:
        return value
    key: Any = int(keys[0]) if keys[0].isdecimal() else keys[0]
    node = {} if node is None else copy.copy(node)
    if isinstance(node, list) and isinstance(key, str):
        return _with(node, [str(_place_of(key, node, dotted)), *keys], value, dotted)
    if not isinstance(node, dict) and not (isinstance(node, list) and key < len(node)):
        raise MoejaxError(f"{dotted}: there is no {key!r} in {node!r:.60}")
    node[key] = _with(node[key] if isinstance(node, list) else node.get(key), keys[1:], value, dotted)
    return node


def changed(table: Table, changes: Mapping[str, Any]) -> Table:
    table = _spelled_out(table)
    for dotted, value in changes.items():
        table = _spelled_out(_with(table, dotted.split("."), value, dotted))
    return table


def require_effect(origin: Path, changes: Mapping[str, Any], swept: Sequence[Table]) -> None:
    """A step has two names, so a sweep may overwrite an override unseen. `swept` are tables that it has changed."""
    for dotted, value in changes.items():
        is_within_a_step = dotted.startswith("steps.") and dotted.count(".") > 1
        if is_within_a_step and any(changed(table, {dotted: value}) != table for table in swept):
            raise MoejaxError(f"{origin}: the sweep overwrites {dotted}; spell it as the sweep does, to take it out")


SAMPLES = ("sample:train", "sample:test")
RUN_KEYS = ("output", "sweep")  # beside those of an experiment
_MOST_POINTS = 1024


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
        """The run's folder. Unless `output` names it, its name has a digest of the config."""
        return any_path(self.output or f"runs/{self.name}-{digest(self.described(defaults=False))[:8]}")

    def described(self, defaults: bool = True) -> list[Any]:
        return [described(point.experiment, defaults) for point in self.points]

    def resolved(self) -> dict[str, Any]:
        """The config with every default written out, which is itself a valid config."""
        first = described(self.points[0].experiment)
        steps = [{kind: settings for kind, settings in step.items() if settings is not None} for step in first["steps"]]
        return first | {"steps": steps, "sweep": self.sweep}

    def path(self, name: str) -> Path:
        return self.home / local_path(name)


def _unknown_keys(kind: Any, value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yields the path of each unknown key, with the keys that are allowed there."""
    if is_dataclass(kind) and isinstance(value, dict):
        known = keys_of(kind)  # type: ignore[arg-type]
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
        return SCHEMA.validate_python(table)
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
    for key in given:
        if key.partition(".")[0] in RUN_KEYS:
            raise MoejaxError(f"{origin}: {key} cannot be swept, since all the points of a run share it")
    if (points := math.prod(map(len, given.values()))) > _MOST_POINTS:
        raise MoejaxError(f"{origin}: the sweep has {points:,} points, and the limit is {_MOST_POINTS:,}")
    return given


def _as_a_file_would_give(table: Mapping[str, Any]) -> Any:
    """Passes a dict through YAML, so that it is plain data within the same limits as a file."""
    try:
        text = as_yaml(dict(table))
    except yaml.representer.RepresenterError as error:
        advice = 'a function is named as in "own.py:function"'
        raise MoejaxError(f"a config holds only plain data, not {error.args[-1]!r:.60}; {advice}") from None
    except RecursionError:
        raise MoejaxError(f"the config is over the limit of {_DEEPEST} levels") from None
    return parse_yaml("the config", text)[0]


def read_config(given: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> RunConfig:
    """An override of a swept key takes it out of the sweep. `sweep.KEY=[...]` puts one in."""
    if isinstance(given, Mapping):  # it is as if it lay in the working folder
        path, table, lines = Path("config"), _as_a_file_would_give(given), Lines()
    else:
        path, (table, lines) = given, parse_yaml(str(given), read_text(given, LARGEST_CONFIG))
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
    data = {
        name: file if file in SAMPLES or in_bucket(file) else absolute(file) for name, file in experiment.data.items()
    }
    steps = list(experiment.steps)
    for place, step in enumerate(steps):
        if step.lm_eval:
            tasks = [absolute(name) if name.endswith(TASK_FILE) else name for name in step.lm_eval.tasks]
            steps[place] = replace(step, lm_eval=replace(step.lm_eval, tasks=tasks))
        if step.quantize and step.quantize.types:
            steps[place] = replace(step, quantize=replace(step.quantize, types=absolute(step.quantize.types)))
        if (key := FUNCTION_KEYS.get(step.kind)) and ".py:" in (function := getattr(step.settings, key)):
            steps[place] = replace(step, **{step.kind: replace(step.settings, **{key: absolute(function)})})
    return replace(experiment, model=model, data=data, steps=steps)

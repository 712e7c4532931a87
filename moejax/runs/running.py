"""Carrying out a config. Points of a sweep share the steps that they begin with."""

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from moejax.api.language_model import LanguageModel
from moejax.api.loading import init, load
from moejax.checkpoints.atomic import write_text
from moejax.digests import digest
from moejax.parallel.job import default_mesh
from moejax.paths import local_path
from moejax.runs import folder
from moejax.runs.config import RunConfig, read_config
from moejax.runs.inputs import identity_of, inputs_of
from moejax.runs.results import RunResults, save_plot
from moejax.runs.schema import Experiment
from moejax.runs.steps import LEAVE_NO_MARK, STEPS, Task, Workbench


def step_names(config: RunConfig) -> list[list[str]]:
    """For each point, its steps' folders: by place and kind, and in a sweep by the first point that has the step."""
    names: dict[str, str] = {}
    table = []
    for number, (point, described) in enumerate(zip(config.points, config.described(), strict=True)):
        key, row = digest([described["model"], described["mesh"]]), []
        for place, step in enumerate(point.experiment.steps):
            key = digest([key, described["steps"][place], [described["data"][name] for name in step.texts]])
            name = f"{place}-{step.kind}-point{number}" if config.sweep else f"{place}-{step.kind}"
            row.append(names.setdefault(key, name))
        table.append(row)
    return table


@dataclass
class _Models:
    """Keeps the last one loaded, for the next point."""

    key: Any = None
    lm: LanguageModel | None = None

    def workbench(self, experiment: Experiment) -> Workbench:
        model = experiment.model
        mesh = experiment.mesh or default_mesh()
        site: dict[str, Any] = {"backend": model.backend, "dtype": model.dtype, "mesh": mesh}
        if self.lm is None or self.key != (model, mesh):
            self.key, self.lm = (model, mesh), None  # freed before the next is read
            if model.init:
                self.lm = init(model.init, model.seed, tokenizer=model.tokenizer, **site)
            else:
                options: Any = {"quantize": model.quantize, "adapter": model.adapter, "context": model.context}
                self.lm = load(str(model.source), allow_mismatch=model.allow_mismatch, **options, **site)
        return Workbench(experiment, site, self.lm, self.lm)


def _run_point(bench: Workbench, home: Path, names: list[str], results: dict[str, Any]) -> None:
    for step, name in zip(bench.experiment.steps, names, strict=True):
        done = bool(results[name])
        if done and step.kind in LEAVE_NO_MARK:
            continue
        print(f"{name} (done before)" if done else name, file=sys.stderr)
        (home / name).mkdir(exist_ok=True)
        start, task = time.perf_counter(), Task(home / name, done, partial(folder.append_metrics, home, name))
        measures = STEPS[step.kind](bench, step.settings, task)
        if not done:
            facts = {"seconds": time.perf_counter() - start, "kernels": bench.lm.kernels}
            results[name] = {"history": measures.pop("history", []), "measures": measures} | facts
            folder.write_result(home / name, results[name])
            folder.write_metrics(home, results)


def _results(config: RunConfig, names: list[list[str]], results: dict[str, Any]) -> RunResults:
    rows = []
    for point, own in zip(config.points, names, strict=True):
        row, kinds = dict(point.swept), Counter(step.kind for step in point.experiment.steps)
        for place, (step, name) in enumerate(zip(point.experiment.steps, own, strict=True)):
            label = step.kind if kinds[step.kind] == 1 else f"{place}-{step.kind}"
            row |= {f"{label}.{key}": value for key, value in (results[name] or {}).get("measures", {}).items()}
        rows.append(row)
    return RunResults(config.folder, list(config.sweep), rows)


def dry_run(config: RunConfig) -> list[dict[str, bool]]:
    """Checks all that can be checked without a model. For each point, whether each of its steps is done."""
    inputs = dict.fromkeys(given for given in inputs_of(config.described()) if given.kind != "checkpoint")
    identities = {given: identity_of(given) for given in inputs}
    folder.require_own(config, identities, identities.__getitem__)
    return [{name: bool(folder.read_result(config.folder / name)) for name in row} for row in step_names(config)]


def run(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunResults:
    """Carries out a YAML config, or what is left of it. An override is such as "model.quantize=Q8_0"."""
    plan = read_config(local_path(config), [overrides] if isinstance(overrides, str) else overrides)
    identify = cache(identity_of)
    plan = folder.with_its_folder(plan, identify)
    folder.require_own(plan, (), identify)  # before any weights are fetched
    home, names, models = plan.folder, step_names(plan), _Models()
    inputs = sorted(inputs_of(plan.described()), key=lambda given: given.kind == "checkpoint")  # likewise
    with folder.claimed(plan, {given: identify(given) for given in inputs}):
        results = {name: folder.read_result(home / name) for row in names for name in row}
        folder.write_metrics(home, results)
        for point, own in zip(plan.points, names, strict=True):
            if not all(results[name] for name in own):
                _run_point(models.workbench(point.experiment), home, own, results)
            table = _results(plan, names, results)
            write_text(home / "results.csv", table._to_csv())
        if table._plottable:
            save_plot(home / "results.png", table.plot)
    return table

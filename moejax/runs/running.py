"""Carrying out a config. Points of a sweep share the steps that they begin with."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jax

from moejax.api.language_model import LanguageModel
from moejax.api.loading import init, load
from moejax.checkpoints.local_copies import local_copy
from moejax.checkpoints.output import write_text
from moejax.errors import MoejaxError
from moejax.parallel.job import default_mesh
from moejax.paths import in_bucket, local_path
from moejax.runs import folder
from moejax.runs.config import RunConfig, read_config
from moejax.runs.inputs import function_named, identity_of, inputs_of
from moejax.runs.layout import Layout
from moejax.runs.metrics import Metrics
from moejax.runs.results import RunResults, save_plot
from moejax.runs.schema import Experiment, Step
from moejax.runs.steps import LEAVE_NO_MARK, STEPS, Task, Workbench

_SHARE_FOR_THE_TABLE = 0.05  # of the time. Writing it after every point of a long sweep would take the square of that


@dataclass
class _Models:
    """Keeps the last one loaded, for the next point."""

    key: Any = None
    lm: LanguageModel | None = None
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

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
                self.lm = load(
                    str(model.source), allow_mismatch=model.allow_mismatch, memory=model.memory, **options, **site
                )
        return Workbench(experiment, site, self.lm, self.lm, self.functions)


class _Taken(NamedTuple):
    """A step of the point that ran last."""

    name: str
    copies: ExitStack  # a model may go on reading a file that the step has made
    bench: Workbench | None  # as the step left it, if another point will go on from there


class _Sweep:
    def __init__(self, home: Path, claim: folder.Claim, models: _Models) -> None:
        self._home, self._claim, self._models = home, claim, models
        self.results: dict[str, Any] = {name: folder.read_result(home / name) for name in claim.whole.names}
        self._metrics, self._trail, self._table_is_due = Metrics(home, self.results), list[_Taken](), 0.0

    def table(self, layout: Layout) -> RunResults:
        return RunResults._of(self._home, layout, self.results)

    def _write_table(self) -> None:
        start = time.monotonic()
        write_text(self._home / "results.csv", self.table(self._claim.whole)._to_csv())
        self._table_is_due = start + (time.monotonic() - start) / _SHARE_FOR_THE_TABLE

    def _take(self, bench: Workbench, step: Step, name: str, copies: ExitStack) -> None:
        done = self.results[name]
        if done and (step.kind in LEAVE_NO_MARK or done.get("changes_nothing")):
            return
        print(f"{name} (done before)" if done else name, file=sys.stderr)
        start, copy = time.perf_counter(), copies.enter_context(local_copy(self._home / name))
        log, continues = partial(self._metrics.append, name), self._claim.own.continues.get(name)
        task = Task(self._home / name, copy, bool(done), log, continues, facts=dict(done or {"history": []}))
        measures = STEPS[step.kind](bench, step.settings, task)
        if not done:
            copy.upload()
            facts = {"measures": measures, "seconds": time.perf_counter() - start, "kernels": bench.lm.kernels}
            self.results[name] = task.facts | facts
            folder.write_result(self._home / name, self.results[name])
            self._metrics.finish(name, self.results[name])

    def _go_back(self, names: Sequence[str]) -> Workbench | None:
        """Unwinds the previous point to the last of these steps whose workbench it kept, and returns that workbench."""
        trail = self._trail
        while trail and (trail[-1].bench is None or trail[-1].name not in names):
            trail.pop().copies.close()
        return trail[-1].bench if trail else None

    def run(self, experiments: Sequence[Experiment]) -> None:
        left = [
            (experiment, point.steps)
            for experiment, point in zip(experiments, self._claim.own.points, strict=True)
            if not all(self.results[name] for name in point.steps)
        ]
        in_common = ([name for name in one if name in other] for (_, one), (_, other) in pairwise(left))
        forks = {names[-1] for names in in_common if names}
        for experiment, names in left:
            self._run_point(experiment, names, forks)
            if time.monotonic() >= self._table_is_due:
                self._write_table()

    def _run_point(self, experiment: Experiment, names: Sequence[str], forks: set[str]) -> None:
        bench = replace(self._go_back(names) or self._models.workbench(experiment), experiment=experiment)
        for step, name in list(zip(experiment.steps, names, strict=True))[len(self._trail) :]:
            self._trail.append(_Taken(name, copies := ExitStack(), None))
            self._take(bench, step, name, copies)
            if name in forks:
                self._trail[-1] = _Taken(name, copies, replace(bench))

    def close(self) -> None:
        self._go_back([])
        self._metrics.close()
        self._write_table()


def dry_run(config: RunConfig) -> list[dict[str, bool]]:
    """Checks all that can be checked without a model. For each point, whether each of its steps is done."""
    inputs, identify = dict.fromkeys(inputs_of(config.described())), cache(identity_of)
    identities = {given: identify(given) for given in inputs if given.kind != "checkpoint"}
    layout = folder.require_own(config, identities, identify).own
    is_done = {name: bool(folder.read_result(config.folder / name)) for name in layout.names}
    return [{name: is_done[name] for name in point.steps} for point in layout.points]


def _require_writable_formats(config: RunConfig) -> None:
    formats = {step.save.format for point in config.points for step in point.experiment.steps if step.save}
    if "orbax" in formats and in_bucket(config.folder) and jax.process_count() > 1:
        raise MoejaxError(
            "a job cannot save as orbax in a bucket, since that needs a shared disk; save as gguf or safetensors"
        )


def run(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> RunResults:
    """Carries out whatever is left of a config, and returns `RunResults`.

    `config` is a YAML file, or the same as a dict. Each override is a string such as "model.quantize=Q8_0".
    """
    given = config if isinstance(config, Mapping) else local_path(config)
    plan = read_config(given, [overrides] if isinstance(overrides, str) else overrides)
    _require_writable_formats(plan)
    identify, models = cache(identity_of), _Models()
    plan = folder.with_its_folder(plan, identify)
    claim = folder.require_own(plan, (), identify)  # before any weights are fetched
    inputs = sorted(dict.fromkeys(inputs_of(plan.described())), key=lambda each: each.kind == "checkpoint")  # likewise
    for function in (each for each in inputs if each.kind == "function"):
        identify(function)  # which says so if its file is missing
        models.functions[function.name] = function_named(function.name)  # now, and not after the steps before it
    with folder.claimed(plan, {each: identify(each) for each in inputs}, claim):
        with closing(_Sweep(plan.folder, claim, models)) as sweep:
            sweep.run([point.experiment for point in plan.points])
        if (whole := sweep.table(claim.whole))._plottable:
            save_plot(plan.folder / "results.png", whole.plot)
    return sweep.table(claim.own)

"""Carrying out a config. Points of a sweep share the steps that they begin with."""

import json
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import jax
import numpy as np

from moejax.analysis.stats import ExpertStats
from moejax.api.analysing import compare, expert_stats
from moejax.api.language_model import LanguageModel
from moejax.api.loading import init, load
from moejax.api.quantizing import imatrix, quantize
from moejax.api.training import dpo, finetune, grpo
from moejax.checkpoints.imatrix_file import Imatrix
from moejax.checkpoints.local_copies import LocalCopy, local_copy
from moejax.checkpoints.output import replacing, write_text
from moejax.checkpoints.settings import open_file
from moejax.compress.budget import write_plan
from moejax.data.corpus import Stream
from moejax.decoder import Routing
from moejax.digests import digest
from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import default_mesh, true_on_first_process, wait_for_all
from moejax.paths import in_bucket, local_path
from moejax.runs import folder, schema
from moejax.runs.config import RunConfig, read_config
from moejax.runs.inputs import data_named, function_named, identity_of, inputs_of
from moejax.runs.results import RunResults, save_plot
from moejax.runs.schema import Experiment

# What each kind of step does. A step that is done already only brings the model to where it left it.

Measures = dict[str, Any]
_STATS_ARRAYS = ("layers", "tokens", "load", "mean_weight", "reap", "largest_output", "coactivation", "entropy")


@dataclass
class Workbench:
    """What passes from one step to the next."""

    experiment: schema.Experiment
    site: dict[str, Any]  # backend, dtype and mesh
    original: LanguageModel
    lm: LanguageModel
    functions: dict[str, Callable[..., Any]]  # the user's, by their names in the config
    stats: ExpertStats | None = None
    imatrix: Imatrix | None = None

    def text(self, name: str) -> str | Path:
        return data_named(self.experiment.data[name])

    def mixture(self, weights: dict[str, float]) -> Stream:
        files = Counter[Any]()
        for name, weight in weights.items():
            if isinstance(path := self.text(name), str):
                raise MoejaxError(f"only files can be mixed by weight, and {name} is {self.experiment.data[name]}")
            files[path] += weight  # type: ignore[assignment]
        return Stream(dict(files))


@dataclass(frozen=True)
class Task:
    folder: Path
    copy: LocalCopy  # of the folder, for the files that only a disk can take
    done: bool
    log: Callable[[Measures], object]


def _write_stats(path: Path, stats: ExpertStats) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, **{name: getattr(stats, name) for name in _STATS_ARRAYS})


def _read_stats(path: Path) -> ExpertStats:
    try:
        with open_file(path) as file, np.load(file) as saved:
            arrays = {name: saved[name] for name in _STATS_ARRAYS}
    except (ValueError, KeyError, EOFError, BadZipFile, zlib.error):
        raise CheckpointError(f"{path} is damaged; remove {path.parent} to have it made again") from None
    return ExpertStats(tuple(arrays.pop("layers").tolist()), int(arrays.pop("tokens")), **arrays)


def _stats(bench: Workbench, step: schema.OnText, task: Task) -> Measures:
    path = task.folder / "stats.npz"
    if task.done:
        bench.stats = _read_stats(path)
        return {}
    bench.stats = expert_stats(bench.lm, bench.text(step.data), context=step.context, chunks=step.chunks)
    _write_stats(path, bench.stats)
    save_plot(task.folder / "stats.png", bench.stats.plot)
    return bench.stats.summary()


def _imatrix(bench: Workbench, step: schema.OnText, task: Task) -> Measures:
    path = task.copy.local / "imatrix.gguf"
    if not task.done:
        imatrix(bench.lm, bench.text(step.data), context=step.context, chunks=step.chunks).save(path)
        wait_for_all()
    task.copy.fetch(path.name)
    bench.imatrix = Imatrix.load(path)
    return {"rare_experts": len(bench.imatrix.rare_experts())}


def _route(bench: Workbench, step: schema.Route, task: Task) -> Measures:
    bias = {(layer, expert): amount for layer, expert, amount in step.bias} if step.bias else None
    bench.lm = bench.lm.route(step.experts_per_token, top_p=step.top_p, bias=bias, mask=step.mask, zero=step.zero)
    return {}


def _prune(bench: Workbench, step: schema.Prune, task: Task) -> Measures:
    experts: Any = step.fraction if step.experts is None else step.experts
    if step.fraction is not None and step.by != "random" and bench.stats:
        experts = bench.stats.lowest(step.by, step.fraction)
    bench.lm, bench.stats, bench.imatrix = bench.lm.prune(experts, seed=step.seed), None, None
    if not task.done:
        kept = {layer: np.flatnonzero(row).tolist() for layer, row in enumerate(bench.lm._prunings[0]) if len(row)}
        write_text(task.folder / "kept_experts.json", json.dumps(kept))
    return {"experts": sum(bench.lm.config.experts_by_layer)}


def _quantize(bench: Workbench, step: schema.Quantize, task: Task) -> Measures:
    path, before, measures = task.copy.local / "model.gguf", bench.lm, {}
    if not task.done:
        plain = replace(before, model=before.model.with_routing(Routing()))
        texts = [bench.text(name) for name in step.texts]
        # The config says which imatrix is meant, even if a step since has trained the weights.
        guide: Any = {"calibration": texts} if texts else {"imatrix": bench.imatrix, "allow_mismatch": True}
        report = quantize(plain, path, **asdict(step) | guide)
        write_plan(task.copy.local / "types.json", report.types)
        measures = {"bytes": report.bytes, "bits_per_weight": 8 * report.bytes / sum(t.weights for t in report.tensors)}
        wait_for_all()
    task.copy.fetch("*.gguf")
    quantized = load(path, context=before.context, memory=bench.experiment.model.memory, **bench.site).model
    bench.lm = replace(before, model=quantized.with_routing(before.model.routing))
    return measures


def _train(method: Callable[..., LanguageModel], bench: Workbench, task: Task, **settings: Any) -> Measures:
    names, held_out_name = settings.pop("data"), settings.pop("validation")
    data = bench.text(names) if isinstance(names, str) else bench.mixture(names)
    validation = held_out_name and bench.text(held_out_name)
    if settings["tracker"] == "tensorboard":
        settings["tracker"] += f":{task.copy.local / 'tensorboard'}"
    checkpoints = task.folder / "checkpoints"
    bench.lm = method(bench.lm, data, validation=validation, checkpoint_dir=checkpoints, callback=task.log, **settings)
    history: Any = bench.lm.history
    if not task.done:
        save_plot(task.folder / "training.png", history.plot)

    name = "reward" if "reward" in history.rows[-1] else "loss"
    measures = {f"first_{name}": history.rows[0][name], f"last_{name}": history.rows[-1][name]}
    if history.validation:
        rows = {"first": history.validation[0], "last": history.validation[-1], "best": history.best}
        measures |= {f"{which}_validation_{name}": row[name] for which, row in rows.items()}
        measures["best_step"] = history.best["step"]
    held_out = [{key if key == "step" else f"validation_{key}": row[key] for key in row} for row in history.validation]
    return measures | {"history": sorted([*history.rows, *held_out], key=lambda row: row["step"])}


def _finetune(bench: Workbench, step: schema.Finetune, task: Task) -> Measures:
    settings = asdict(step)
    teacher = bench.original if settings.pop("distil") else None
    return _train(finetune, bench, task, teacher=teacher, **settings)


def _dpo(bench: Workbench, step: schema.Dpo, task: Task) -> Measures:
    return _train(dpo, bench, task, **asdict(step))


def _grpo(bench: Workbench, step: schema.Grpo, task: Task) -> Measures:
    return _train(grpo, bench, task, **asdict(step) | {"reward": bench.functions[step.reward]})


def _merge(bench: Workbench, step: schema.Merge, task: Task) -> Measures:
    bench.lm = bench.lm.merge_adapter(step.quantize)
    return {}


def _evaluate(bench: Workbench, step: schema.Evaluate, task: Task) -> Measures:
    reference = bench.original if step.compare or step.replay else None
    text = bench.text(step.data)
    found = compare(bench.lm, reference, text, context=step.context, chunks=step.chunks, replay=step.replay)
    save_plot(task.folder / "evaluation.png", found.plot)
    return {name: value for name, value in asdict(found).items() if isinstance(value, int | float)}


def _generate(bench: Workbench, step: schema.Generate, task: Task) -> Measures:
    prompt = step.prompt if step.raw else [{"role": "user", "content": step.prompt}]
    settings = {name: value for name, value in asdict(step).items() if name not in ("prompt", "raw")}
    return {"text": bench.lm.generate(prompt, **settings).text}


def _lm_eval(bench: Workbench, step: schema.LmEval, task: Task) -> Measures:
    from moejax.harness.tasks import measures_of, run_tasks

    found = run_tasks(bench.lm, **asdict(step))
    write_text(task.folder / "lm_eval.json", json.dumps(found, indent=1, default=str))
    return measures_of(found)


def _save(bench: Workbench, step: schema.Save, task: Task) -> Measures:
    names = {"gguf": "model.gguf", "adapter": "adapter.gguf", "peft": "adapter"}
    path = task.copy.local / names.get(step.format, "model")
    if step.format == "adapter":
        bench.lm.save_adapter(path)
    elif not true_on_first_process(path.exists()):  # it may have been written just before an interruption
        if step.format == "peft":
            bench.lm.save_adapter(path, step.format)
        else:
            bench.lm.save(path, step.format, allow_requantize=step.allow_requantize, speech=step.speech)
    return {"file": f"{task.folder.name}/{path.name}"}


STEPS: dict[str, Callable[[Workbench, Any, Task], Measures]] = {
    "stats": _stats,
    "imatrix": _imatrix,
    "route": _route,
    "prune": _prune,
    "quantize": _quantize,
    "finetune": _finetune,
    "dpo": _dpo,
    "grpo": _grpo,
    "merge": _merge,
    "evaluate": _evaluate,
    "generate": _generate,
    "lm_eval": _lm_eval,
    "save": _save,
}
LEAVE_NO_MARK = ("evaluate", "generate", "lm_eval", "save")  # on the steps that follow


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


def _run_point(
    bench: Workbench, home: Path, names: list[str], results: dict[str, Any], metrics: folder.Metrics, copies: ExitStack
) -> None:
    """A model may go on reading the file that a step has made, so the `copies` outlast their steps."""
    for step, name in zip(bench.experiment.steps, names, strict=True):
        done = bool(results[name])
        if done and step.kind in LEAVE_NO_MARK:
            continue
        print(f"{name} (done before)" if done else name, file=sys.stderr)
        copy = copies.enter_context(local_copy(home / name))
        start, task = time.perf_counter(), Task(home / name, copy, done, partial(metrics.append, name))
        measures = STEPS[step.kind](bench, step.settings, task)
        if not done:
            copy.upload()
            facts = {"seconds": time.perf_counter() - start, "kernels": bench.lm.kernels}
            results[name] = {"history": measures.pop("history", []), "measures": measures} | facts
            folder.write_result(home / name, results[name])
            metrics.rewrite(results)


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


def _require_writable_formats(config: RunConfig) -> None:
    formats = {step.save.format for point in config.points for step in point.experiment.steps if step.save}
    if "orbax" in formats and in_bucket(config.folder) and jax.process_count() > 1:
        raise MoejaxError(
            "a job cannot save as orbax in a bucket, since that needs a shared disk; save as gguf or safetensors"
        )


def run(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunResults:
    """Carries out a YAML config, or what is left of it. An override is such as "model.quantize=Q8_0"."""
    plan = read_config(local_path(config), [overrides] if isinstance(overrides, str) else overrides)
    _require_writable_formats(plan)
    identify = cache(identity_of)
    plan = folder.with_its_folder(plan, identify)
    folder.require_own(plan, (), identify)  # before any weights are fetched
    home, names, models = plan.folder, step_names(plan), _Models()
    inputs = sorted(inputs_of(plan.described()), key=lambda given: given.kind == "checkpoint")  # likewise
    for given in dict.fromkeys(given for given in inputs if given.kind == "function"):
        identify(given)  # which says so if its file is missing
        models.functions[given.name] = function_named(given.name)  # now, and not after the steps before it
    with folder.claimed(plan, {given: identify(given) for given in inputs}):
        results = {name: folder.read_result(home / name) for row in names for name in row}
        (metrics := folder.Metrics(home)).rewrite(results)
        for point, own in zip(plan.points, names, strict=True):
            if not all(results[name] for name in own):
                with ExitStack() as copies:
                    _run_point(models.workbench(point.experiment), home, own, results, metrics, copies)
            table = _results(plan, names, results)
            write_text(home / "results.csv", table._to_csv())
        if table._plottable:
            save_plot(home / "results.png", table.plot)
    return table

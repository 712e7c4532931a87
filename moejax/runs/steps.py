"""What each kind of step does. A step that is done already only brings the model to where it left it."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from moejax.analysis.stats import ExpertStats
from moejax.api.analysing import compare, expert_stats
from moejax.api.language_model import LanguageModel
from moejax.api.loading import load
from moejax.api.quantizing import imatrix, quantize
from moejax.api.training import dpo, finetune, grpo
from moejax.checkpoints.identity import differences, model_identity
from moejax.checkpoints.imatrix_file import Imatrix
from moejax.checkpoints.local_copies import LocalCopy
from moejax.checkpoints.output import replacing, write_text
from moejax.compress.budget import write_plan
from moejax.data.corpus import Stream
from moejax.decoder import Routing
from moejax.errors import DAMAGED_ARRAYS, CheckpointError, MoejaxError
from moejax.parallel.job import true_on_first_process, wait_for_all
from moejax.runs import schema
from moejax.runs.inputs import data_named
from moejax.runs.results import save_plot
from moejax.settings import open_file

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
    continues: str | None  # the step whose training this one lengthens
    facts: dict[str, Any]  # of its result, beside its measures: those that are stored, or else to be added to


def _write_stats(path: Path, stats: ExpertStats) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, **{name: getattr(stats, name) for name in _STATS_ARRAYS})


def _read_stats(path: Path) -> ExpertStats:
    try:
        with open_file(path) as file, np.load(file) as saved:
            arrays = {name: saved[name] for name in _STATS_ARRAYS}
    except DAMAGED_ARRAYS:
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
    if step.fraction is not None and step.by != "random":
        if bench.stats is None:
            raise MoejaxError(
                f"{task.folder.name}: a python step has changed the experts, so put a stats step after it"
            )
        experts = bench.stats.lowest(step.by, step.fraction)
    bench.lm, bench.stats, bench.imatrix = bench.lm.prune(experts, seed=step.seed), None, None
    if not task.done:
        kept = {layer: np.flatnonzero(row).tolist() for layer, row in enumerate(bench.lm._prunings[0]) if len(row)}
        write_text(task.folder / "kept_experts.json", json.dumps(kept))
    return {"experts": sum(bench.lm.config.experts_by_layer)}


def _quantize(bench: Workbench, step: schema.Quantize, task: Task) -> Measures:
    path, before, measures = task.copy.local / "model.gguf", bench.lm, {}
    if not task.done:
        plain = replace(before, model=before.model.with_routing(Routing()).with_edits(()))
        texts = [bench.text(name) for name in step.texts]
        # The config says which imatrix is meant, even if a step since has trained the weights.
        guide: Any = {"calibration": texts} if texts else {"imatrix": bench.imatrix, "allow_mismatch": True}
        report = quantize(plain, path, **asdict(step) | guide)
        write_plan(task.copy.local / "types.json", report.types)
        measures = {"bytes": report.bytes, "bits_per_weight": 8 * report.bytes / sum(t.weights for t in report.tensors)}
        wait_for_all()
    task.copy.fetch("*.gguf")
    quantized = load(path, context=before.context, memory=bench.experiment.model.memory, **bench.site).model
    bench.lm = replace(before, model=quantized.with_routing(before.model.routing).with_edits(before.model.edits))
    return measures


def _train(method: Callable[..., LanguageModel], bench: Workbench, task: Task, **settings: Any) -> Measures:
    names, held_out_name = settings.pop("data"), settings.pop("validation")
    data = bench.text(names) if isinstance(names, str) else bench.mixture(names)
    validation = held_out_name and bench.text(held_out_name)
    if settings["tracker"] == "tensorboard":
        settings["tracker"] += f":{task.copy.local / 'tensorboard'}"
    checkpoints = task.folder.parent / (task.continues or task.folder.name) / "checkpoints"
    bench.lm = method(bench.lm, data, validation=validation, checkpoint_dir=checkpoints, callback=task.log, **settings)
    history: Any = bench.lm.history
    if not task.done:
        save_plot(task.folder / "training.png", history.plot)

    name = "reward" if "reward" in history.rows[-1] else "loss"
    measures = {f"first_{name}": history.rows[0][name], f"last_{name}": history.rows[-1][name]}
    if task.continues:
        measures["continues"] = task.continues
    if history.validation:
        rows = {"first": history.validation[0], "last": history.validation[-1], "best": history.best}
        measures |= {f"{which}_validation_{name}": row[name] for which, row in rows.items()}
        measures["best_step"] = history.best["step"]
    held_out = [{key if key == "step" else f"validation_{key}": row[key] for key in row} for row in history.validation]
    task.facts["history"] = sorted([*history.rows, *held_out], key=lambda row: row["step"])
    return measures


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
            bench.lm.save(
                path, step.format, allow_requantize=step.allow_requantize, speech=step.speech, draft=step.draft
            )
    return {"file": f"{task.folder.name}/{path.name}"}


def _plain(value: Any) -> Any:
    """Converts a measure to JSON data. NaN and infinities become None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if not isinstance(value, str | int | float | None):
        raise MoejaxError(f"a measure is a number, a text, or a list or dict of those, not {value!r:.60}")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _require_same_model(step: schema.Python, lm: LanguageModel, task: Task) -> None:
    """A function's model is not stored, so when it is called again it must return the same one as before."""
    before = task.facts.get("model")
    try:
        now = model_identity(lm.model, before and before["layout"])
    except MoejaxError:  # it calls back into Python, so nothing could tell it from another
        now = None
    if task.done and (differing := differences(before, now) if before and now else "code, as far as can be told"):
        raise MoejaxError(
            f"{task.folder.name} was called again for the steps that are left, and the model from {step.call} differs "
            f"in its {differing}; make the function repeatable, and name a new folder with output=FOLDER"
        )
    task.facts["model"] = now


def _python(bench: Workbench, step: schema.Python, task: Task) -> Measures:
    data = {name: bench.text(name) for name in bench.experiment.data}
    given = bench.functions[step.call](bench.lm, data, **deepcopy(step.with_))
    parts = given if isinstance(given, tuple) else (given,)
    models = [part for part in parts if isinstance(part, LanguageModel)]
    measures = [part for part in parts if isinstance(part, Mapping)]
    if len(models) > 1 or len(measures) > 1 or not 0 < len(parts) == len(models) + len(measures):
        raise MoejaxError(f"{step.call} must return a model, a dict of measures, or both, not {given!r:.60}")
    for lm in models:
        if lm.config.experts_by_layer != bench.lm.config.experts_by_layer:
            bench.stats = bench.imatrix = None
        _require_same_model(step, lm, task)
        bench.lm = lm
    task.facts["changes_nothing"] = not models  # then later steps can do without calling it again
    return dict(_plain(measures[0])) if measures else {}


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
    "python": _python,
}
LEAVE_NO_MARK = ("evaluate", "generate", "lm_eval", "save")  # on the steps that follow

"""Running lm-eval's tasks as a step of a run."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from numbers import Real
from os.path import isabs
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from moejax.api.language_model import LanguageModel
from moejax.errors import require_known
from moejax.harness.model import MoejaxLM


def run_tasks(
    lm: LanguageModel,
    tasks: Sequence[str],
    limit: int | None,
    num_fewshot: int | None,
    chat: bool,
    enable_thinking: bool | None,
    batch_size: int,
    template: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """lm-eval's own report, with every sample. A task is a name, or the absolute path of its file."""
    named = [name for name in tasks if not isabs(name)]
    manager = TaskManager(include_defaults=bool(named))  # indexing its own takes seconds
    for name in named:
        require_known("the lm-eval task", name, manager.all_tasks)
    model = MoejaxLM(lm, batch_size, enable_thinking, template=template)
    with redirect_stdout(sys.stderr):
        return simple_evaluate(
            model,
            tasks=list(tasks),
            task_manager=manager,
            limit=limit,
            num_fewshot=num_fewshot,
            apply_chat_template=chat,
        )


def measures_of(report: dict[str, Any]) -> dict[str, float]:
    """Such as `arc_easy.acc`, beside `arc_easy.acc_error`."""
    measures = {}
    for task, found in report["results"].items():
        for key, value in found.items():
            metric, comma, filter_ = key.partition(",")
            if comma and isinstance(value, Real):
                prefix = task if filter_ == "none" else f"{task}.{filter_}"
                measures[f"{prefix}.{metric.replace('_stderr', '_error')}"] = float(value)
    return measures

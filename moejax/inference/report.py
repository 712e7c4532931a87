"""`moejax check --report`: what is worth knowing about a device, the most valuable first.

The file is written again before every step, so it is of use even if a kernel ends the process.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from moejax.checkpoints.output import write_text
from moejax.checkpoints.presets import PRESETS, q4_k_m
from moejax.inference.bench import measure_speed, random_model
from moejax.inference.generation import Session
from moejax.inference.reply import Request
from moejax.inference.runner import Runner
from moejax.kernels.check.running import Checker, Result
from moejax.kernels.check.self_check import circumstances
from moejax.kernels.check.suite import Check, unpacking_checks
from moejax.kernels.dispatch import Target
from moejax.kernels.memory import free_bytes
from moejax.kernels.tiles import expert_tiling, neighbours
from moejax.models.family import Outline
from moejax.parallel import Splits
from moejax.quant import FORMATS

FORMAT_VERSION = 1
BUDGET_SECONDS = 450  # after which no step is begun that is not essential
_CONFIG = PRESETS["30b"]
_NEW_TOKENS = 128
_MEMORY_SHARE = 0.8  # for the model's weights


class _Step(NamedTuple):
    name: str
    run: Callable[[], None]
    essential: bool = False


def _heading(target: Target) -> dict[str, Any]:
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"format_version": FORMAT_VERSION, "date": date} | circumstances(target)


def report_refusal(path: Path, error: Exception) -> None:
    """Writes the report for a device on which no kernel is tried."""
    write_text(
        path, json.dumps(_heading(Target(jax.local_devices()[0])) | {"errors": {"backend": str(error)}}, indent=1)
    )


class Report:
    def __init__(self, checker: Checker, path: Path, announce: Callable[[Result], None]) -> None:
        self._checker, self._path, self._announce = checker, path, announce
        self._layer_tokens = sorted({1, min(128, checker.shape.tokens), checker.shape.tokens})
        self.facts: dict[str, Any] = {
            **_heading(checker.target),
            "shape": checker.shape._asdict(),
            "running": None,
            "seconds": 0,
            "errors": {},
            "results": [],
            "expert_layer_microseconds": {},
            "model": None,
            "tilings": [],
            "skipped": [],
        }

    def _check(self, check: Check) -> None:
        self._announce(result := self._checker.run(check))
        self.facts["results"].append(asdict(result))
        tokens = {"fused_decode": 1, "fused_128_tokens": 128, "fused_prefill": self._checker.shape.tokens}
        if check.kernel in tokens and result.passed and result.microseconds:
            self.facts["expert_layer_microseconds"].setdefault(check.type, {})[tokens[check.kernel]] = (
                result.microseconds
            )

    def _fitting_outline(self) -> Outline:
        room = _MEMORY_SHARE * free_bytes(self._checker.target.device)
        for layers in range(_CONFIG.layer_count, 0, -1):
            outline = q4_k_m(replace(_CONFIG, layer_count=layers))
            if sum(outline.weight_bytes(self._checker.target.backend, Splits()).values()) < room:
                break
        return outline

    def _time_model(self) -> None:
        outline, tokens = self._fitting_outline(), self._checker.shape.tokens
        runner = Runner(random_model(self._checker.kernels, outline))
        speed = measure_speed(runner, tokens, _NEW_TOKENS, 0, 3)
        self.facts["model"] = model = {"layers": outline.config.layer_count, "prompt_tokens": tokens} | asdict(speed)
        # Together as many tokens as above, so that nothing more is compiled for the layers.
        new = min(_NEW_TOKENS, tokens // 4)
        generated = Session(runner, None, set()).stream(Request(list(range(tokens - new)), new)).finish()
        model["generated_tokens_per_second"] = generated.decode_tokens_per_second
        model["kernels"] = self._checker.kernels.used

    def _try_tiling(self, check: Check, tokens: int) -> None:
        result = asdict(self._checker.run(check))
        kept = {key: result[key] for key in ("type", "passed", "fault", "microseconds")}
        self.facts["tilings"].append({"tokens": tokens, "tiling": asdict(check.tiling)} | kept)

    def _tiling_steps(self, type_name: str) -> Iterator[_Step]:
        target, shape = self._checker.target, self._checker.shape
        for tokens in self._layer_tokens:
            usual = expert_tiling(target, tokens * shape.k, shape.experts, type_name not in FORMATS)
            for tiling in neighbours(target, usual):
                check = Check("fused", type_name, shape.layer(type_name, tokens).case, tiling=tiling)
                yield _Step(f"{tiling} for {tokens} tokens", partial(self._try_tiling, check, tokens))

    def _steps(self, types: Sequence[str]) -> Iterator[_Step]:
        checker = self._checker

        def checking(checks: Sequence[Check], essential: bool = False) -> Iterator[_Step]:
            return (_Step(f"{c.kernel} on {c.type}", partial(self._check, c), essential) for c in checks)

        by_type = {name: list(unpacking_checks(checker.target.backend, checker.shape, name)) for name in types[1:]}
        yield from checking(checker.every_kernel(types[0]), essential=True)
        for name in types[1:2]:
            yield from checking(by_type.pop(name), essential=True)
        if not checker.target.interpret:
            yield _Step("the whole model", self._time_model, essential=True)
        # Types are unpacked alike if their coding is the same.
        codings = {name: FORMATS[name].coding if name in FORMATS else None for name in types}
        for name in dict(zip(reversed(codings.values()), reversed(codings), strict=True)).values():
            if name in by_type:
                yield from checking([by_type[name].pop(0)])
        if checker.target.backend != "cpu":
            yield from self._tiling_steps(types[0])
        while by_type := {name: checks for name, checks in by_type.items() if checks}:
            yield from checking([checks.pop(0) for checks in by_type.values()])

    def write(self, types: Sequence[str]) -> None:
        """A step that raises is recorded under `errors`, and the others go on."""
        start = time.monotonic()

        def save(running: str | None) -> None:
            self.facts |= {"running": running, "seconds": round(time.monotonic() - start)}
            write_text(self._path, json.dumps(self.facts, indent=1))

        for step in self._steps(types):
            if not step.essential and time.monotonic() - start > BUDGET_SECONDS:
                self.facts["skipped"].append(step.name)
                continue
            save(step.name)
            try:
                step.run()
            except Exception as error:
                self.facts["errors"][step.name] = f"{type(error).__name__}: {error!s:.2000}"
        save(None)

"""The commands that report on a model, or on this hardware."""

import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from moejax.cli.job import Hosts
from moejax.cli.options import Backend, Json, Loading, Model, print_json
from moejax.errors import BackendError, MoejaxError, counted
from moejax.paths import local_path

if TYPE_CHECKING:
    from moejax import LanguageModel


def inspect(model: Model, /, *, as_json: Json = False, hosts: Hosts = Hosts()) -> None:
    """Check a checkpoint and show its settings, size and types, without loading its weights."""
    from moejax.checkpoints import open_checkpoint

    summary = open_checkpoint(model).summary()
    if as_json:
        print(json.dumps(summary))
        return
    rows = {
        "path": f"{summary['path']} ({counted(summary['files'], 'weight file')})",
        "parameters": f"{summary['parameters']:,}, of which {summary['active_parameters']:,} active",
        "size": f"{summary['bytes'] / 1e9:.2f} GB, {summary['bits_per_weight']:.2f} bits per weight",
        "tokenizer": "present" if summary["has_tokenizer"] else "none",
        **{name: f"{value:g}" if isinstance(value, float) else value for name, value in summary["config"].items()},
        **{name: f"{use['tensors']} tensors, {use['bytes'] / 1e6:,.1f} MB" for name, use in summary["types"].items()},
    }
    for name, value in rows.items():
        print(f"{name:<20}{'none' if value in (None, ()) else value}")


def _load_as_stored(source: str, loading: Loading) -> "LanguageModel":
    """Ignores the flags that change a model. --swap is kept only for a folder that was saved with custom modules."""
    from moejax.checkpoints import open_checkpoint

    needs_swap = loading.swap and os.path.isdir(os.path.expanduser(source)) and open_checkpoint(source).custom_modules
    swap = loading.swap if needs_swap else None
    return replace(loading, quantize=None, experts_per_token=None, adapter=None, swap=swap).load(source)


def perplexity(
    model: Model,
    /,
    *,
    text: Path,
    chunks: int | None = None,
    reference: str | None = None,
    as_json: Json = False,
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Score a text as llama.cpp does.

    Args:
        text: A UTF-8 text, or a .jsonl file of records.
        chunks: Score only the first so many.
        reference: A second model, run as it is stored, from which KL divergence and top-1 agreement are measured.
    """
    from moejax import compare
    from moejax.data.records import require_readable
    from moejax.data.tokens import CONTEXT

    require_readable(text)  # before the model, which takes longer
    lm = loading.load(model)
    context = loading.context or min(CONTEXT, lm.config.max_positions)
    result = compare(
        lm, _load_as_stored(reference, loading) if reference else None, text, context=context, chunks=chunks
    )
    if as_json:
        print_json(asdict(result), lm)
    else:
        print(result)


def bench(
    model: Model,
    /,
    *,
    prompt_tokens: int = 512,
    new_tokens: int = 128,
    depth: int = 0,
    batch: int = 1,
    runs: int = 5,
    as_json: Json = False,
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Measure prefill and decode speed as llama-bench does.

    Args:
        prompt_tokens: Prefilled in each run.
        new_tokens: Decoded in each run.
        depth: Tokens already in the cache when a run starts.
        batch: Sequences decoded together. The rate is their total.
        runs: The median is reported.
    """
    from moejax.inference.bench import measure_speed

    lm = loading.load(model)
    speed = measure_speed(lm._runner(), prompt_tokens, new_tokens, depth, runs, batch)
    if as_json:
        print_json(asdict(speed), lm)
        return
    for name, median, each in [
        ("prefill", speed.prefill_tokens_per_second, speed.prefill_runs),
        ("decode", speed.decode_tokens_per_second, speed.decode_runs),
    ]:
        print(f"{name:<9}{median:.1f} tokens/s  ({min(each):.1f} to {max(each):.1f})")
    print("kernels  " + ", ".join(f"{operation}: {backend}" for operation, backend in lm.kernels.items()))


# The command that tests the kernels on this hardware.

_ROW = "{:<27}{:<18}{:<22}{:>8}{:>11}  {}"


def check(
    *,
    backend: Backend = "auto",
    interpret: bool = False,
    types: str = "",
    report: Path | None = None,
    as_json: Json = False,
    hosts: Hosts = Hosts(),
) -> None:
    """Run every kernel against the reference, and time it. Needs no model.

    Args:
        backend: Default: that of the device which JAX finds.
        interpret: Run the gpu or tpu kernels in Pallas's interpreter on the CPU, at a small size.
        types: Such as Q4_K,Q6_K. Default: all.
        report: Also time the 30B shape and other tile sizes, and write it all to this JSON file, as for a bug report.
            After 7.5 minutes, tile sizes and the less usual types are skipped.
    """
    from moejax.inference.report import Report, report_refusal
    from moejax.kernels.check.running import Checker, Result, chosen_types

    report = report and local_path(report)
    names = chosen_types(types.replace(",", " ").split())
    try:
        checker = Checker(backend, interpret)
    except BackendError as error:
        if report:
            report_refusal(report, error)
        raise
    results: list[Result] = []

    def announce(result: Result) -> None:
        if not as_json:
            if not results:
                print(_ROW.format("kernel", "type", "backend", "NMSE", "time, us", "share of the limit"))
            error = "" if result.nmse is None else f"{result.nmse:.0e}"
            time = "" if result.microseconds is None else f"{result.microseconds:,.0f}"
            share = f"{result.share_of_limit:4.0%} of {result.limit}" if result.limit else ""
            verdict = "" if result.passed else "  FAILED"
            print(
                _ROW.format(result.kernel, result.type, result.backend, error, time, share + verdict).rstrip(),
                flush=True,
            )
        results.append(result)

    errors = {}
    if report is None:
        for each in checker.checks(names):
            announce(checker.run(each))
    else:
        (written := Report(checker, report, announce)).write(names)
        errors, skipped = written.facts["errors"], len(written.facts["skipped"])
        unfinished = f"; there was no time for {counted(skipped, 'step')}" if skipped else ""
        print(f"Wrote {report}{unfinished}", file=sys.stderr)
    if as_json:
        print(json.dumps({"device": checker.target.device.device_kind, "results": list(map(asdict, results))}))
    failures = {f"{result.kernel} on {result.type}": result.fault for result in results if result.fault} | errors
    if failures:
        name, cause = next(iter(failures.items()))
        raise MoejaxError(f"{len(failures)} of the checks failed, such as {name}: {cause.splitlines()[0]}")

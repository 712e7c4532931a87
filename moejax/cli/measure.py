"""The commands that report on a model."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from moejax.cli.job import Hosts
from moejax.cli.options import Json, Loading, Model, print_json
from moejax.errors import counted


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
        reference: A second model, run as it is stored, to measure KL divergence and top-1 agreement from.
    """
    from moejax import compare
    from moejax.data.chunks import CONTEXT
    from moejax.data.records import require_readable

    require_readable(text)  # before the model, which takes longer
    lm, as_stored = loading.load(model), replace(loading, quantize=None, experts_per_token=None, adapter=None)
    context = loading.context or min(CONTEXT, lm.config.max_positions)
    result = compare(lm, as_stored.load(reference) if reference else None, text, context=context, chunks=chunks)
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

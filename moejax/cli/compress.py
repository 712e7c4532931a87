"""The commands that make a model smaller."""

import json
import operator
import signal
import sys
from collections import Counter
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path

from moejax.cli.job import Hosts
from moejax.cli.options import Json, Loading, Model
from moejax.errors import MoejaxError, counted
from moejax.paths import local_path

_FEW_TOKENS = 32


def _parse_overrides(given: list[str]) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for text in given:
        pattern, _, type_name = text.rpartition("=")
        if not pattern:
            raise MoejaxError(f"--tensor-type is NAME=TYPE, as in ffn_down=Q6_K, not {text!r:.60}")
        overrides.setdefault(pattern, type_name.strip())
    return overrides


def quantize(
    source: Model,
    output: Path,
    preset: str | None = None,
    *,
    size: str | None = None,
    types: Path | None = None,
    calibration: list[Path] | None = None,
    calibration_tokens: int | None = None,
    save_types: Path | None = None,
    imatrix: Path | None = None,
    tensor_type: list[str] | None = None,
    allow_requantize: bool = False,
    allow_mismatch: bool = False,
    split: str | None = None,
    threads: int | None = None,
    dry_run: bool = False,
    as_json: Json = False,
    hosts: Hosts = Hosts(),
) -> None:
    """Write a GGUF file in one of llama-quantize's presets, or with the best types for a size.

    Args:
        output: The GGUF file to write.
        preset: Such as Q4_K_M or IQ3_XXS; or BF16, F16 or F32.
        size: In place of a preset, the largest file, such as 12GB or 7.5GiB. Needs --calibration.
        types: In place of a preset, a plan from --save-types.
        calibration: A text or .jsonl file, for which rounding errors are compensated. Repeat it with several kinds.
        calibration_tokens: The most that are used; 32,768 unless given.
        save_types: Write the plan to this JSON file, in a dry run too.
        imatrix: From `moejax imatrix` or llama-imatrix.
        tensor_type: NAME=TYPE, where NAME is a regular expression for GGUF's names. May be repeated; the first wins.
        allow_requantize: Convert weights that are quantized already.
        allow_mismatch: Use an imatrix that was measured on another model.
        split: The largest part, such as 40G.
        threads: Default: two for each core. The file does not depend on it.
        dry_run: Only print the types and sizes.
    """
    import moejax
    from moejax.api.quantizing import CALIBRATION_TOKENS
    from moejax.compress.budget import require_plan_writable, write_plan

    if save_types:
        require_plan_writable(save_types, output)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up
    try:
        report = moejax.quantize(
            source,
            output,
            preset,
            size=size,
            types=types,
            calibration=calibration,
            calibration_tokens=CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens,
            imatrix=imatrix,
            tensor_types=_parse_overrides(tensor_type or []),
            allow_requantize=allow_requantize,
            allow_mismatch=allow_mismatch,
            split=split,
            threads=threads,
            dry_run=dry_run,
        )
    finally:
        signal.signal(signal.SIGTERM, before)
    if save_types:
        write_plan(save_types, report.types)
    if as_json:
        print(json.dumps(asdict(report) | {"types": report.types}, default=str))
        return
    for tensor in report.tensors if dry_run else ():
        print(f"{tensor.name:<32}{tensor.type:<9}{tensor.bytes / 1e6:>12,.2f} MB")
    parts = f", the first of {len(report.files)} parts" if len(report.files) > 1 else ""
    print(f"{report}\n{'Would write' if dry_run else 'Wrote'} {report.files[0]}{parts}: {report.bytes / 1e9:.2f} GB")


def imatrix(
    model: Model | None = None,
    /,
    *,
    output: Path,
    text: Path | None = None,
    chunks: int | None = None,
    merge: list[Path] | None = None,
    as_json: Json = False,
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Measure how much each weight matters on a text, for `moejax quantize` or llama-quantize.

    Args:
        output: The file to write, in llama.cpp's GGUF form.
        text: A UTF-8 text, or a .jsonl file of records.
        chunks: Use only the first so many.
        merge: An imatrix file to add. May be repeated. Without a model and text, files are only merged.
    """
    import moejax
    from moejax.checkpoints.gguf.writer import require_writable
    from moejax.data.records import require_readable

    if (model is None) != (text is None) or not (model or merge):
        raise MoejaxError("give a model with --text, or files to --merge, or both")
    require_writable(output := local_path(output), "imatrix")
    parts = [moejax.Imatrix.load(path) for path in merge or []]
    if model and text:
        require_readable(text)  # before the model, which takes longer
        lm = loading.load(model)
        parts.append(moejax.imatrix(lm, text, context=loading.context, chunks=chunks))
    if loading.allow_mismatch:  # the result then has the last one's record of its model
        parts = [*(replace(part, _base=None) for part in parts[:-1]), parts[-1]]
    result = reduce(operator.add, parts)
    result.save(output)
    rare = result.rare_experts(_FEW_TOKENS)
    if as_json:
        experts = [{"layer": layer, "expert": expert, "tokens": count} for (layer, expert), count in rare.items()]
        print(json.dumps({"entries": len(result.entries), "chunks": result.chunks, "rare_experts": experts}))
        return
    source = f"{counted(result.chunks, 'chunk')} of {result.chunk_size} tokens"
    print(f"Wrote {output}: {len(result.entries)} weights, from {source}")
    if rare:
        unseen, rarest = Counter(rare.values())[0], sorted(rare, key=rare.__getitem__)[:10]
        count = counted(len(rare), "expert")
        print(f"{count} saw fewer than {_FEW_TOKENS} tokens, and {unseen} of them none. The rarest:")
        print("\n".join(f"  layer {layer}, expert {expert}: {rare[layer, expert]}" for layer, expert in rarest))
        print("A longer or more varied text would reach more of them.", file=sys.stderr)

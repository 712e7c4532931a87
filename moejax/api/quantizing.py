"""Making a GGUF file, and the importance or the calibration that guides it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

from moejax.api.analysing import chunks_of
from moejax.api.language_model import LanguageModel, require_model
from moejax.api.model_loader import ModelLoader
from moejax.api.prompts import is_chat
from moejax.checkpoints import Checkpoint, open_checkpoint
from moejax.checkpoints.imatrix_file import Imatrix
from moejax.checkpoints.sketch import sketch_of_checkpoint, sketch_of_model
from moejax.compress.budget import Budget, candidates, read_plan, write_plan
from moejax.compress.calibrated import resumable, weights_digest, write_compensated
from moejax.compress.calibration import CalibrationPass
from moejax.compress.imatrix import measure_importance
from moejax.compress.recipe import REQUANTIZING, Recipe, file_type, make_recipe, require_one_request
from moejax.compress.sensitivity import measure_costs
from moejax.compress.to_gguf import GGUFWriting, QuantizeReport
from moejax.data.records import Data
from moejax.data.tokens import (
    CONTEXT,
    Tokenizing,
    beginning_and_tokens,
    equal_shares,
    records_to_measure,
    split_into_chunks,
)
from moejax.digests import unusual_fields
from moejax.errors import MoejaxError, require_integer
from moejax.models.family import require_stock
from moejax.paths import local_path
from moejax.program_cache import keeping_programs
from moejax.sizes import parse_size
from moejax.text import Tokenizer

CALIBRATION_TOKENS = 1 << 15
_FEWEST_TOKENS, _MOST_TOKENS = 16, 1 << 22
_SAMPLED_TOKENS = 1 << 20  # a text's share is spread over its first so many


def _with_a_share_each(calibration: Data, most_tokens: int) -> list[Data]:
    """A list of records or chats is one data set, as a file of them is. So are more texts than there are chunks."""
    is_rows = getattr(calibration, "ndim", 0) == 2
    items = list(calibration) if is_rows or isinstance(calibration, list | tuple) else []  # type: ignore[arg-type]
    are_records = all(isinstance(item, Integral | Mapping) or is_chat(item) for item in items)
    return [calibration] if are_records or len(items) > max(2, most_tokens // CONTEXT) else items


def _chunks(checkpoint: Checkpoint, calibration: Data, most: int) -> Int32[np.ndarray, "chunks tokens"]:
    @cache
    def tokenizer() -> Tokenizer:
        if not checkpoint.load_tokenizer:
            raise MoejaxError(f"{checkpoint.path} has no tokenizer, so its calibration must be token ids")
        return checkpoint.load_tokenizer()

    require_integer("calibration_tokens", most, _FEWEST_TOKENS, _MOST_TOKENS)
    config, tokenized = checkpoint.config, []
    tokenizing, sampled = Tokenizing(tokenizer, config.vocabulary_size), max(_SAMPLED_TOKENS, most)
    for text in _with_a_share_each(calibration, most):
        beginning, ids = beginning_and_tokens(tokenizing, records_to_measure(text), sampled)
        if len(ids) <= len(beginning):
            raise MoejaxError(f"{text if isinstance(text, os.PathLike) else 'a calibration text'} is empty")
        tokenized.append((beginning, ids))
    context = min(CONTEXT, config.max_positions)
    ids = equal_shares([ids for _, ids in tokenized], most, context)
    if len(ids) < _FEWEST_TOKENS:
        raise MoejaxError(f"the calibration text has only {len(ids)} tokens; aim for {CALIBRATION_TOKENS:,}")
    return np.stack(split_into_chunks(ids, min(context, len(ids)), tokenized[0][0]))


def calibration_pass(checkpoint: Checkpoint, calibration: Data, most_tokens: int) -> CalibrationPass:
    if jax.process_count() > 1:
        raise MoejaxError("calibration needs only one layer in memory, and runs in one process; leave the job out")
    loader = ModelLoader.choose("auto", None, None)
    return CalibrationPass(
        checkpoint.merged(), _chunks(checkpoint, calibration, most_tokens), loader.partition(), loader.dtype
    )


def quantize_calibrated(
    text_pass: CalibrationPass,
    recipe: Recipe,
    size: int | None,
    output: Path,
    writing: Callable[[Recipe], GGUFWriting],
    dry_run: bool,
) -> QuantizeReport:
    """With a `size`, the recipe is the smallest that there can be."""

    def with_types(types: Any) -> GGUFWriting:
        return writing(replace(recipe, types=types))

    def planned(budget: Budget) -> QuantizeReport:
        return with_types(budget.spent_on(measure_costs(text_pass, budget.options))).report(written=False)

    checkpoint, unplanned = text_pass.checkpoint, writing(recipe)
    budget = size and Budget(checkpoint, size, recipe.types, recipe.pinned, lambda types: with_types(types).output.size)
    if dry_run and not budget:
        return unplanned.report(written=False)
    model = weights_digest(checkpoint), unusual_fields(checkpoint.config), text_pass.partition.kernels.backend
    if dry_run and budget:
        return planned(budget)
    request = text_pass.chunks, size, list(recipe.types.values()), list(recipe.pinned), unplanned.output.layout
    with resumable(output, [model, request]) as progress:
        if budget and not progress.plan.exists():
            write_plan(progress.plan, planned(budget).types)
        return write_compensated(
            with_types(read_plan(checkpoint, progress.plan)) if budget else unplanned, text_pass, progress
        )


def imatrix(lm: LanguageModel, text: Data, *, context: int | None = None, chunks: int | None = None) -> Imatrix:
    """Measures how much each weight matters, and returns an `Imatrix`. The text is read as for `compare`."""
    require_model("imatrix", lm)
    dataset = Path(text).name if isinstance(text, os.PathLike) else "text"
    return measure_importance(lm._runner(), chunks_of(lm, records_to_measure(text), context, chunks), dataset)


def _require_measured_on(source: object, checkpoint: Checkpoint, imatrix: Imatrix) -> None:
    """On this model with its adapter, if it has one, or without."""
    if not imatrix._base:
        return
    for adapter in [{}, checkpoint.adapter] if checkpoint.adapter else [{}]:
        if isinstance(source, LanguageModel):
            own = sketch_of_model(source.model, adapter)
        else:
            own = sketch_of_checkpoint(checkpoint, adapter)
        if not (label := imatrix._base.difference(own)):
            return
    raise MoejaxError(
        f"the imatrix is for another model, or another pruning of this one: {label} differs. If that is meant, pass "
        "allow_mismatch=True or --allow-mismatch"
    )


@keeping_programs()
def quantize(
    source: str | os.PathLike[str] | LanguageModel,
    output: str | os.PathLike[str],
    preset: str | None = None,
    *,
    size: int | str | None = None,
    types: Mapping[str, str] | str | os.PathLike[str] | None = None,
    calibration: Data | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    imatrix: Imatrix | str | os.PathLike[str] | None = None,
    tensor_types: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
    allow_mismatch: bool = False,
    split: int | str | None = None,
    threads: int | None = None,
    dry_run: bool = False,
) -> QuantizeReport:
    """Writes a GGUF file, and returns a `QuantizeReport`. Give one of `preset`, `size` and `types`.

    Args:
        source: Anything that `load` opens, or a `LanguageModel`.
        preset: One of llama-quantize's, such as "Q4_K_M".
        size: The most that the file may take, such as "12GB" or "11GiB". It needs `calibration`.
        types: A plan: an earlier report's `types`, or a JSON file of them.
        calibration: A text, or a list of texts, on which rounding errors are measured and corrected.
        calibration_tokens: The most tokens to use, up to 4 million. Each text gives an equal share, from its first
            million.
        imatrix: An `Imatrix` or its file, in place of calibration.
        tensor_types: Overrides, from a regular expression for tensor names to a type. The first match wins.
        allow_requantize: Converts weights that are quantized already, which adds a second error to the first.
        allow_mismatch: Accepts an imatrix that was measured on another model.
        split: The largest part of a split file, such as "40GB".
        threads: Two for each core by default. The file does not depend on it.
        dry_run: Only reports the types and sizes.
    """
    path = local_path(output)
    require_one_request(preset, size, types, calibrated := calibration is not None)
    if calibrated and imatrix is not None:
        raise MoejaxError("calibration measures all that an imatrix holds, and more; give only one of them")
    budget = None if size is None else parse_size("size", size)
    split_bytes = 0 if split is None else parse_size("split", split)
    if threads is not None:
        require_integer("threads", threads, 1, 1024)
    if imatrix is not None and not isinstance(imatrix, Imatrix):
        imatrix = Imatrix.load(imatrix)
    checkpoint = source._checkpoint() if isinstance(source, LanguageModel) else open_checkpoint(source)
    require_stock("gguf", checkpoint.config, checkpoint.custom_modules)
    if types is not None:
        wanted: Any = read_plan(checkpoint, types)
    else:
        wanted = {name: own[0] for name, own in candidates(checkpoint).items()} if budget else str(preset)
    recipe = make_recipe(
        checkpoint, wanted, imatrix, tensor_types, None if allow_requantize else REQUANTIZING, calibrated
    )
    labels = {}
    if imatrix:
        if not allow_mismatch:
            _require_measured_on(source, checkpoint, imatrix)
        labels = {
            "quantize.imatrix.entries_count": len(imatrix.entries),
            "quantize.imatrix.chunks_count": imatrix.chunks,
        }

    def writing(recipe: Recipe) -> GGUFWriting:
        return GGUFWriting(
            checkpoint,
            recipe,
            path,
            labels={"general.file_type": file_type(checkpoint, recipe)} | labels,
            split_bytes=split_bytes,
            threads=threads,
        )

    if calibration is not None:
        text_pass = calibration_pass(checkpoint, calibration, calibration_tokens)
        return quantize_calibrated(text_pass, recipe, budget, path, writing, dry_run)
    return writing(recipe).report(written=False) if dry_run else writing(recipe).write()

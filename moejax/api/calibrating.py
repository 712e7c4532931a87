"""Quantizing with a text: what is read of it, and the order of the work."""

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

from moejax.api.model_loader import ModelLoader
from moejax.api.prompts import is_chat
from moejax.checkpoints import Checkpoint
from moejax.compress.budget import Budget
from moejax.compress.calibrated import write_compensated
from moejax.compress.calibration_pass import CalibrationPass
from moejax.compress.recipe import Recipe
from moejax.compress.report import QuantizeReport
from moejax.compress.resuming import resumable, weights_digest
from moejax.compress.sensitivity import measure_costs
from moejax.compress.to_gguf import GGUFWriting
from moejax.compress.type_plan import read_plan, write_plan
from moejax.data.chunks import CONTEXT, beginning_and_tokens, equal_shares, records_to_measure, split_into_chunks
from moejax.data.records import Data
from moejax.data.tokens import Tokenizing
from moejax.digests import unusual_fields
from moejax.errors import MoejaxError, require_integer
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

"""Quantizing with a text: what is read of it, and the order of the work."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

from moejax.api.assembly import Site
from moejax.api.prompts import is_chat
from moejax.checkpoints import Checkpoint
from moejax.compress.budget import Budget
from moejax.compress.calibrated import write_compensated
from moejax.compress.recipe import Recipe
from moejax.compress.report import QuantizeReport
from moejax.compress.resuming import resumable, weights_digest
from moejax.compress.sensitivity import measure_costs
from moejax.compress.to_gguf import GGUFWriting
from moejax.compress.type_plan import read_plan, write_plan
from moejax.compress.walk import Walk
from moejax.data.chunks import CONTEXT, beginning_and_tokens, equal_shares, records_to_measure, split_into_chunks
from moejax.data.records import Data
from moejax.data.tokens import Tokenizing
from moejax.digests import unusual_fields
from moejax.errors import MoejaxError, require_integer
from moejax.text import Tokenizer

CALIBRATION_TOKENS = 1 << 15
_FEWEST_TOKENS, _MOST_TOKENS = 16, 1 << 22
_SAMPLED_TOKENS = 1 << 20  # a text's share is spread over its first so many


def as_texts(calibration: Any) -> list[Data]:
    """Those that get a share each. A list of records or chats is one data set, as a file of them is."""
    if getattr(calibration, "ndim", 0) == 2:
        return list(calibration)
    if not isinstance(calibration, list | tuple) or not calibration:
        return [calibration]
    is_one = isinstance(calibration[0], Integral) or all(isinstance(i, Mapping) or is_chat(i) for i in calibration)
    return [calibration] if is_one else list(calibration)


def _chunks(checkpoint: Checkpoint, texts: Sequence[Data], most: int) -> Int32[np.ndarray, "chunks tokens"]:
    @cache
    def tokenizer() -> Tokenizer:
        if not checkpoint.load_tokenizer:
            raise MoejaxError(f"{checkpoint.path} has no tokenizer, so its calibration must be token ids")
        return checkpoint.load_tokenizer()

    require_integer("calibration_tokens", most, _FEWEST_TOKENS, _MOST_TOKENS)
    config, tokenized = checkpoint.config, []
    tokenizing, sampled = Tokenizing(tokenizer, config.vocabulary_size), max(_SAMPLED_TOKENS, most)
    for text in texts:
        beginning, ids = beginning_and_tokens(tokenizing, records_to_measure(text), sampled)
        if len(ids) <= len(beginning):
            raise MoejaxError(f"{text if isinstance(text, os.PathLike) else 'a calibration text'} is empty")
        tokenized.append((beginning, ids))
    context = min(CONTEXT, config.max_positions)
    ids = equal_shares([ids for _, ids in tokenized], most, context)
    if len(ids) < _FEWEST_TOKENS:
        raise MoejaxError(f"the calibration text has only {len(ids)} tokens; aim for {CALIBRATION_TOKENS:,}")
    return np.stack(split_into_chunks(ids, min(context, len(ids)), tokenized[0][0]))


def walk_of(checkpoint: Checkpoint, texts: Sequence[Data], most_tokens: int) -> Walk:
    if jax.process_count() > 1:
        raise MoejaxError("calibration needs only one layer in memory, and runs in one process; leave the job out")
    site = Site.choose("auto", None, None)
    return Walk(checkpoint.merged(), _chunks(checkpoint, texts, most_tokens), site.partition(), site.dtype)


def quantize_calibrated(
    walk: Walk, recipe: Recipe, size: int | None, output: Path, writing: Callable[[Recipe], GGUFWriting], dry_run: bool
) -> QuantizeReport:
    """With a `size`, the recipe is the smallest that there can be."""

    def with_types(types: Any) -> GGUFWriting:
        return writing(replace(recipe, types=types))

    def planned(budget: Budget) -> QuantizeReport:
        return with_types(budget.spent_on(measure_costs(walk, budget.options))).report(written=False)

    checkpoint, unplanned = walk.checkpoint, writing(recipe)
    budget = size and Budget(checkpoint, size, recipe.types, recipe.pinned, lambda types: with_types(types).output.size)
    if dry_run and not budget:
        return unplanned.report(written=False)
    model = weights_digest(checkpoint), unusual_fields(checkpoint.config), walk.setup.kernels.backend
    if dry_run and budget:
        return planned(budget)
    request = walk.chunks, size, list(recipe.types.values()), list(recipe.pinned), unplanned.output.layout
    with resumable(output, [model, request]) as progress:
        if budget and not progress.plan.exists():
            write_plan(progress.plan, planned(budget).types)
        return write_compensated(
            with_types(read_plan(checkpoint, progress.plan)) if budget else unplanned, walk, progress
        )

"""Measuring a model on a text."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from moejax.analysis.comparison import (
    Comparison,
    Matches,
    Reference,
    Router,
    compare_on,
    contradicted,
    matched_by_counts,
    matched_by_routers,
    predict,
)
from moejax.analysis.contexts import MOST_CONTEXTS, ExpertContexts, find_contexts
from moejax.analysis.lens import MOST_PREDICTIONS, LogitLens, read_through_head
from moejax.analysis.reference_cache import ReferenceCache
from moejax.analysis.stats import ExpertStats, measure_experts
from moejax.api.language_model import LanguageModel, require_model, require_same_tokens, require_vocabulary
from moejax.api.prompts import Prompt
from moejax.api.tracing import require_one_sequence_if_replayed, sequences_of
from moejax.data.records import Data, Record
from moejax.data.tokens import Ids, read_chunks, records_to_measure
from moejax.errors import MoejaxError, require_integer
from moejax.paths import local_path
from moejax.progress import progress


def chunks_of(lm: LanguageModel, records: Iterable[Record], context: int | None, chunks: int | None) -> list[Ids]:
    rows = read_chunks(lm._tokenizing(), records, context, chunks, lm._longest)
    require_one_sequence_if_replayed(lm.model, len(rows))
    return rows


def _require_experts(function: str, lm: LanguageModel) -> None:
    require_model(function, lm)
    if not lm.config.sparse_layers:
        raise MoejaxError("there is nothing to measure: this model has no experts")


def _with_progress(chunks: Iterable[Any], count: int | None) -> Iterable[Any]:
    return progress(chunks, desc="Measuring", total=count, unit="chunk")


def expert_stats(
    lm: LanguageModel, text: Data, *, context: int | None = None, chunks: int | None = None
) -> ExpertStats:
    """What each expert does over some data.

    Args:
        text: a str of text, a Path to a file, a record, a chat, `Inputs`, token ids, or a list of these.
        context: tokens in a chunk. Unless given, it is 512 for texts, and each chat is one chunk.
        chunks: use only the first so many. The rest of the data is not read.
    """
    _require_experts("expert_stats", lm)
    reader = lm._reader()
    return measure_experts(reader.runner, _with_progress(sequences_of(reader, text, context, chunks), chunks))


def expert_contexts(
    lm: LanguageModel, text: Data, layer: int, *, count: int = 5, context: int | None = None, chunks: int | None = None
) -> ExpertContexts:
    """For each expert of a layer, the tokens that it favours, and the places where it gets the most weight.

    Args:
        count: how many places are kept for each expert. Each is of another token.
        text, context, chunks: as for `expert_stats`.
    """
    _require_experts("expert_contexts", lm)
    require_integer("count", count, 1, MOST_CONTEXTS)
    require_integer("the layer", layer, 0, lm.config.layer_count - 1)
    traces = lm.traces(text, {"expert_ids": layer}, context=context, chunks=chunks, batch_size=1)
    return find_contexts(_with_progress(traces, chunks), lm.config, int(layer), count, lm.tokenizer)


def logit_lens(lm: LanguageModel, text: Prompt, layers: Iterable[int] | int | None = None, top: int = 5) -> LogitLens:
    """What the model would say after each token, if it stopped at a layer.

    Args:
        text: one text, chat or list of ids.
        layers: those whose `residual` is read; the number of layers stands for the model's output. Unless given, all.
        top: how many of the likeliest tokens are kept.
    """
    require_model("logit_lens", lm)
    require_integer("top", top, 1, min(MOST_PREDICTIONS, lm.config.vocabulary_size))
    trace = lm.trace(text, {"residual": layers})
    if trace.ids.ndim > 1:
        raise MoejaxError("the logit lens takes one sequence at a time")
    return read_through_head(lm._runner(), trace, top, lm.tokenizer)


def _routers(lm: LanguageModel) -> list[Router]:
    """None at all if a swapped module has dropped any."""
    names = [name for name in lm.types if name.endswith("ffn_gate_inp.weight")]
    if not names or len(names) < len(lm.config.sparse_layers):
        return []
    return list(map(np.asarray, lm.tensors(r"ffn_gate_inp\.weight$").values()))


def _same_experts(lm: LanguageModel, counts: Sequence[int], routers: list[Router] | None) -> Matches | None:
    """From the reference's numbers of experts by layer, and its routers, which a cache of version 1 lacks."""
    by_counts = matched_by_counts(lm.config.experts_by_layer, counts, lm._prunings)
    if routers is None or tuple(np.flatnonzero(counts)) != lm.config.sparse_layers:
        return by_counts
    own = _routers(lm)
    if matches := matched_by_routers(own, routers):
        return matches
    return None if by_counts and contradicted(by_counts, own, routers) else by_counts


def _as_reference(
    lm: LanguageModel, reference: LanguageModel | None, cache: str | os.PathLike[str] | None, context: int
) -> Reference | None:
    routers = None
    if reference is not None:
        require_same_tokens(lm, reference, "reference")
        routers = _routers(reference)
    if cache is not None:
        held = ReferenceCache(local_path(cache), reference._runner() if reference else None, routers, context)
        require_vocabulary(lm, held.vocabulary_size, "reference")
        return Reference(held.predictions, _same_experts(lm, held.experts, held.routers))
    if reference is None:
        return None
    same = _same_experts(lm, reference.config.experts_by_layer, routers)
    return Reference(partial(predict, reference._runner(), with_routing=bool(same)), same)


def compare(
    lm: LanguageModel,
    reference: LanguageModel | None,
    text: Data,
    *,
    context: int | None = None,
    chunks: int | None = None,
    replay: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Perplexity by llama.cpp's method, and against a reference, KL, top-1 agreement and changes in routing.

    Args:
        reference: None gives only the perplexity, unless `cache` holds a reference's predictions.
        text: data as `finetune` takes it. Records are joined, with an end token between them.
        context: tokens in a chunk; 512, or all the data if that is shorter.
        chunks: use only the first so many. The rest of the data is not read.
        replay: `lm` uses the experts that the reference chose, with its own weights for them.
        cache: a folder that keeps the reference's predictions, so that it runs only once for each chunk.
    """
    require_model("compare", lm, *([] if reference is None else [reference]))
    rows = chunks_of(lm, records_to_measure(text), context, chunks)
    if reference is not None:
        require_one_sequence_if_replayed(reference.model, len(rows))
    other = _as_reference(lm, reference, cache, len(rows[0]))
    if replay and not (other and other.same_experts):
        raise MoejaxError("replay needs a reference with the same experts as the model")
    return compare_on(lm._runner(), rows, other, replay)

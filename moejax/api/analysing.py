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
    """Measures what each expert does on some data, and returns `ExpertStats`.

    Args:
        text: A text, the `Path` of a file, a record, a chat, `Inputs`, token ids, or a list of those.
        context: The tokens in a chunk. By default a text is cut every 512, and each chat is one chunk.
        chunks: Reads only the first so many chunks.
    """
    _require_experts("expert_stats", lm)
    reader = lm._reader()
    return measure_experts(reader.runner, _with_progress(sequences_of(reader, text, context, chunks), chunks))


def expert_contexts(
    lm: LanguageModel, text: Data, layer: int, *, count: int = 5, context: int | None = None, chunks: int | None = None
) -> ExpertContexts:
    """Finds the tokens that each expert of a layer favours, and returns `ExpertContexts`.

    It keeps the `count` places where each expert gets the most weight, each of a different token. The data is read as
    for `expert_stats`.
    """
    _require_experts("expert_contexts", lm)
    require_integer("count", count, 1, MOST_CONTEXTS)
    require_integer("the layer", layer, 0, lm.config.layer_count - 1)
    traces = lm.traces(text, {"expert_ids": layer}, context=context, chunks=chunks, batch_size=1)
    return find_contexts(_with_progress(traces, chunks), lm.config, int(layer), count, lm.tokenizer)


def logit_lens(lm: LanguageModel, text: Prompt, layers: Iterable[int] | int | None = None, top: int = 5) -> LogitLens:
    """Returns a `LogitLens`: the `top` tokens that the model would predict if it stopped at each of the `layers`.

    `text` is one text, chat or list of ids. The number of layers stands for the model's own output.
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
    """Scores a model on a text, beside a reference model, and returns a `Comparison`.

    Args:
        reference: None gives only the perplexity, unless `cache` holds a reference's predictions.
        text: Any data. Records are joined, with an end token between them.
        context: The tokens in a chunk. The default is 512, or all of a shorter text.
        chunks: Reads only the first so many chunks.
        replay: Makes `lm` use the experts that the reference chose.
        cache: A folder that keeps the reference's predictions, so that it need run only once.
    """
    require_model("compare", lm, *([] if reference is None else [reference]))
    rows = chunks_of(lm, records_to_measure(text), context, chunks)
    if reference is not None:
        require_one_sequence_if_replayed(reference.model, len(rows))
    other = _as_reference(lm, reference, cache, len(rows[0]))
    if replay and not (other and other.same_experts):
        raise MoejaxError("replay needs a reference with the same experts as the model")
    return compare_on(lm._runner(), rows, other, replay)

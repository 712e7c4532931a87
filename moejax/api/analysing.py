"""Measuring a model on a text."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice

import numpy as np
from tqdm.auto import tqdm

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
from moejax.analysis.reference_cache import ReferenceCache
from moejax.analysis.stats import ExpertStats, measure_experts
from moejax.api.language_model import LanguageModel, require_model, require_same_tokens, require_vocabulary
from moejax.api.prompts import Reader
from moejax.data.forms import Chat
from moejax.data.records import Data, Record, blamed
from moejax.data.tokens import Ids, read_chunks, records_to_measure
from moejax.errors import MoejaxError, require_integer
from moejax.media.layout import Inputs, Media
from moejax.paths import local_path


def require_one_sequence_if_replayed(lm: LanguageModel | None, count: int) -> None:
    if lm and lm.model.routing.replay is not None and count > 1:
        raise MoejaxError(
            "this view replays the routing of one sequence, and the data makes several, which would all take its "
            "experts; `compare(..., replay=True)` replays a reference's in each chunk"
        )


def chunks_of(
    lm: LanguageModel, records: Iterable[Record], context: int | None, chunks: int | None, keep_rest: bool = False
) -> list[Ids]:
    rows = read_chunks(lm._tokenizing(), records, context, chunks, lm._longest, keep_rest)
    require_one_sequence_if_replayed(lm, len(rows))
    return rows


def _sequences(
    lm: LanguageModel, reader: Reader, records: Iterable[Record], context: int | None, chunks: int | None
) -> Iterator[tuple[Ids, Media | None]]:
    """Unless a context is given, a chat is a sequence of its own. All else is joined and cut."""

    def is_whole(record: Record) -> bool:
        return context is None and isinstance(record.content, Chat | Inputs)

    for whole, alike in groupby(records, is_whole):
        if not whole:
            yield from map(reader.tokens, chunks_of(lm, alike, context, chunks, keep_rest=True))
            continue
        for place, content in alike:
            with blamed(place):
                if isinstance(content, Chat):
                    yield reader.tokens(content.messages, tools=content.tools, template=content.variables)
                else:
                    yield reader.tokens(content)


def expert_stats(
    lm: LanguageModel, text: Data, *, context: int | None = None, chunks: int | None = None
) -> ExpertStats:
    """What each expert does over some data.

    Args:
        text: a str of text, a Path to a file, a record, a chat, `Inputs`, token ids, or a list of these.
        context: tokens in a chunk. Unless given, it is 512 for texts, and each chat is one chunk.
        chunks: use only the first so many. The rest of the data is not read.
    """
    require_model("expert_stats", lm)
    if not lm.config.sparse_layers:
        raise MoejaxError("there is nothing to measure: this model has no experts")
    if chunks is not None:
        require_integer("the number of chunks", chunks, 1, 2**31 - 1)
    reader = lm._reader()

    def counted() -> Iterator[tuple[Ids, Media | None]]:
        count = 0
        sequences = islice(_sequences(lm, reader, records_to_measure(text), context, chunks), chunks)
        for count, sequence in enumerate(sequences, 1):
            require_one_sequence_if_replayed(lm, count)
            yield sequence
        if not count:
            raise MoejaxError("there is nothing to measure: the data is empty")

    progress = tqdm(counted(), desc="Measuring", total=chunks, unit="chunk", leave=False, disable=None)
    return measure_experts(reader.runner, progress)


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
    require_one_sequence_if_replayed(reference, len(rows))
    other = _as_reference(lm, reference, cache, len(rows[0]))
    if replay and not (other and other.same_experts):
        raise MoejaxError("replay needs a reference with the same experts as the model")
    return compare_on(lm._runner(), rows, other, replay)

"""Measuring a model on a text."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int
from tqdm.auto import tqdm

from moejax.analysis.comparison import Comparison, Reference, compare_on
from moejax.analysis.matching import Matches, matched_by_counts, matched_by_routers
from moejax.analysis.reference_cache import ReferenceCache
from moejax.analysis.scoring import predict
from moejax.analysis.stats import ExpertStats
from moejax.analysis.summing import measure_experts
from moejax.api.language_model import LanguageModel, require_model, require_vocabulary
from moejax.api.prompts import Chat, is_chat
from moejax.errors import MoejaxError, require_integer
from moejax.model.inputs import as_array
from moejax.paths import local_path
from moejax.text import Tokenizer
from moejax.text.corpus import meant_as_text, read_corpus, split_into_chunks

Text = str | os.PathLike[str] | Sequence[int] | Int[ArrayLike, " tokens"]
CONTEXT = 512


def ids_of(text: Text, tokenizer: Callable[[], Tokenizer]) -> tuple[list[int], Int[np.ndarray, " tokens"]]:
    """What each chunk of it begins with, and its tokens."""
    beginning, ids = [], text
    if isinstance(text, str | os.PathLike):
        corpus = meant_as_text(text) if isinstance(text, str) else read_corpus(Path(text))
        beginning, ids = tokenizer().encode(""), tokenizer().encode(corpus.removesuffix("\n"), parse_special=False)
    ids = as_array(ids, "the text")
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or (ids >= 2**31).any():
        raise MoejaxError(f"a text is a str, a Path to a UTF-8 file, or a list of token ids, not {text!r:.60}")
    return beginning, ids


def chunks_of(
    lm: LanguageModel, text: Text, context: int | None, chunks: int | None, keep_rest: bool = False
) -> list[Int[np.ndarray, " tokens"]]:
    """Unless a context is given, a short text is one chunk."""
    beginning, ids = ids_of(text, lambda: lm.tokenizer)
    if context is None:
        context = min(CONTEXT, lm.context or lm.config.max_positions, max(4, len(ids)))
    return split_into_chunks(ids, context, chunks, beginning, keep_rest)


def expert_stats(
    lm: LanguageModel, text: Text | Chat | Sequence[Chat], *, context: int | None = None, chunks: int | None = None
) -> ExpertStats:
    """What each expert does over a text, which is cut into separate chunks; or over chats, each of which is one.

    Args:
        text: a str is the text itself, a Path a UTF-8 file, and ints are token ids. A chat is messages or `Inputs`.
        context: tokens in a chunk of a text; 512 unless given.
        chunks: use only the first so many.
    """
    require_model("expert_stats", lm)
    if not lm.config.sparse_layers:
        raise MoejaxError("there is nothing to measure: this model has no experts")
    given: Any = [text] if is_chat(text) else text
    if isinstance(given, list | tuple) and given and all(map(is_chat, given)):
        if context is not None:
            raise MoejaxError("a chat is measured whole, so context goes only with a text")
        if chunks is not None:
            require_integer("chunks", chunks, 1, 2**31 - 1)
        given = given[:chunks]
    else:
        given = chunks_of(lm, given, context, chunks, keep_rest=True)
    reader, progress = lm._reader(), tqdm(given, desc="Measuring", unit="chunk", leave=False, disable=None)
    return measure_experts(reader.runner, map(reader.tokens, progress))


def _same_experts(lm: LanguageModel, reference: LanguageModel | None, counts: Sequence[int]) -> Matches | None:
    """`counts` are of the reference's experts, which is all that a cache knows of them."""
    if reference and reference.config.sparse_layers == lm.config.sparse_layers:
        own, theirs = ([*map(np.asarray, each.tensors(r"ffn_gate_inp\.weight$").values())] for each in (lm, reference))
        if matches := matched_by_routers(own, theirs):
            return matches
    return matched_by_counts(lm.config.experts_by_layer, counts, lm._prunings)


def _as_reference(
    lm: LanguageModel, reference: LanguageModel | None, cache: str | os.PathLike[str] | None
) -> Reference | None:
    if cache is not None and reference and reference.model.edits:
        raise MoejaxError("a cache cannot tell one edit's function from another's, so its reference may have no edits")
    if cache is not None:
        held = ReferenceCache(local_path(cache), reference._runner() if reference else None)
        require_vocabulary(lm, held.vocabulary_size, "reference")
        return Reference(held.predictions, _same_experts(lm, reference, held.experts))
    if reference is None:
        return None
    require_vocabulary(lm, reference.config.vocabulary_size, "reference")
    same = _same_experts(lm, reference, reference.config.experts_by_layer)
    return Reference(partial(predict, reference._runner(), with_routing=bool(same)), same)


def compare(
    lm: LanguageModel,
    reference: LanguageModel | None,
    text: Text,
    *,
    context: int | None = None,
    chunks: int | None = None,
    replay: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Perplexity by llama.cpp's method, and against a reference, KL, top-1 agreement and changes in routing.

    Args:
        reference: None gives only the perplexity, unless `cache` holds a reference's predictions.
        text, context, chunks: as for `expert_stats`.
        replay: `lm` uses the experts that the reference chose, with its own weights for them.
        cache: a folder that keeps the reference's predictions, so that it runs only once for each chunk.
    """
    require_model("compare", lm, *([] if reference is None else [reference]))
    rows, other = chunks_of(lm, text, context, chunks), _as_reference(lm, reference, cache)
    if replay and not (other and other.same_experts):
        raise MoejaxError("replay needs a reference with the same experts as the model")
    return compare_on(lm._runner(), rows, other, replay)

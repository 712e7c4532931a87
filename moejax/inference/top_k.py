"""A vocabulary's likeliest tokens, in order. Ties go to the lower id."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.kernels.formulas import Formulas

TOP_K = 64
_LOWEST = -1e38


class TopK(NamedTuple):
    ids: Int32[Array, " count"]
    odds: Float32[Array, " count"]  # the first has 1
    before: Float32[Array, " count"]  # the sum of those ahead
    total: Float32[Array, ""]  # of all the vocabulary's odds. Not finite if the logits have gone wrong


def best_first(
    formulas: Formulas, count: int, logits: Float32[Array, " vocabulary"], temperature: Float32[Array, ""]
) -> TopK:
    scores = (logits - logits.max()) / temperature
    ids = formulas.highest(scores, min(count, len(scores)))
    odds = jnp.exp(scores[ids])
    return TopK(ids, odds, jnp.cumsum(odds) - odds, jnp.exp(scores).sum())


def _merged(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    """Merges two triples of a peak logit, the sum of odds relative to it, and the inverse temperature."""
    peak, coldness = lax.max(first[0], second[0]), lax.max(first[2], second[2])
    shares = [total * lax.exp((own - peak) * coldness) for own, total, _ in (first, second)]
    return peak, shares[0] + shares[1], coldness


def _in_groups(logits: Array) -> Array:
    padded = jnp.pad(jnp.maximum(logits, _LOWEST), (0, -len(logits) % TOP_K), constant_values=_LOWEST)
    return padded.reshape(-1, TOP_K)


def _peaks_and_sums(logits: Array, sums: Any, coldness: Any) -> tuple[Array, Array]:
    """The peak and the sum of odds over the last axis, in one pass."""
    operands = logits, jnp.broadcast_to(sums, logits.shape), jnp.full_like(logits, coldness)
    return lax.reduce(operands, tuple(map(jnp.float32, (_LOWEST, 0, 0))), _merged, [logits.ndim - 1])[:2]


def log_total_by_groups(logits: Float32[Array, " vocabulary"]) -> Float32[Array, ""]:
    """`logsumexp` for a GPU, where XLA's takes five launches."""
    peak, total = _peaks_and_sums(*_peaks_and_sums(_in_groups(logits), jnp.float32(1), 1), 1)
    return peak + jnp.log(total)


def _ranks(scores: Array, ids: Array) -> Array:
    return ((scores > scores[:, None]) | ((scores == scores[:, None]) & (ids < ids[:, None]))).sum(axis=1)


def _in_order(ranks: Array, *arrays: Array, summed: Array | None = None) -> list[Array]:
    """The first of each array by rank; and for each of those, the sum of what is ahead of it in `summed`."""
    places = jnp.arange(min(TOP_K, len(ranks)))[:, None]
    picked = [jnp.where(ranks == places, array, 0) for array in arrays]
    picked += [] if summed is None else [jnp.where(ranks < places, summed, 0)]
    # XLA would otherwise make another launch for an array of which only the first is used.
    return lax.optimization_barrier([terms.sum(axis=1, dtype=terms.dtype) for terms in picked])


def best_by_ranking(logits: Float32[Array, " vocabulary"], temperature: Float32[Array, ""]) -> TopK:
    """For a GPU, where `top_k` is a sort of 28 launches.

    The best 64 tokens lie in the 64 groups that have the highest peaks. Groups, and then their tokens, are few enough
    to compare every pair.
    """
    groups = _in_groups(logits)
    peaks, sums = _peaks_and_sums(groups, jnp.float32(1), 1 / temperature)
    numbers = jnp.arange(len(groups), dtype=jnp.int32)
    # Only the best group's total is right, and only that one is used.
    totals = (sums * jnp.exp(jnp.minimum(peaks - peaks[:, None], 0) / temperature)).sum(axis=1)
    chosen, peaks, totals = _in_order(_ranks(peaks, numbers), numbers, peaks, totals)
    ids = (chosen[:, None] * TOP_K + jnp.arange(TOP_K, dtype=jnp.int32)).ravel()
    candidates = groups.at[chosen].get(mode="promise_in_bounds").ravel()
    odds = jnp.exp((candidates - peaks[0]) / temperature)
    ids, odds, before = _in_order(_ranks(candidates, ids), ids, odds, summed=odds)
    return TopK(ids, odds, before, jnp.where(peaks[0] > _LOWEST, totals[0], jnp.nan))

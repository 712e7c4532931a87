from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels import KeysAndValues, attention
from tests.support.weights import nmse

SCALE = 0.11
rare = pytest.mark.rare


def by_formula(queries, keys, values, dy):
    """One sequence's three gradients in float64. The queries are those of its last tokens."""
    group = queries.shape[1] // keys.shape[1]
    queries, dy = np.float64(queries), np.float64(dy)
    keys, values = (np.float64(each).repeat(group, axis=1) for each in (keys, values))
    shares = np.tril(np.exp(SCALE * np.einsum("thd,shd->hts", queries, keys)), len(keys) - len(queries))
    shares /= shares.sum(axis=-1, keepdims=True)
    d_shares = np.einsum("thd,shd->hts", dy, values)
    d_scores = SCALE * shares * (d_shares - (shares * d_shares).sum(axis=-1, keepdims=True))
    by_query_head = np.einsum("hts,thd->shd", d_scores, queries), np.einsum("hts,thd->shd", shares, dy)
    d_cache = (each.reshape(len(keys), -1, group, keys.shape[-1]).sum(axis=2) for each in by_query_head)
    return np.einsum("hts,shd->thd", d_scores, keys), *d_cache


def gradients(kernels, dy, queries, fresh, cache, starts, stops, firsts=None):
    @jax.jit
    def run(dy, starts, stops, firsts, *operands):
        return jax.vjp(lambda *xs: attention(kernels, *xs, starts, stops, SCALE, None, firsts)[0], *operands)[1](dy)

    operands = dy, np.int32(starts), np.int32(stops), firsts, queries, *fresh, KeysAndValues(*cache)
    found = jax.tree.map(np.float32, run(*jax.device_put(operands, kernels.target.device)))
    if kernels.backend in ("gpu", "tpu"):
        assert kernels.used["attention_gradient"].startswith(kernels.backend)
    return found


@pytest.mark.parametrize(
    ("heads", "key_heads", "size"),
    [(8, 2, 128), pytest.param(3, 1, 40, marks=rare), (2, 1, 256), pytest.param(1, 1, 136, marks=rare)],
)
def test_after_a_cached_start_whatever_lies_in_the_padding(rng, kernels, heads, key_heads, size):
    tokens, capacity, starts, stops = 70, 210, [0, 125, 3], [70, 142, 3]
    truth = rng.standard_normal((2, 3, capacity, key_heads, size)).astype(jnp.bfloat16)
    queries, dy = rng.standard_normal((2, 3, tokens, heads, size), np.float32)
    cache, fresh = truth.copy(), np.zeros((2, 3, tokens, key_heads, size), np.float32)
    for b, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        fresh[:, b] = truth[:, b, start : start + tokens]
        cache[:, b, start:], fresh[:, b, stop - start :], queries[b, stop - start :] = np.nan, np.nan, np.nan

    d_queries, *d_fresh, d_cache = gradients(kernels, dy, queries, fresh, cache.swapaxes(2, 3), starts, stops)

    for b, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        count = stop - start
        assert not any(each[b, count:].any() for each in (d_queries, *d_fresh))
        assert not any(each[b, :, start if count else 0 :].any() for each in d_cache)
        if count:
            d_old = (each[b, :, :start].swapaxes(0, 1) for each in d_cache)
            d_all = (np.concatenate([old, new[b, :count]]) for old, new in zip(d_old, d_fresh, strict=True))
            want = by_formula(queries[b, :count], *truth[:, b, :stop], dy[b, :count])
            assert max(map(nmse, (d_queries[b, :count], *d_all), want)) < 1e-4


@pytest.mark.parametrize("size", [64, pytest.param(256, marks=pytest.mark.exhaustive)])
def test_packed_sequences_have_the_gradients_that_they_have_alone(rng, kernels, size):
    lengths = [2, 140, 3, 130, 25]
    edges = np.cumsum([0, *lengths])
    fresh = np.float32(rng.standard_normal((2, 1, 306, 1, size)).astype(jnp.bfloat16))
    queries, dy = rng.standard_normal((2, 1, 306, 3, size), np.float32)
    cache, firsts = np.zeros((2, 1, 1, 306, size), jnp.bfloat16), np.int32([np.repeat(edges, [*lengths, 6])])

    *got, _ = gradients(kernels, dy, queries, fresh, cache, [0], [300], firsts)

    for own in (slice(*pair) for pair in pairwise(edges)):
        want = by_formula(queries[0, own], *fresh[:, 0, own], dy[0, own])
        assert max(map(nmse, (each[0, own] for each in got), want)) < 2e-4

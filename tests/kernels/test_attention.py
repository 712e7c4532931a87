from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels import KeysAndValues, attention
from moejax.kernels.attention import PAGE_TOKENS
from moejax.kernels.native.library import instruction_sets, library
from tests.support.weights import nmse

SCALE = 0.11
WIDE_HEADS = [(16, 2, 256), (32, 2, 256), (4, 1, 256), (1, 1, 256), (4, 2, 136)]


def by_loop(queries, keys, values, start):
    result = np.zeros(queries.shape)
    group = queries.shape[1] // keys.shape[1]
    for token, head in np.ndindex(queries.shape[:2]):
        seen = slice(start + token + 1), head // group
        shares = np.exp(SCALE * keys[seen].astype(np.float64) @ queries[token, head])
        result[token, head] = shares @ values[seen].astype(np.float64) / shares.sum()
    return result


@pytest.mark.parametrize(
    ("heads", "key_heads", "size"),
    [(16, 2, 128), pytest.param(4, 2, 64, marks=pytest.mark.rare), (6, 2, 40), (2, 1, 256)]
    + [pytest.param(*heads, marks=pytest.mark.exhaustive) for heads in WIDE_HEADS],
)
@pytest.mark.parametrize(
    ("tokens", "starts", "stops"),
    [(1, [0, 599], [1, 600]), (1, [512, 5], [513, 5]), (70, [0, 0], [70, 17]), (33, [550, 3], [583, 4])],
)
def test_matches_a_loop_whatever_lies_in_the_padding(rng, kernels, heads, key_heads, size, tokens, starts, stops):
    dtype, capacity = (np.float32 if kernels.backend == "reference" else jnp.bfloat16), 600
    truth = rng.standard_normal((2, 2, capacity + tokens, key_heads, size)).astype(dtype)
    queries = rng.standard_normal((2, tokens, heads, size), np.float32)
    cache, fresh = truth[:, :, :capacity].copy(), np.zeros((2, 2, tokens, key_heads, size), np.float32)
    for b, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        fresh[:, b] = truth[:, b, start : start + tokens]
        cache[:, b, start:], fresh[:, b, stop - start :], queries[b, stop - start :] = np.nan, np.nan, np.nan

    operands = queries, *fresh, KeysAndValues(*cache.swapaxes(2, 3)), np.int32(starts), np.int32(stops)
    operands = jax.device_put(operands, kernels.target.device)
    got, filled = jax.jit(lambda *operands: attention(kernels, *operands, SCALE))(*operands)

    for b, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        np.testing.assert_array_equal(np.float32(filled).swapaxes(2, 3)[:, b, :stop], np.float32(truth[:, b, :stop]))
        assert not np.asarray(got)[b, stop - start :].any()
        if stop > start:
            want = by_loop(queries[b, : stop - start], *truth[:, b], start)
            assert nmse(got[b, : stop - start], want) < (1e-4 if kernels.backend in ("gpu", "tpu") else 1e-11)


@pytest.mark.parametrize("kernels", ["reference", *instruction_sets(library())], indirect=True)
@pytest.mark.parametrize("count", [3, 128, 200, 203])
def test_an_encoders_rows_as_the_heads_of_one_token(rng, kernels, count):
    """Its float32 keys are read in place."""
    truth, queries = rng.standard_normal((2, count, 2, 72), np.float32), rng.standard_normal((1, 140, 72), np.float32)
    cache, last = KeysAndValues(*jnp.asarray(truth).swapaxes(1, 2)[:, None]), np.int32([count - 1])
    got, _ = attention(kernels, queries[None], *truth[:, None, -1:], cache, last, last + 1, SCALE)
    assert nmse(got[0], by_loop(queries, *truth, count - 1)) < 1e-11


@pytest.mark.parametrize("size", [128, pytest.param(256, marks=pytest.mark.exhaustive)])
def test_rows_share_pages_and_touch_no_others(rng, kernels, size):
    dtype = np.float32 if kernels.backend == "reference" else jnp.bfloat16
    # The first two sequences begin with the same page. The last ends with its page, and has been given no other.
    tables, lengths = np.int32([[4, 1], [4, 0], [5, 2], [3, 0]]), [302, 303, 290, 256]
    rows = [(2, 220, 252), (0, 300, 302), (2, 252, 284), (0, 0, 0), (1, 302, 303), (2, 284, 290), (3, 250, 256)]
    truth = rng.standard_normal((2, 4, 512, 1, size)).astype(dtype)
    truth[:, 1, :PAGE_TOKENS] = truth[:, 0, :PAGE_TOKENS]
    queries = rng.standard_normal((len(rows), 32, 2, size), np.float32)
    fresh = np.float32([truth[:, sequence, start : start + 32] for sequence, start, _ in rows]).swapaxes(0, 1)
    cache, fresh[:, 3] = np.full((2, 6, PAGE_TOKENS, 1, size), np.nan, dtype), np.nan
    for sequence, known in enumerate([300, 302, 220, 250]):
        page, place = np.divmod(np.arange(known), PAGE_TOKENS)
        cache[:, tables[sequence, page], place] = truth[:, sequence, :known]
    sequences, starts, stops = np.int32(rows).T

    operands = queries, *fresh, KeysAndValues(*cache.swapaxes(2, 3)), starts, stops
    operands, pages = jax.device_put((operands, tables[sequences]), kernels.target.device)
    got, filled = jax.jit(lambda operands, pages: attention(kernels, *operands, SCALE, pages))(operands, pages)

    for sequence, length in enumerate(lengths):
        page, place = np.divmod(np.arange(length), PAGE_TOKENS)
        kept = np.float32(filled).swapaxes(2, 3)[:, tables[sequence, page], place]
        np.testing.assert_array_equal(kept, np.float32(truth[:, sequence, :length]))
    for row, (sequence, start, stop) in enumerate(rows):
        assert not np.asarray(got)[row, stop - start :].any()
        if stop > start:
            want = by_loop(queries[row, : stop - start], *truth[:, sequence], start)
            assert nmse(got[row, : stop - start], want) < (1e-4 if kernels.backend in ("gpu", "tpu") else 1e-11)


@pytest.mark.parametrize(
    ("lengths", "size"),
    [
        ([1, 70, 3, 130], 64),
        pytest.param([204], 64, marks=pytest.mark.rare),
        pytest.param([1, 70, 3, 130], 256, marks=pytest.mark.exhaustive),
    ],
    ids=["four", "one", "wide"],
)
def test_packed_sequences_see_only_themselves(rng, kernels, lengths, size):
    dtype, edges = np.float32 if kernels.backend == "reference" else jnp.bfloat16, np.cumsum([0, *lengths])
    fresh = np.float32(rng.standard_normal((2, 2, 210, 2, size)).astype(dtype))
    queries, cache = rng.standard_normal((2, 210, 6, size), np.float32), np.zeros((2, 2, 2, 210, size), dtype)
    firsts = np.int32([np.repeat(edges, [*lengths, 6]), np.zeros(210)])

    operands = queries, *fresh, KeysAndValues(*cache), np.int32([0, 0]), np.int32([204, 210])
    operands, firsts = jax.device_put((operands, firsts), kernels.target.device)
    got, _ = jax.jit(lambda operands, firsts: attention(kernels, *operands, SCALE, None, firsts))(operands, firsts)

    for row, own in [*((0, slice(*pair)) for pair in pairwise(edges)), (1, slice(None))]:
        want = by_loop(queries[row, own], *fresh[:, row, own], 0)
        assert nmse(got[row, own], want) < (1e-4 if kernels.backend in ("gpu", "tpu") else 1e-11)

"""The TPU's attention kernels alone, over several blocks each way, against the plain formulas in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels import KeysAndValues
from moejax.kernels.mosaic_tpu.attention_mask import BlockedMask
from moejax.kernels.mosaic_tpu.kernels import attend, attention_gradients
from tests.support.weights import nmse


def firsts_of(lengths, group):
    """For sequences packed one after another."""
    return np.repeat(np.cumsum([0, *lengths[:-1]]), lengths).repeat(group).astype(np.int32)


def seen_by(rows, positions, group, start, stop, firsts):
    keys, own = np.arange(positions), start + np.arange(rows)[:, None] // group
    return (keys <= own) & (keys < stop) & (keys >= (0 if firsts is None else firsts[:, None]))


@pytest.mark.parametrize("kernels", ["tpu"], indirect=True)
@pytest.mark.parametrize(
    ("tokens", "group", "head", "starts", "stops", "packed"),
    [
        (9, 3, 40, [0, 0], [9, 0], None),
        (150, 2, 128, [450, 3], [600, 100], None),
        (1100, 1, 32, [0, 0], [1100, 700], [[530, 520, 50], [100, 600, 400]]),
    ],
)
def test_results_totals_and_gradients(rng, kernels, tokens, group, head, starts, stops, packed):
    rows, positions = tokens * group, max(starts) + tokens
    queries, d_results = rng.normal(0, 0.3, (2, 2, 1, rows, head)).astype(jnp.bfloat16)
    keys, values = rng.standard_normal((2, 2, 1, positions, head)).astype(jnp.bfloat16)
    firsts = packed and np.stack([firsts_of(lengths, group) for lengths in packed])
    starts, stops = np.int32(starts), np.int32(stops)
    real = (starts[:, None] + np.arange(rows) // group < stops[:, None])[:, None]
    for b, stop in enumerate(stops):
        keys[b, :, stop:], values[b, :, stop:], d_results[b][~real[b]] = 0, 0, 0

    @jax.jit
    def run(queries, cache, firsts, d_results):
        edges = jnp.asarray(starts), jnp.asarray(stops)
        results, log_totals = attend(kernels.target, queries, cache, *edges, jnp.arange(2)[:, None], group, firsts)
        deltas = (results.astype(jnp.float32) * d_results).sum(axis=-1)
        known = jnp.where(real, log_totals, 1e30), d_results, deltas
        d_queries, d_cache = attention_gradients(kernels.target, queries, cache, *edges, group, firsts, *known)
        return results, log_totals, d_queries, *d_cache

    got = [np.float64(array)[:, 0] for array in run(queries, KeysAndValues(keys, values), firsts, d_results)]
    assert all(np.isfinite(array).all() for array in got)
    for b in range(2):
        results, log_totals, d_queries, d_keys, d_values = (array[b] for array in got)
        live = real[b, 0]
        seen = seen_by(rows, positions, group, starts[b], stops[b], packed and firsts[b])[live]
        assert not d_keys[~seen.any(axis=0)].any()
        assert not d_values[~seen.any(axis=0)].any()
        assert not d_queries[~live].any()
        if not live.any():
            continue
        q, k, v, dy = map(np.float64, (queries[b, 0, live], keys[b, 0], values[b, 0], d_results[b, 0, live]))
        powers = np.where(seen, np.exp2(q @ k.T), 0)
        shares = powers / powers.sum(axis=1, keepdims=True)
        d_scores = shares * (dy @ v.T - (dy * (shares @ v)).sum(axis=1, keepdims=True))
        np.testing.assert_allclose(log_totals[live], np.log2(powers.sum(axis=1)), atol=1e-4)
        assert nmse(results[live], shares @ v) < 1e-4
        assert nmse(d_queries[live], d_scores @ k) < 1e-4
        assert nmse(d_keys, d_scores.T @ q) < 1e-4
        assert nmse(d_values, shares.T @ dy) < 1e-4


@pytest.mark.parametrize(("stop", "lengths"), [(4096, [4096]), (4096, [700, 1500, 96, 1800]), (2500, [1024, 3072])])
def test_only_blocks_with_something_to_see_are_visited(stop, lengths):
    group, firsts = 2, firsts_of(lengths, 2)
    mask = BlockedMask(4096 * group, 4096, group)
    seen = seen_by(mask.rows, mask.keys, group, 0, stop, firsts)
    needed = seen.reshape(mask.row_blocks, mask.height, mask.key_blocks, mask.length).any(axis=(1, 3))
    keys_of_rows = jax.jit(partial(mask.keys_of_rows, np.int32([0]), np.int32([stop])))(firsts[None])
    for ranges, wanted in ((keys_of_rows, needed), (mask.rows_of_keys(keys_of_rows), needed.T)):
        for first, last, line in zip(*ranges, wanted, strict=True):
            visited = list(range(first, last + 1))
            assert visited == list(np.flatnonzero(line)) if line.any() else len(visited) == 1

"""Windows, sinks, latents and chosen blocks, on every backend, against attention written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels import AttentionOptions, IndexCache, Indexing, Kernels, KeysAndValues, attention, choose_blocks
from moejax.kernels.attention import PAGE_TOKENS
from moejax.kernels.native.library import instruction_sets, library
from tests.support.weights import nmse

SCALE, HEADS, BLOCK, CHOSEN, WINDOW = 0.11, 6, 4, 70, 45
ON_A_CPU = ["reference", *instruction_sets(library())]


def draw_blocks(rng, positions, count):
    """Nonsense where a token has no choice to make."""
    blocks = np.full((len(positions), count), 12345, np.int32)
    for row, position in zip(blocks, positions, strict=True):
        if (finished := (position + 1) // BLOCK) > count:
            row[:] = np.sort(rng.permutation(finished)[:count])
    return blocks


def visible(positions, length, window=0, blocks=None):
    seen = np.zeros((len(positions), length), bool)
    for token, position in enumerate(positions):
        seen[token, max(0, position + 1 - window) if window else 0 : position + 1] = True
        if blocks is not None and (finished := (position + 1) // BLOCK) > blocks.shape[1]:
            seen[token, : finished * BLOCK] = np.isin(np.arange(finished * BLOCK) // BLOCK, blocks[token])
    return seen


def written_out(queries, keys, values, seen, sinks=None):
    if queries.shape[-1] > keys.shape[-1]:
        keys = jnp.concatenate([values, keys], axis=-1)
    keys, values = (jnp.repeat(each, HEADS // each.shape[1], axis=1) for each in (keys, values))
    odds = jnp.exp(SCALE * jnp.einsum("thd,shd->ths", queries, keys)) * seen[:, None]
    totals = odds.sum(axis=-1) + (0 if sinks is None else jnp.exp(sinks))
    return jnp.einsum("ths,shd->thd", odds, values) / totals[..., None]


def bound(kernels):
    return 1e-4 if kernels.backend in ("gpu", "tpu") else 1e-11


def rounded(rng, *shape):
    return np.float32(rng.standard_normal(shape).astype(jnp.bfloat16))


@pytest.mark.parametrize(
    "kind", ["window-and-sinks", "latent", "sparse", pytest.param("wide-latent", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(
    "rows",
    [[(0, 508, 509), (1, 3, 4), (0, 0, 0)], [(0, 250, 272), (0, 272, 294), (1, 0, 9)]],
    ids=["decode", "prefill"],
)
def test_through_pages(rng, kernels, kind, rows):
    key_heads, key_size, value_size = {"latent": (1, 24, 136), "wide-latent": (1, 64, 512)}.get(kind, (2, 64, 64))
    head, dtype = (
        key_size + value_size * ("latent" in kind),
        np.float32 if kernels.backend == "reference" else jnp.bfloat16,
    )
    (sequences, starts, stops), tables = np.int32(rows).T, np.int32([[2, 0], [1, 3]])
    tokens, known = max(stops - starts), [rows[0][1], rows[-1][1] if rows[-1][0] else rows[1][1]]
    truth = [rounded(rng, 2, 2 * PAGE_TOKENS + tokens, key_heads, size) for size in (key_size, value_size)]
    cache = [np.full((4, PAGE_TOKENS, *each.shape[2:]), np.nan, dtype) for each in truth]
    for whole, part in zip(truth, cache, strict=True):
        for sequence, count in enumerate(known):
            page, place = np.divmod(np.arange(count), PAGE_TOKENS)
            part[tables[sequence, page], place] = whole[sequence, :count]
    fresh = [np.stack([whole[sequence, start : start + tokens] for sequence, start, _ in rows]) for whole in truth]
    queries = rounded(rng, len(rows), tokens, HEADS, head)
    window, sinks = (WINDOW, 2 + rounded(rng, HEADS)) if "sinks" in kind else (0, None)
    blocks = np.stack([draw_blocks(rng, start + np.arange(tokens), CHOSEN) for start in starts])
    options = AttentionOptions(window, sinks, blocks if kind == "sparse" else None, BLOCK)

    operands = queries, *fresh, KeysAndValues(*(part.swapaxes(1, 2) for part in cache)), starts, stops
    operands = jax.device_put((operands, tables[sequences], options), kernels.target.device)
    got, _ = jax.jit(lambda arrays, pages, options: attention(kernels, *arrays, SCALE, pages, None, options))(*operands)

    for row, (sequence, start, stop) in enumerate(rows):
        assert not np.asarray(got)[row, stop - start :].any()
        if stop > start:
            seen = visible(range(start, stop), stop, window, blocks[row] if kind == "sparse" else None)
            want = written_out(queries[row, : stop - start], *(each[sequence, :stop] for each in truth), seen, sinks)
            assert nmse(got[row, : stop - start], want) < bound(kernels)


@pytest.mark.parametrize("kind", ["window-and-sinks", "sparse"])
def test_packed_sequences_and_their_gradients(rng, kernels, kind, monkeypatch):
    if kernels.backend == "tpu":  # the interpreter's search for races has effects, which cannot be run twice
        monkeypatch.setattr(jax, "checkpoint", lambda function: function)
    lengths, tokens = ([3, 131], 140) if "sinks" in kind else ([3, 18], 22)
    dtype = np.float32 if kernels.backend == "reference" else jnp.bfloat16
    positions = np.concatenate([np.arange(length) for length in lengths])
    real, firsts = len(positions), np.int32([[0] * 3 + [3] * (tokens - 3)])
    arrays = [rounded(rng, tokens, heads, 64) for heads in (HEADS, 2, 2)] + [2 + rounded(rng, HEADS)]
    window, blocks = (WINDOW, None) if "sinks" in kind else (0, draw_blocks(rng, np.resize(positions, tokens), 2))
    seen, weights = np.zeros((real, real), bool), rounded(rng, real, HEADS, 64)
    seen[:3, :3] = visible(positions[:3], 3)
    seen[3:, 3:] = visible(positions[3:], lengths[1], window, None if blocks is None else blocks[3:])

    def by_kernels(queries, keys, values, sinks):
        cache = KeysAndValues(*jnp.zeros((2, 1, 2, tokens, 64), dtype))
        options = AttentionOptions(window, sinks, None if blocks is None else jnp.asarray(blocks[None]), BLOCK)
        places = np.int32([0]), np.int32([real]), SCALE, None, firsts
        return attention(kernels, queries[None], keys[None], values[None], cache, *places, options)[0][0, :real]

    def plainly(*arrays):
        return written_out(*(each[:real] for each in arrays[:3]), seen, arrays[3])

    def with_gradients(function, *arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(jnp.asarray(weights))

    got = jax.jit(with_gradients, static_argnums=0)(by_kernels, *jax.device_put(arrays, kernels.target.device))
    errors = list(map(nmse, got, with_gradients(plainly, *arrays)))
    assert errors[0] < bound(kernels)
    assert max(errors) < (1e-10 if kernels.backend == "reference" else 2e-4)  # a cache's gradient has its type


@pytest.mark.parametrize("kernels", ON_A_CPU, indirect=True)
@pytest.mark.parametrize("paged", [True, False], ids=["pages", "packed"])
def test_the_indexer_keeps_the_best_blocks_and_of_equals_the_first(rng, kernels, paged):
    """Whole numbers make many scores equal, and all exact."""
    length, count, first = 300, 9, 0 if paged else 6
    entries, queries = (np.float32(rng.integers(-2, 3, shape)) for shape in [(length, 16), (length, 3, 16)])
    indexing = Indexing(BLOCK, count, lambda blocks: blocks.sum(axis=-2))
    pages, tokens = (3, PAGE_TOKENS) if paged else (1, length)
    cache = IndexCache(*(jnp.full((pages, 1, size, 16), jnp.nan, jnp.float32) for size in (tokens, tokens // BLOCK)))
    if paged:  # two steps, of which the second has rows that continue each other
        got = []
        for starts, width in [([0], 101), ([101, 201], 100)]:
            rows = np.minimum(np.add.outer(starts, np.arange(width)), length - 1)
            places = np.int32(starts), np.int32(rows[:, -1] + 1), np.int32([[2, 0]] * len(starts))
            chosen, cache = choose_blocks(kernels, indexing, queries[rows], entries[rows], cache, *places)
            got += list(np.reshape(chosen, (-1, count)))
    else:
        places = np.int32([0]), np.int32([length]), None, np.int32([[0] * first + [first] * (length - first)])
        (got,), _ = choose_blocks(kernels, indexing, queries[None], entries[None], cache, *places)

    for token in range(first, length):
        finished = (token - first + 1) // BLOCK
        keys = entries[first : first + finished * BLOCK].reshape(finished, BLOCK, 16).sum(axis=1)
        best = np.sort(np.argsort(-np.maximum(queries[token] @ keys.T, 0).sum(axis=0), stable=True)[:count])
        assert np.asarray(got[token]).tolist() == [*best, *[0] * (count - len(best))]


def test_the_cpu_refuses_a_block_that_lies_outside_the_sequence(rng):
    fresh, cache = rounded(rng, 1, 20, 1, 8), KeysAndValues(*jnp.zeros((2, 1, 1, 20, 8)))
    options = AttentionOptions(blocks=jnp.full((1, 20, 2), 4, jnp.int32), block_size=BLOCK)
    with pytest.raises(Exception, match="not finished"):
        attention(Kernels("cpu"), *[fresh] * 3, cache, np.int32([0]), np.int32([20]), SCALE, None, None, options)[
            0
        ].item(0)


@pytest.mark.parametrize(("unrotated", "value"), [(16, 16), (24, 40)])
def test_products_by_head(rng, unrotated, value):
    stack, formulas = rounded(rng, 3, unrotated + value, 72), Kernels("cpu").formulas
    latents, queries = rounded(rng, 2, 5, 3, 72), rounded(rng, 2, 5, 3, unrotated)
    values = np.einsum("bthc,hrc->bthr", latents, stack[:, unrotated:])
    assert nmse(formulas.by_head(latents, jnp.float16(stack), value), values) < 1e-11
    absorbed = np.einsum("bthr,hrc->bthc", queries, stack[:, :unrotated])
    assert nmse(formulas.back_by_head(queries, jnp.bfloat16(stack)), absorbed) < 1e-11

"""The small steps between the products of a decoding layer. A block takes one row, or one head of one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax import ShapeDtypeStruct as Shaped
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float32, Int32

from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues
from moejax.kernels.decode_layer import LayerSettings, Places
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import (
    LINE,
    ROWS,
    STEP,
    launch,
    load_line,
    numbered_line,
    round_up,
    summed_line,
)
from moejax.kernels.router import ExpertChoice
from moejax.kernels.tiles import NO_EXPERT

_LOWEST = -3e38  # above the padding and the experts that are taken already


def _normed(x: Array, scale: Any, epsilon: float) -> Array:
    return x * lax.rsqrt((x * x).sum() / x.size + epsilon) * load_line(scale)


def _clear(ref: Any) -> None:
    ref[...] = jnp.zeros(ref.shape, ref.dtype)


class Normed(NamedTuple):
    added: Float32[Array, "rows hidden"]  # the residual stream
    exact: Float32[Array, "rows hidden"]  # its norm, for the router
    tile: BFloat16[Array, "room hidden"]  # the same, with garbage to fill a tile
    inners: list[Float32[Array, "room padded_rank"]]


def add_and_norm(
    target: Target,
    x: Float32[Array, "rows hidden"],
    parts: Float32[Array, "splits room hidden"] | None,
    scale: Float32[Array, " hidden"],
    room: int,
    settings: LayerSettings,
    factors: Sequence[Float32[Array, "rank hidden"]] = (),
) -> Normed:
    """Adds a mixer's result to the residual stream, and takes the norm.

    It also multiplies by the first `factors` of adapters, which saves a launch. A block takes one line of each.
    """
    ranks = round_up(max(map(len, factors)), STEP) if factors else 1

    def kernel(place: list[Array], x_ref: Any, parts_ref: Any, scale_ref: Any, factor_refs: Any, *refs: Any) -> None:
        (row, line), (added, exact, tile, *inners) = place, refs
        total = load_line(x_ref.at[row])
        if parts_ref is not None:
            total += settings.residual_scale * summed_line(parts_ref, row)
        normed = _normed(total, scale_ref, settings.norm_epsilon)
        for factor, inner in zip(factor_refs, inners, strict=True):
            rank = factor.shape[0]
            product = (normed * load_line(factor.at[jnp.minimum(line, rank - 1)]).astype(jnp.float32)).sum()
            inner[row, line] = jnp.where(line < rank, product, 0.0)

        @pl.when(line == 0)
        def _() -> None:
            added[row], exact[row], tile[row] = total, normed, normed.astype(jnp.bfloat16)

    results = [Shaped(x.shape, jnp.float32)] * 2 + [Shaped((room, x.shape[1]), jnp.bfloat16)]
    results += [Shaped((room, ranks), jnp.float32)] * len(factors)
    added, exact, tile, *inners = launch(target, "add_and_norm", kernel, (len(x), ranks), results)(
        x, parts, scale, factors
    )
    return Normed(added, exact, tile, inners)


def _turns(places: Places, size: int) -> list[Float32[Array, "rows head"]]:
    """RoPE's factors for each element itself, for its partner further on, and for its partner further back."""
    cos, sin = places.cos[:, 0], places.sin[:, 0]
    zeros, rest = jnp.zeros_like(sin), jnp.zeros((len(sin), size - 2 * sin.shape[1]), sin.dtype)
    return [jnp.hstack(each) for each in ([cos, cos, rest + 1], [-sin, zeros, rest], [zeros, sin, rest])]


def prepare_heads(
    target: Target,
    parts: Sequence[Float32[Array, "splits room heads_by_head"]],
    norms: Sequence[Float32[Array, " head"] | None],
    cache: KeysAndValues,
    places: Places,
    settings: LayerSettings,
) -> tuple[BFloat16[Array, "rows key_heads padded_group head"], KeysAndValues]:
    """From the products for queries, keys and values to what `attend_in_parts` takes."""
    (_, key_heads, page_tokens, size), pairs = cache.keys.shape, places.cos.shape[-1]
    strides = 2 * size if settings.gated else size, size, size  # a head's gates follow its query
    heads = parts[0].shape[2] // strides[0]
    group = heads // key_heads

    def kernel(place: list[Array], cache_refs: Any, part_refs: Any, norm_refs: Any, turn_refs: Any, *refs: Any) -> None:
        (row, head), (keys, values), (starts, stops, pages, queries, twice) = place, cache_refs, refs
        start, live = starts[row], stops[row] > starts[row]
        page, position = pages[row, lax.div(start, page_tokens)], lax.rem(start, page_tokens)

        def summed(kind: int, own: Array) -> Array:
            return summed_line(part_refs[kind], row, pl.ds(own * strides[kind], size))

        def rotated(kind: int, own: Array) -> Array:
            x = summed(kind, own)
            x = x if norm_refs[kind] is None else _normed(x, norm_refs[kind], settings.norm_epsilon)
            twice[:size], twice[size:] = x, x
            further_on, further_back = (load_line(twice.at[at : at + size]) for at in (pairs, size - pairs))
            turns = [load_line(turn.at[row]) for turn in turn_refs]
            return x * turns[0] + further_on * turns[1] + further_back * turns[2]

        @pl.when(head < heads)
        def _query() -> None:
            exponents = rotated(0, head) * (settings.attention_scale / math.log(2))
            queries[row, lax.div(head, group), lax.rem(head, group)] = exponents.astype(jnp.bfloat16)

        @pl.when(live & (head >= heads) & (head < heads + key_heads))
        def _key() -> None:
            keys[page, head - heads, position] = rotated(1, head - heads).astype(jnp.bfloat16)

        @pl.when(live & (head >= heads + key_heads))
        def _value() -> None:
            own = head - heads - key_heads
            values[page, own, position] = summed(2, own).astype(jnp.bfloat16)
            # The rest of the block is multiplied by zero, which would let a NaN through.
            left = CACHE_BLOCK - 1 - lax.rem(start, CACHE_BLOCK)
            for length in (1 << bit for bit in range(CACHE_BLOCK.bit_length() - 1)):
                stretch = values.at[page, own, pl.ds(position + 1 + (left & length - 1), length)]
                pl.when(left & length != 0)(partial(_clear, stretch))

    rows = len(places.starts)
    return launch(
        target,
        "prepare_heads",
        kernel,
        (rows, heads + 2 * key_heads),
        Shaped((rows, key_heads, round_up(group, ROWS), size), jnp.bfloat16),
        [plgpu.SMEM((2 * size,), jnp.float32)],
        in_place=True,
    )(cache, parts, norms, _turns(places, size), places.starts, places.stops, places.pages)


def choose(
    target: Target, logits: Float32[Array, "rows experts"], limits: Int32[Array, " rows"], settings: LayerSettings
) -> ExpertChoice:
    """As `pick_experts` and `weigh_experts` do, by taking the best that is left so many times."""
    count, experts = settings.experts_per_token, logits.shape[1]
    logits = jnp.pad(logits, ((0, 0), (0, -experts % LINE)), constant_values=-jnp.inf)

    def kernel(place: list[Array], logits_ref: Any, limits_ref: Any, ids: Any, weights: Any) -> None:
        (row,), bests, shares = place, [], []
        keys, numbers = load_line(logits_ref.at[row]), numbered_line(logits.shape[1]).astype(jnp.float32)
        # Whatever the logits hold, every id is that of a real expert.
        keys = jnp.where(keys == keys, keys, jnp.inf)
        keys = jnp.where(numbers < experts, jnp.maximum(keys, _LOWEST), keys)
        for turn in range(count):
            bests.append(keys.max())
            expert, kept = -jnp.where(keys == bests[-1], -numbers, -jnp.inf).max(), turn < limits_ref[row]
            keys = jnp.where(numbers == expert, -jnp.inf, keys)
            ids[row, turn] = jnp.where(kept, expert.astype(jnp.int32), NO_EXPERT)
            shares.append(jnp.where(kept, jnp.exp(bests[-1] - bests[0]), 0.0))
        factor = settings.router_scale / jnp.maximum(sum(shares), 1.0)  # as it already is, unless none was kept
        for turn, share in enumerate(shares):
            weights[row, turn] = share * factor

    results = [Shaped((len(logits), count), dtype) for dtype in (jnp.int32, jnp.float32)]
    return ExpertChoice(*launch(target, "choose_experts", kernel, [len(logits)], results)(logits, limits))

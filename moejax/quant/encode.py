"""Packing float weights into a format's bytes, or rounding them as that would."""

import math
from collections import defaultdict
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Float32, Int32, UInt8

from moejax.errors import MoejaxError, require_one_of
from moejax.jax_settings import numpy_rules
from moejax.quant.blocks import PARITY, BlockFormat
from moejax.quant.converting import dequantize
from moejax.quant.formats import FORMATS
from moejax.quant.packed import FLOAT_TYPES, PackedWeight, aligned_empty
from moejax.quant.search import EFFORTS, search
from moejax.quant.search.grids import KEEPING, kept

ENCODED_TYPES = ("Q8_0", "MXFP4", *EFFORTS)
# Weights searched together, and how many such tiles a call has room for. A CPU's tile stays in its cache, and is no
# power of two, whose rows would all fall on the same cache lines.
ON_CPU, ON_ACCELERATOR = (48 * 256, 171), (1 << 21, 1)


def type_named(name: str) -> str:
    name = f"{name!s:.40}".upper()
    require_one_of("the type", name, [*ENCODED_TYPES, *FLOAT_TYPES])
    return name


class Encoded(NamedTuple):
    data: UInt8[np.ndarray, "*rows bytes"]
    squared_error: float  # both sums are weighted by importance
    squared_weights: float


@cache
def _placements(block_format: BlockFormat) -> Int32[np.ndarray, "3 pieces bytes"]:
    """Each byte is the OR of a few pieces: a row of the stacked fields, shifted and masked."""
    pieces: list[dict[tuple[int, int], int]] = [defaultdict(int) for _ in range(block_format.block_bytes)]
    rows = (row for field in block_format.fields.values() for row in field.positions.tolist())
    for row, positions in enumerate(rows):
        for bit, position in enumerate(positions):
            if position != PARITY:
                pieces[position // 8][row, 8 + bit - position % 8] |= 1 << position % 8
    table = np.zeros((3, max(map(len, pieces)), len(pieces)), np.int32)
    for byte, masks in enumerate(pieces):
        table[:, : len(masks), byte] = np.transpose([(*key, mask) for key, mask in masks.items()])
    return table


def pack(block_format: BlockFormat, fields: dict[str, Int32[Array, "count blocks"]]) -> UInt8[Array, "blocks bytes"]:
    stacked = kept(jnp.concatenate([fields[name] ^ field.flip for name, field in block_format.fields.items()]))
    packed: Any = 0
    for rows, shifts, masks in zip(*_placements(block_format), strict=True):
        packed |= kept(stacked[rows]) << 8 >> shifts[:, None] & masks[:, None]
    return kept(packed.astype(jnp.uint8).ravel()).reshape(packed.shape).T


def _divide(a: Array | int, b: Array | int) -> Array:
    """A true division. XLA would rearrange it, and then round differently from ggml."""
    return jnp.divide(*kept(jnp.broadcast_arrays(jnp.float32(a), jnp.float32(b))))


def _round_q8_0(values: Float32[Array, "blocks 32"]) -> tuple[Array, ...]:
    """Gives exactly ggml's bytes. There is no search, and importance is not used."""
    values = kept(values)
    scale = _divide(jnp.abs(values).max(axis=1), 127)
    codes = kept(lax.round(values * kept(jnp.where(scale > 0, _divide(1, scale), 0))[:, None]).astype(jnp.int8))
    half = kept(scale.astype(jnp.float16))
    data = jnp.hstack([kept(lax.bitcast_convert_type(part, jnp.uint8)) for part in (half, codes)])
    misses = kept(values - codes * kept(half.astype(jnp.float32))[:, None])
    return data, *(jnp.square(each).sum()[None] for each in (misses, values))


def _round_mxfp4(block_format: BlockFormat, values: Float32[Array, "blocks 32"]) -> tuple[Array, ...]:
    """A scale is a power of two, so there are few to try: the one that fits the largest weight, and its neighbours.

    Weights that were MXFP4 already come back exactly.
    """
    levels = np.array(block_format.table, np.float32)  # the first eight rise from 0, and the rest are their negatives
    exponents = jnp.clip(jnp.frexp(jnp.abs(values).max(axis=1))[1] + np.array([[124], [123], [125]]), 2, 254)
    scales = lax.bitcast_convert_type((exponents - 1).astype(jnp.uint32) << 23, jnp.float32)[..., None]
    codes = (jnp.abs(values / scales)[..., None] > (levels[:7] + levels[1:8]) / 2).sum(axis=-1)
    errors = jnp.square(jnp.abs(values) - jnp.asarray(levels)[codes] * scales).sum(axis=-1)
    best = errors.argmin(axis=0), jnp.arange(len(values))
    low, high = jnp.split(codes[best] + 8 * (values < 0), 2, axis=1)
    data = jnp.hstack([exponents[best][:, None], low | high << 4]).astype(jnp.uint8)
    return data, errors[best].sum()[None], jnp.square(values).sum()[None]


def _encode_tile(block_format: BlockFormat, values: Array, importance: Array | None) -> tuple[Array, ...]:
    if block_format.name not in EFFORTS:
        return _round_q8_0(values) if block_format.name == "Q8_0" else _round_mxfp4(block_format, values)
    found = search(block_format, values, kept(jnp.ones_like(values)) if importance is None else importance)
    return pack(block_format, found.bits), found.error, found.energy


@partial(jax.jit, static_argnums=0, compiler_options=KEEPING)
@numpy_rules()
def _encode_tiles(
    block_format: BlockFormat,
    values: Float32[Array, "tiles blocks weights"],
    importance: Float32[Array, "tiles blocks weights"] | None,
    count: Int32[Array, ""],
) -> tuple[UInt8[Array, "tiles blocks bytes"], Float32[Array, " 2"]]:
    """Only the first `count` tiles are read."""

    def step(tile: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        data, *sums = _encode_tile(block_format, values[tile], None if importance is None else importance[tile])
        totals = state[1] + jnp.stack(kept(sums)).sum(axis=1)
        return lax.dynamic_update_index_in_dim(state[0], kept(data), tile, 0), totals

    empty = jnp.zeros((*values.shape[:2], block_format.block_bytes), jnp.uint8)
    return lax.fori_loop(0, count, step, (empty, jnp.zeros(2, jnp.float32)))


def _tile_and_room() -> tuple[int, int]:
    return ON_CPU if jax.default_backend() == "cpu" else ON_ACCELERATOR


def encode_traced(values: Float32[Array, "rows columns"], block_format: BlockFormat) -> UInt8[Array, "rows bytes"]:
    """`encode` inside someone else's program, whose compiler may break a tie between two roundings the other way."""
    tile, size = _tile_and_room()[0], block_format.block_size
    tiles = jnp.pad(values.ravel(), (0, -values.size % tile)).reshape(-1, tile // size, size)
    data = lax.map(lambda each: _encode_tile(block_format, each, None)[0], tiles)
    return lax.collapse(data, 0, 2)[: values.size // size].reshape(len(values), -1)


def _as_tiles(pattern: np.ndarray, size: int, block_size: int) -> Float32[np.ndarray, "tiles blocks weights"]:
    """Repeats the pattern for `size` weights, and ends the last tile with zeros. The tiles after it are not touched."""
    tile, room = _tile_and_room()
    flat, whole = aligned_empty((room * tile,), np.float32), size - size % len(pattern)
    flat[:whole].reshape(-1, len(pattern))[:] = pattern
    flat[whole:size], flat[size : size + -size % tile] = pattern[: size - whole], 0
    return flat.reshape(room, -1, block_size)


def encode(
    values: Float[np.ndarray, "*rows columns"],
    block_format: BlockFormat,
    importance: Float[np.ndarray, " columns"] | None = None,
) -> Encoded:
    """The bytes that a GGUF file would hold. Each block is searched alone, and always by the same program."""
    (tile, room), block_size = _tile_and_room(), block_format.block_size
    flat, parts, sums = values.reshape(-1), [], np.zeros(2)
    row = np.ones(values.shape[-1], np.float32) if importance is None else importance.astype(np.float32)
    for start in range(0, len(flat), tile * room):
        size = len(piece := flat[start : start + tile * room])
        weighting = _as_tiles(np.roll(row, -start), size, block_size) if block_format.name in EFFORTS else None
        data, found = _encode_tiles(block_format, _as_tiles(piece, size, block_size), weighting, math.ceil(size / tile))
        parts.append(np.asarray(data).reshape(-1, block_format.block_bytes)[: size // block_size])
        sums += np.asarray(found)
    return Encoded(np.concatenate(parts).reshape(*values.shape[:-1], -1), *sums.tolist())


# Weights as a format would hold them, for training that knows of quantization.


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@numpy_rules()
def _rounded(values: Array, type_name: str) -> Array:
    if type_name in FLOAT_TYPES:
        # XLA may leave out a conversion that is undone at once.
        return jax.lax.optimization_barrier(values.astype(FLOAT_TYPES[type_name])).astype(jnp.float32)
    block_format, rows = FORMATS[type_name], values.reshape(-1, values.shape[-1])
    traced = isinstance(rows, jax.core.Tracer)
    data: Any = encode_traced(rows, block_format) if traced else encode(np.asarray(rows), block_format).data
    decoded = dequantize(PackedWeight.from_bytes(data, block_format)).reshape(values.shape)
    return jnp.where(jnp.isfinite(values), decoded, jnp.nan)  # which some formats would hide as a number


_rounded.defjvp(lambda type_name, values, changes: (_rounded(values[0], type_name), changes[0]))


def rounded(array: Float[ArrayLike, "*rows columns"], type: str) -> Float32[Array, "*rows columns"]:
    """Returns the values that packing as a type such as "Q4_K" would give.

    It works under `jit` and `grad`, and its gradient is the identity.
    """
    type_name = type_named(type)
    try:
        values = jnp.asarray(array, jnp.float32)
    except (TypeError, ValueError):
        raise MoejaxError(f"only an array of numbers can be rounded, not {array!r:.60}") from None
    block = FORMATS[type_name].block_size if type_name in FORMATS else 1
    if not values.ndim or not values.size or values.shape[-1] % block:
        raise MoejaxError(f"{type_name} takes rows of whole blocks of {block}, and the array has shape {values.shape}")
    return _rounded(values, type_name)

"""A packed weight in another form: a backend's layout, the file's bytes, or floats."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int, UInt8, UInt32

from moejax.jax_settings import numpy_rules
from moejax.quant.blocks import BlockFormat
from moejax.quant.decode import decode_blocks
from moejax.quant.layouts import TPU_TILES, BitMoves, TileLayout, bit_moves, file_span, plane_shapes, tiled_span
from moejax.quant.packed import PackedWeight, Weight, in_matrix_order, stored_bytes

_REPACKED_BYTES = 1 << 22  # at a time, which bounds the temporaries


def _pad_and_split(array: Array, axis: int, size: int) -> Array:
    """Makes an axis into two, the second of the given size."""
    axis %= array.ndim
    padding = [(0, -length % size if index == axis else 0) for index, length in enumerate(array.shape)]
    return jnp.pad(array, padding).reshape(*array.shape[:axis], -1, size, *array.shape[axis + 1 :])


def _as_bytes(words: UInt32[Array, "*spans words"]) -> UInt8[Array, "*spans bytes"]:
    return lax.bitcast_convert_type(words, jnp.uint8).reshape(*words.shape[:-1], -1)


def _move_bits(words: UInt32[Array, "*spans source"], moves: BitMoves) -> UInt32[Array, "*spans target"]:
    picked = words[..., moves.sources]
    rotated = (picked << moves.rotations) | (picked >> (-moves.rotations % 32))
    return jnp.bitwise_xor.reduce(rotated & moves.masks, axis=-1) ^ moves.flips


def _word_planes(weight: PackedWeight) -> list[UInt32[Array, "*tiles spans lines tile_rows adjacent"]]:
    assert weight.layout
    sizes = [(weight.layout.tile_rows, adjacent) for adjacent in (weight.layout.adjacent_words, 1)]
    return [
        plane.reshape(*plane.shape[:-2], math.prod(plane.shape[-2:]) // math.prod(size), *size)
        for plane, size in zip(weight.planes, sizes, strict=False)
    ]


def _row_words(weight: PackedWeight) -> UInt32[Array, "*experts rows spans words"]:
    words = jnp.concatenate([lax.collapse(jnp.moveaxis(plane, -2, -4), -2) for plane in _word_planes(weight)], axis=-1)
    return lax.collapse(words, -4, -2)[..., : weight.rows, :, :]


@partial(jax.jit, static_argnames="layout")
@numpy_rules()
def to_layout(weight: PackedWeight, layout: TileLayout) -> PackedWeight:
    """Repacks a weight that holds the file's bytes."""
    source = file_span(weight.format)
    moves = bit_moves(source, tiled_span(weight.format, layout))
    shapes = plane_shapes(weight.format, layout, weight.rows, weight.columns)

    def repack(tile: UInt8[Array, "tile_rows bytes"]) -> tuple[Array | None, ...]:
        spans = _pad_and_split(_pad_and_split(tile, -1, source.block_bytes), -1, 4)
        words = _move_bits(lax.bitcast_convert_type(spans, jnp.uint32), moves)
        codes, fields = jnp.split(words, [shapes[0][2] * layout.adjacent_words], axis=-1)
        codes = codes.reshape(*words.shape[:2], shapes[0][2], layout.adjacent_words)
        parts = zip((codes, fields), shapes, strict=False)
        planes = (jnp.moveaxis(part, 0, 2).reshape(shape[1:]) for part, shape in parts)
        return tuple(plane if plane.size else None for plane in planes)  # `lax.map` cannot join empty batches

    tiles = _pad_and_split(weight.planes[0], -2, layout.tile_rows)
    batch = max(1, _REPACKED_BYTES // math.prod(tiles.shape[-2:]))
    planes = lax.map(repack, lax.collapse(tiles, 0, -2), batch_size=batch)
    stacked = [weight.shape[:-2] + shape for shape in shapes]
    planes = tuple(
        jnp.zeros(shape, jnp.uint32) if plane is None else plane.reshape(shape)
        for plane, shape in zip(planes, stacked, strict=True)
    )
    return replace(weight, planes=planes, layout=layout)


@jax.jit
@numpy_rules()
def file_bytes(weight: PackedWeight) -> UInt8[Array, "*experts rows bytes"]:
    """Undoes any layout."""
    if weight.layout is None:
        return weight.planes[0]
    target = file_span(weight.format)
    words = _move_bits(_row_words(weight), bit_moves(tiled_span(weight.format, weight.layout), target))
    row_bytes = stored_bytes(weight.format.name, [weight.columns])
    return lax.collapse(_as_bytes(words)[..., : target.block_bytes], -2)[..., :row_bytes]


def on_host(weight: PackedWeight) -> PackedWeight:
    """Moves a weight to the CPU for repacking, since a TPU is poor at shuffling bytes.

    The weight stays where it is if `JAX_PLATFORMS` leaves the CPU out.
    """
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return weight
    return jax.device_put(weight, host)


def as_in_file(weight: Weight) -> Weight:
    if not isinstance(weight, PackedWeight):
        return weight
    weight = on_host(weight)
    return replace(weight, planes=(file_bytes(weight),), layout=None)


def _decode(weight: PackedWeight, block_format: BlockFormat, blocks: UInt8[Array, "*rows blocks bytes"]) -> Array:
    values = lax.collapse(decode_blocks(block_format, blocks), -2)[..., : weight.columns]
    if weight.column_order is not None:
        values = in_matrix_order(values, weight.column_order)
    return values if weight.multipliers is None else values * weight.multipliers[..., None, None]


@jax.jit
@numpy_rules()
def dequantize(weight: Weight) -> Float32[Array, "*experts rows columns"]:
    if not isinstance(weight, PackedWeight):
        return weight.astype(jnp.float32)
    if weight.layout:
        return _decode(weight, tiled_span(weight.format, weight.layout), _as_bytes(_row_words(weight)))
    return _decode(weight, weight.format, _pad_and_split(weight.planes[0], -1, weight.format.block_bytes))


@jax.jit
def dequantize_by_expert(weight: Weight) -> Float32[Array, "*experts rows columns"]:
    """Decodes one expert at a time, which bounds the temporaries."""
    return lax.map(dequantize, weight) if isinstance(weight, PackedWeight) and weight.ndim == 3 else dequantize(weight)


def _row_by_masking(weight: PackedWeight, tile: Array, row: Array) -> list[UInt32[Array, "spans lines adjacent"]]:
    planes = _word_planes(replace(weight, planes=tuple(jnp.asarray(plane)[tile] for plane in weight.planes)))
    return [plane.sum(axis=-2, where=jnp.arange(plane.shape[-2])[:, None] == row) for plane in planes]


def take_rows(weight: Weight, rows: Int[Array, " count"]) -> Float32[Array, "count columns"]:
    """Decodes only the chosen rows of one matrix."""
    if not isinstance(weight, PackedWeight):
        return dequantize(jnp.asarray(weight)[rows])
    if weight.layout is None:
        return dequantize(replace(weight, planes=(weight.planes[0][rows],)))
    tile, row = jnp.divmod(rows, weight.layout.tile_rows)
    if weight.layout == TPU_TILES:  # for a gather across lanes, XLA would transpose the whole matrix
        picked = lax.map(lambda at: _row_by_masking(weight, *at), (tile, row))
    else:
        picked = [plane[tile, :, :, row] for plane in _word_planes(weight)]
    words = jnp.concatenate([lax.collapse(part, -2) for part in picked], axis=-1)
    return _decode(weight, tiled_span(weight.format, weight.layout), _as_bytes(words))

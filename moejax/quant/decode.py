"""The definition of what a block's bytes mean, in plain JAX."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32, UInt8

from moejax.quant.blocks import PARITY, TRIT_BYTES, TRIT_POWERS, BlockFormat, Coding, Field, Number

# From a field's bits to its values, in operations that every backend's compiler accepts.


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _small_float(bits: Array, exponent_bits: int, fraction_bits: int, signed: bool = True) -> Array:
    """The top exponent is read as any other. Subnormals go through an integer, since hardware would flush them."""
    bias, size = 2 ** (exponent_bits - 1) - 1, exponent_bits + fraction_bits
    magnitude = bits & 2**size - 1
    normal = _as_float((magnitude << 23 - fraction_bits) + (127 - bias << 23))
    value = jnp.where(
        magnitude < 2**fraction_bits, magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits), normal
    )
    return _as_float(lax.bitcast_convert_type(value, jnp.int32) | (bits >> size << 31)) if signed else value


def read_number(field: Field, bits: Int32[Array, "*values"], has_float16: bool = True) -> Float32[Array, "*values"]:
    """Bits above the field's width are ignored."""
    match field.number:
        case Number.INTEGER:
            value = (bits & 2**field.width - 1).astype(jnp.float32)
        case Number.F16 if has_float16:
            value = lax.bitcast_convert_type(bits.astype(jnp.int16), jnp.float16).astype(jnp.float32)
        case Number.F16:
            value = _small_float(bits, 5, 10)
        case Number.BF16 | Number.F32:
            value = _as_float(bits << 32 - field.width)
        case Number.E8M0:
            value = _as_float((bits & 0xFF) << 23)
        case Number.E4M3:
            value = _small_float(bits, 4, 3)
        case Number.UE4M3:  # ggml reads its NaN as zero
            value = _small_float(jnp.where(bits & 0xFF == 0x7F, 0, bits), 4, 3, signed=False)
    if field.step != 1:
        value *= field.step
    return value - field.zero_point if field.zero_point else value


def _byte_runs(field: Field) -> Iterator[tuple[int, int]]:
    """Splits a field's width into (first bit, length) runs that are contiguous within one byte."""
    continues = ((np.diff(field.positions) == 1) & (field.positions[:, 1:] % 8 != 0)).all(axis=0)
    edges = [0, *(np.flatnonzero(~continues) + 1).tolist(), field.width]
    return zip(edges[:-1], np.diff(edges).tolist(), strict=True)


def _read(field: Field, blocks: UInt8[Array, "*blocks bytes"]) -> Int32[Array, "*blocks count"]:
    if field.is_constant:
        return jnp.full((*blocks.shape[:-1], field.count), field.flip, jnp.int32)
    value = jnp.zeros((), jnp.int32)
    for first, length in _byte_runs(field):
        byte, shift = np.divmod(field.positions[:, first].astype(np.int32), 8)
        value |= ((blocks[..., byte].astype(jnp.int32) >> shift) & (2**length - 1)) << first
    if PARITY in field.positions:
        sevens = value.reshape(*value.shape[:-1], -1, 8)[..., :7]
        value = jnp.concatenate([sevens, sevens.sum(axis=-1, keepdims=True) & 1], axis=-1).reshape(value.shape)
    return value ^ field.flip


def _times_power_of_two(values: Float32[Array, "*weights"], exponents: Int32[Array, "*weights"]) -> Array:
    """Exact even where the result is subnormal, which XLA's arithmetic would flush to zero."""

    def power(exponent: Array) -> Array:
        return _as_float(exponent + 127 << 23)

    bits = lax.bitcast_convert_type(values * power(exponents // 2) * power(exponents - exponents // 2), jnp.int32)
    in_least_units = jnp.abs(values) * power(jnp.minimum(exponents + 149, 64))
    subnormal = in_least_units.astype(jnp.int32) | (bits >> 31 << 31)
    return _as_float(jnp.where(in_least_units < 2**23, subnormal, bits))


class Terms(NamedTuple):
    """A weight is `value * scale + offset`."""

    values: Float32[Array, "*blocks groups weights"]
    scales: Float32[Array, "*blocks groups 1"]
    offsets: Float32[Array, "*blocks groups 1"]


def decode_terms(block_format: BlockFormat, blocks: UInt8[Array, "*blocks bytes"]) -> Terms:
    groups = block_format.block_size // block_format.group_size

    def bits(field: Field | None, repeated_to: int = 0) -> Array:
        assert field
        return jnp.repeat(_read(field, blocks), max(1, repeated_to // field.count), axis=-1)

    def per_group(floats: Field, multipliers: Field | None) -> Array:
        value = read_number(floats, bits(floats, groups))
        return (value * read_number(multipliers, bits(multipliers)) if multipliers else value)[..., None]

    def values() -> Array:
        if book := block_format.codebook:
            high = bits(block_format.high_indices) << 8 if block_format.high_indices else 0
            entries = lax.collapse(jnp.asarray(book.entries)[bits(block_format.indices) | high], -2)
            signs = 1 - 2 * bits(block_format.codes or block_format.nudges, block_format.block_size)
            return entries * signs if block_format.codes else entries + signs
        if block_format.coding == Coding.TABLE:
            return jnp.array(block_format.table)[bits(block_format.codes)]
        if block_format.codes:
            return read_number(block_format.codes, bits(block_format.codes))
        return ((bits(block_format.trits)[..., TRIT_BYTES] * TRIT_POWERS & 255) * 3 >> 8) - 1

    unscaled = values().astype(jnp.float32).reshape(*blocks.shape[:-1], groups, -1)
    if block_format.zero_points:
        unscaled -= per_group(block_format.zero_points, None)
    scales, offsets = per_group(block_format.scales, block_format.sub_scales), block_format.offsets
    return Terms(unscaled, scales, per_group(offsets, block_format.sub_offsets) if offsets else jnp.zeros_like(scales))


def decode_blocks(
    block_format: BlockFormat, blocks: UInt8[Array, "*blocks bytes"]
) -> Float32[Array, "*blocks weights"]:
    terms, scales = decode_terms(block_format, blocks), block_format.scales
    if scales.number == Number.E8M0:
        weights = _times_power_of_two(terms.values, _read(scales, blocks)[..., None] + int(np.log2(scales.step)) - 127)
    else:
        weights = terms.values * terms.scales
    return lax.collapse(weights + terms.offsets if block_format.offsets else weights, -2)

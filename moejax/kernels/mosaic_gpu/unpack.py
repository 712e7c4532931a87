"""Turns a span of a packed tile into bfloat16 tensor-core operands, in registers."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, UInt32

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import (
    BOTH_HALVES,
    RESULT,
    ROWS,
    STEP,
    MaskedBits,
    across,
    as_pairs,
    load,
    look_up,
)
from moejax.kernels.span_fields import SpanFields, shift_right
from moejax.quant import GPU_TILES, BlockFormat
from moejax.quant.blocks import Coding, Field
from moejax.quant.layouts import tiled_span

_SLOTS = GPU_TILES.run_words
_SIGN = 0x8000
_BASE = 128  # in whose fraction a bfloat16 holds a whole number below 128


def _lowest_level(block_format: BlockFormat) -> int:
    return min(0, int(block_format.codebook.levels[0])) if block_format.codebook else 0


def lookup_table(block_format: BlockFormat) -> UInt32[np.ndarray, " words"] | None:
    """For two codes their bfloat16 values; or a codebook's values as bytes, with neighbours 16 bits apart."""
    if block_format.table:
        second, first = np.divmod(np.arange(256), 16)
        return np.array(block_format.table, jnp.bfloat16)[np.column_stack([first, second])].view(np.uint32).ravel()
    if block_format.codebook:
        fours = (block_format.codebook.entries - _lowest_level(block_format)).reshape(-1, 4)[:, [0, 2, 1, 3]]
        return fours.astype(np.uint8, order="C").view(np.uint32).ravel()
    return None


def unpack_span(
    target: Target, block_format: BlockFormat, code_words: Any, field_words: Any, table: Any
) -> Iterator[BFloat16[Array, "64 16"]]:
    span = tiled_span(block_format, GPU_TILES)
    load_run = cache(lambda run: load(code_words.at[run]))
    fields = SpanFields(
        span,
        lambda word: load(field_words.at[word], RESULT.reduce(1)).astype(jnp.int32),
        plgpu.broadcasted_iota(jnp.int32, (ROWS, _SLOTS), 1, layout=RESULT),
        widen=lambda words: across(words, _SLOTS),
    )

    def pairs(base: float, *parts: MaskedBits) -> Array:
        return as_pairs(target, base, parts)

    def code_bits(step: int, bits: range, to: int) -> MaskedBits:
        assert span.codes
        word, shift = divmod(int(span.codes.positions[step * STEP, bits.start]), 32)
        return MaskedBits(shift_right(load_run(word // _SLOTS), shift - to), 2 ** len(bits) - 1 << to)

    def linear(step: int, _: np.ndarray) -> Array:
        assert span.codes
        if span.code_bits == 8:  # one bit more than bfloat16's fraction holds, so the nibbles go apart
            low, high = pairs(_BASE, code_bits(step, range(4), 0)), pairs(16 * _BASE, code_bits(step, range(4, 8), 0))
            return high - (17 * _BASE + span.codes.zero_point) + low
        parts = [code_bits(step, plane, plane.start) for plane in GPU_TILES.planes(span.code_bits)]
        return pairs(_BASE, *parts) - (_BASE + span.codes.zero_point)

    def unscaled_float8(step: int) -> Array:
        """Many are subnormal, and must not be flushed. Each is worked out from the normal number with its bits."""
        normal = pairs(2.0**-15, code_bits(step, range(4), 4), code_bits(step, range(4, 7), 8))
        return jnp.minimum(normal, 2 * normal - 2.0**-14) * pairs(2.0**8, code_bits(step, range(7, 8), 15))

    def float8(step: int, _: np.ndarray) -> Array:
        # A card keeps subnormal bfloat16, but XLA on a CPU does not.
        if block_format.scales.is_constant or target.interpret:
            return unscaled_float8(step)
        parts = code_bits(step, range(4), 4), code_bits(step, range(4, 7), 8), code_bits(step, range(7, 8), 15)
        return pairs(0, *parts) * 2.0**120  # the difference between the two exponent biases

    def from_table(step: int, _: np.ndarray) -> Array:
        codes = code_bits(step, range(4), 0).words
        return pairs(0, MaskedBits(look_up(target, table, codes & 0xF | codes >> 12 & 0xF0), 0xFFFF))

    def from_codebook(step: int, weights: np.ndarray) -> Array:
        assert span.codebook
        width = span.codebook.width
        indices = fields.codebook_indices(weights) * (width // 4) + fields.per_slot(weights % width // 4)
        four = look_up(target, table, indices.astype(jnp.uint32)).astype(jnp.int32)
        two = (four >> fields.per_slot(weights % 4 * 4)).astype(jnp.uint32)
        values = pairs(_BASE, MaskedBits(two, 0x7F)) - (_BASE - _lowest_level(span))
        if span.nudges:
            signs = fields.integers(span.nudges, weights).astype(jnp.uint32) * jnp.uint32(_SIGN * BOTH_HALVES)
            return values + pairs(1, MaskedBits(signs, _SIGN))
        return values * pairs(1, code_bits(step, range(1), 15))

    def trits(_: int, weights: np.ndarray) -> Array:
        two, power = fields.trit_bytes(weights)
        digits = ((two & 0xFF | two << 8 & 0xFF0000) * power & 0xFF * BOTH_HALVES) * 3 >> 8
        return pairs(_BASE, MaskedBits(digits.astype(jnp.uint32), 3)) - (_BASE + 1)

    @cache
    def factor(floats: Field, multipliers: Field | None, first: int) -> Array:
        return across(fields.factor(floats, multipliers, np.array([first])).astype(jnp.bfloat16), STEP)

    decoders = {
        Coding.LINEAR: linear,
        Coding.FLOAT8: float8,
        Coding.TABLE: from_table,
        Coding.CODEBOOK: from_codebook,
        Coding.TRITS: trits,
    }
    for step, weights in enumerate(GPU_TILES.steps):
        first = step * STEP // span.group_size * span.group_size
        values = decoders[span.coding](step, weights[::2])
        if span.zero_points:
            values -= factor(span.zero_points, None, first)
        values *= factor(span.scales, span.sub_scales, first)
        yield values + factor(span.offsets, span.sub_offsets, first) if span.offsets else values

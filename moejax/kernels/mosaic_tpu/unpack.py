"""Turns a span of a packed tile into a bfloat16 operand. Rows lie along the lanes, and each sublane has 32 weights."""

from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import BFloat16, Int32

from moejax.kernels.mosaic_tpu.chips import Chip
from moejax.kernels.mosaic_tpu.matrix_unit import LANES, SUBLANES
from moejax.kernels.span_fields import SpanFields, shift_right
from moejax.quant import TPU_TILES, BlockFormat
from moejax.quant.blocks import Coding
from moejax.quant.decode import read_number
from moejax.quant.layouts import tiled_span

_REGISTER = SUBLANES, LANES


def lookup_table(block_format: BlockFormat) -> Int32[np.ndarray, "1 words"] | None:
    """Two entries share a word, which halves the gathers."""
    if not (book := block_format.codebook):
        return None
    return (book.words[::2] | book.words[1::2] << 4).view(np.int32).reshape(1, -1)


def _select(found: list[Any], indices: Array, size: int) -> Array:
    """Selects among what was found in each piece of a table, where a piece has `size` entries."""
    while len(found) > 1:
        odd = indices & size != 0
        found, size = [jnp.where(odd, b, a) for a, b in zip(found[::2], found[1::2], strict=True)], 2 * size
    return found[0]


def look_up(pieces: list[Array], indices: Array, axis: int) -> Array:
    """A gather reaches across one register only, so a longer table is a tree of them."""
    size = _REGISTER[axis]
    within = indices & size - 1
    found = [jnp.take_along_axis(piece, within, axis, mode="promise_in_bounds") for piece in pieces]
    return _select(found, indices, size)


def unpack_span(
    chip: Chip, block_format: BlockFormat, code_words: Any, field_words: Any, table: Any
) -> BFloat16[Array, "256 128"]:
    """The weights come in the order of `TPU_TILES.steps`."""
    span = tiled_span(block_format, TPU_TILES)

    def line(ref: Any, index: int) -> Array:
        return jnp.broadcast_to(ref[:, index * LANES : (index + 1) * LANES].astype(jnp.int32), _REGISTER)

    load_run = cache(lambda run: code_words[run * SUBLANES : (run + 1) * SUBLANES].astype(jnp.int32))
    sublanes = lax.broadcasted_iota(jnp.int32, _REGISTER, 0)
    fields = SpanFields(span, lambda word: line(field_words, word), sublanes, has_float16=False)

    def locate(step: int, bit: int) -> tuple[Array, int]:
        assert span.codes
        word, shift = divmod(int(span.codes.positions[step, bit]), 32)
        return load_run(word // SUBLANES), shift

    def codes(step: int, to: int = 0) -> Any:
        value = None
        for plane in TPU_TILES.planes(span.code_bits):
            words, shift = locate(step, plane.start)
            if to + plane.start == 0 and shift + len(plane) == 32:
                part = lax.shift_right_logical(words, shift)
            else:
                part = shift_right(words, shift - to - plane.start) & 2 ** len(plane) - 1 << to + plane.start
            value = part if value is None else value | part
        return value

    def from_levels(levels: np.ndarray, indices: Array) -> Array:
        if not chip.gathers_sublanes:
            entries = np.resize(levels, 1 << (len(levels) - 1).bit_length())
            return _select(list(entries.astype(np.float32)), indices, size=1)
        eights = np.resize(levels, (-(-len(levels) // SUBLANES), SUBLANES))
        return look_up([fields.per_slot(eight).astype(jnp.float32) for eight in eights], indices, axis=0)

    @cache
    def entry(first: int) -> Array:
        indices = fields.codebook_indices(TPU_TILES.steps[first])
        both = look_up([line(table, index) for index in range(table.shape[1] // LANES)], indices >> 1, axis=1)
        return both >> (indices & 1) * 4

    @cache
    def nudge(first: int) -> Array:
        assert span.nudges
        return jnp.where(fields.integers(span.nudges, TPU_TILES.steps[first]) == 0, 1.0, -1.0)

    def values(step: int) -> Array:
        if book := span.codebook:
            first = step - step % book.width
            level = shift_right(entry(first), book.level_position(step - first)) & min(2**book.level_bits - 1, 7)
            value = from_levels(book.levels, level)
            return (
                value + nudge(first) if span.nudges else jnp.where(codes(step, locate(step, 0)[1] % 31), -value, value)
            )
        if span.coding == Coding.TABLE:
            return from_levels(np.array(span.table), codes(step))
        if span.codes:
            return read_number(span.codes, codes(step))
        byte, power = fields.trit_bytes(TPU_TILES.steps[step])
        return (((byte * power & 0xFF) * 3 >> 8) - 1).astype(jnp.float32)

    @cache
    def scale(first: int, shift: int = 0) -> Array:
        if shift:
            return scale(first, 0) * 2.0**-shift
        return fields.factor(span.scales, span.sub_scales, TPU_TILES.steps[first])

    @cache
    def offset(first: int) -> Array:
        assert span.codes
        if span.offsets:
            return fields.factor(span.offsets, span.sub_offsets, TPU_TILES.steps[first])
        if span.zero_points:
            return scale(first, 0) * -fields.factor(span.zero_points, None, TPU_TILES.steps[first])
        return scale(first, 0) * -span.codes.zero_point

    def weights(step: int) -> Array:
        first = step - step % span.group_size
        if span.coding != Coding.LINEAR:
            return values(step) * scale(first, 0)
        # A code is masked where it lies, and the scale makes up for that, unless it would reach the sign bit.
        shift = locate(step, 0)[1]
        shift *= shift + span.code_bits < 32
        return codes(step, shift).astype(jnp.float32) * scale(first, shift) + offset(first)

    return jnp.concatenate([weights(step) for step in range(len(TPU_TILES.steps))]).astype(jnp.bfloat16)

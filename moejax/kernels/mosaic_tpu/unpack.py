"""How a TPU kernel receives weights, and unpacks them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.span_fields import SpanFields, shift_right
from moejax.quant import TPU_TILES, BlockFormat, PackedWeight, Weight
from moejax.quant.blocks import Coding
from moejax.quant.decode import read_number
from moejax.quant.layouts import SPAN, tiled_span

# Turns a span of a packed tile into a bfloat16 operand. Rows lie along the lanes, and each sublane has 32 weights.

_REGISTER = _SUBLANES, _LANES = TPU_TILES.run_words, TPU_TILES.tile_rows


def lookup_table(block_format: BlockFormat) -> Int32[np.ndarray, "1 words"] | None:
    """Two entries share a word, which halves the gathers."""
    if not (book := block_format.codebook):
        return None
    return (book.words[::2] | book.words[1::2] << 4).view(np.int32).reshape(1, -1)


def _look_up(pieces: list[Array], indices: Array, axis: int) -> Array:
    """A gather reaches across one register only, so a longer table is a tree of them."""
    size = _REGISTER[axis]
    within = indices & size - 1
    found = [jnp.take_along_axis(piece, within, axis, mode="promise_in_bounds") for piece in pieces]
    while len(found) > 1:
        odd = indices & size != 0
        found, size = [jnp.where(odd, b, a) for a, b in zip(found[::2], found[1::2], strict=True)], 2 * size
    return found[0]


def unpack_span(block_format: BlockFormat, code_words: Any, field_words: Any, table: Any) -> BFloat16[Array, "256 128"]:
    """The weights come in the order of `TPU_TILES.steps`."""
    span = tiled_span(block_format, TPU_TILES)

    def line(ref: Any, index: int) -> Array:
        return jnp.broadcast_to(ref[:, index * _LANES : (index + 1) * _LANES].astype(jnp.int32), _REGISTER)

    load_run = cache(lambda run: code_words[run * _SUBLANES : (run + 1) * _SUBLANES].astype(jnp.int32))
    sublanes = lax.broadcasted_iota(jnp.int32, _REGISTER, 0)
    fields = SpanFields(span, lambda word: line(field_words, word), sublanes, has_float16=False)

    def locate(step: int, bit: int) -> tuple[Array, int]:
        assert span.codes
        word, shift = divmod(int(span.codes.positions[step, bit]), 32)
        return load_run(word // _SUBLANES), shift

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
        eights = np.resize(levels, (-(-len(levels) // _SUBLANES), _SUBLANES))
        return _look_up([fields.per_slot(eight).astype(jnp.float32) for eight in eights], indices, axis=0)

    @cache
    def entry(first: int) -> Array:
        indices = fields.codebook_indices(TPU_TILES.steps[first])
        both = _look_up([line(table, index) for index in range(table.shape[1] // _LANES)], indices >> 1, axis=1)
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


# Weights as a TPU kernel receives and reads them.

ROWS = TPU_TILES.tile_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """Inside a kernel, the arrays are references to one expert's block."""

    planes: tuple[Any, ...]  # floats; or field words, then code words if there are any
    table: Any
    format: BlockFormat | None = field(metadata={"static": True})
    row_tiles: int = field(metadata={"static": True})  # of one expert

    @classmethod
    def of(cls, weight: Weight) -> "Operand":
        """The first axis runs through the tiles of all experts."""
        row_tiles = -(-weight.shape[-2] // ROWS)
        if isinstance(weight, PackedWeight):
            planes = tuple(lax.collapse(plane, 0, -3) for plane in weight.planes[::-1] if plane.size)
            return cls(planes, lookup_table(weight.format), weight.format, row_tiles)
        weight = pad_to(weight, ROWS, SPAN)
        return cls((weight.reshape(-1, ROWS, weight.shape[-1]),), None, None, row_tiles)

    def blocks(self, row_tiles: int, expert_and_block: Callable[..., tuple[Any, Any]]) -> "Operand":
        def first(*at: Any) -> Any:
            expert, block = expert_and_block(*at)
            return expert * (self.row_tiles // row_tiles) + block

        def spec(plane: Array) -> pl.BlockSpec:
            return pl.BlockSpec((row_tiles, *plane.shape[1:]), lambda *at: (first(*at), *[0] * (plane.ndim - 1)))

        table = None if self.table is None else pl.BlockSpec(self.table.shape, lambda *_: (0, 0))
        return replace(self, planes=tuple(map(spec, self.planes)), table=table)

    def reorder(self, x: Float[Array, "*tokens columns"], back: bool = False) -> Float[Array, "*tokens columns"]:
        """Into the order in which weights are unpacked, or back. As a product, since a TPU shuffles lanes slowly."""
        if not self.format:
            return x
        order = np.eye(SPAN, dtype=x.dtype)[TPU_TILES.steps.ravel()]
        spans = jnp.split(x, x.shape[-1] // SPAN, axis=-1)
        return jnp.concatenate([jnp.dot(s, order if back else order.T, precision="highest") for s in spans], axis=-1)

    def multiply(
        self, x: BFloat16[Array, "tokens inner"], tile: Any, span: Any, transposed: bool = False
    ) -> Float32[Array, "tokens outer"]:
        """By one span of one tile: summed over its columns, or if `transposed` over its rows."""
        if self.format:
            fields, codes, *_ = (*(plane.at[tile, span] for plane in self.planes), None)
            weights, columns_axis = unpack_span(self.format, codes, fields, self.table), 0
        else:
            weights, columns_axis = self.planes[0][tile, :, span_columns(span)], 1
        axes = ((1,), (columns_axis ^ transposed,)), ((), ())
        return lax.dot_general(x, weights.astype(jnp.bfloat16), axes, preferred_element_type=jnp.float32)


def span_columns(span: Any) -> Any:
    return pl.ds(pl.multiple_of(span * SPAN, SPAN), SPAN)


def over_spans(spans: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """Unrolled, so that unpacking one span overlaps multiplying the last, but by 8 at most."""
    unroll = max(count for count in range(1, 9) if spans % count == 0)

    def run(outer: Any, state: Any) -> Any:
        return lax.fori_loop(0, unroll, lambda inner, state: body(outer * unroll + inner, state), state, unroll=True)

    return run(0, state) if unroll == spans else lax.fori_loop(0, spans // unroll, run, state)

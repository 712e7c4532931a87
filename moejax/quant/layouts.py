"""How a backend wants packed weights in memory: the file's bits, moved but never rounded.

A matrix is cut into tiles of a few dozen rows, and each row into spans of 256 weights; both are
padded with zeros. A span becomes 32-bit words: first its codes, then its other fields. The same
word of every row in a tile lies together, so a vector lane or GPU thread works on one row throughout.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from moejax.quant.blocks import PARITY, UNSTORED, BlockFormat, Field, Positions

SPAN = 256


@dataclass(frozen=True)
class TileLayout:
    """One shift and mask of a run of code words yields a "step" of weights, one in each lane."""

    name: str
    tile_rows: int = field(repr=False)
    lane_bits: int = field(repr=False)
    first_step: tuple[int, ...] = field(repr=False)  # the weight in each lane
    widest_plane: int = field(repr=False)
    adjacent_words: int = field(default=1, repr=False)  # of one row, before the next row's
    flat_fields: bool = field(default=False, repr=False)  # a span's field words make one line
    one_array: bool = field(default=False, repr=False)  # a span's field words follow its code words in memory

    @property
    def run_words(self) -> int:
        return len(self.first_step) * self.lane_bits // 32

    @property
    def steps(self) -> Int[np.ndarray, "steps lanes"]:
        lanes = len(self.first_step)
        consecutive = max(self.first_step) < lanes
        return np.arange(SPAN // lanes)[:, None] * (lanes if consecutive else 1) + self.first_step

    def planes(self, code_bits: int) -> list[range]:
        """A code's bits are split, lowest first, into planes whose widths divide a lane."""
        planes, first = [], 0
        while left := code_bits - first:
            planes.append(range(first, first + min(self.widest_plane, 1 << (left.bit_length() - 1))))
            first = planes[-1].stop
        return planes


# Four bytes feed one integer dot product. A core reads one stream faster than two, and each array slows a launch.
CPU_TILES = TileLayout("cpu", tile_rows=32, lane_bits=8, first_step=(0, 1, 2, 3), widest_plane=8, one_array=True)

# A tensor-core thread holds columns 2c, 2c+1, 2c+8 and 2c+9 of 16, as bfloat16 pairs in two words.
GPU_TILES = TileLayout(
    "gpu",
    tile_rows=64,
    lane_bits=16,
    first_step=(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15),
    widest_plane=4,
    adjacent_words=8,
)

# Each sublane works through its own 32 weights, so one register of scales serves a whole span with no broadcast.
# XLA would store a plane with 5 or 14 lines transposed, and copy it back for every call: hence the flat fields.
TPU_TILES = TileLayout(
    "tpu", tile_rows=128, lane_bits=32, first_step=tuple(range(0, SPAN, 32)), widest_plane=8, flat_fields=True
)


def _code_positions(layout: TileLayout, code_bits: int) -> Positions:
    step, lane = np.divmod(np.argsort(layout.steps.ravel()), len(layout.first_step))
    planes = []
    for plane in layout.planes(code_bits):
        run, slot = np.divmod(step, layout.lane_bits // len(plane))
        first = SPAN * plane.start + run * layout.run_words * 32 + lane * layout.lane_bits + slot * len(plane)
        planes.append(first[:, None] + np.arange(len(plane)))
    return np.hstack(planes)


def _with_positions(block_format: BlockFormat, size: int, fields: dict[str, Field]) -> BlockFormat:
    return replace(block_format, block_size=SPAN, block_bytes=size, **fields)  # type: ignore[arg-type]


@cache
def file_span(block_format: BlockFormat) -> BlockFormat:
    """As many of the file's blocks as make a span, seen as one block. A constant serves the whole span."""
    blocks = SPAN // block_format.block_size
    starts = 8 * block_format.block_bytes * np.arange(blocks)
    fields = {
        name: old if old.is_constant else replace(old, positions=np.vstack([start + old.positions for start in starts]))
        for name, old in block_format.fields.items()
    }
    return _with_positions(block_format, blocks * block_format.block_bytes, fields)


def _stride(of: Field) -> int:
    return 1 << (of.width - 1).bit_length()


@cache
def tiled_span(block_format: BlockFormat, layout: TileLayout) -> BlockFormat:
    """A span of one row as the layout holds it. No value crosses a word or needs flipping, and no bit is implied."""
    fields, moved = file_span(block_format).fields, {}
    if codes := fields.pop("codes", None):
        moved["codes"] = replace(codes, positions=_code_positions(layout, codes.width), flip=0)
    start = SPAN * block_format.code_bits
    for name, old in sorted(fields.items(), key=lambda item: -(_stride(item[1]) * item[1].count)):
        if twin := next((other for other in moved if other in fields and fields[other].has_bits_of(old)), None):
            moved[name] = replace(old, positions=moved[twin].positions, flip=0)
            continue
        positions = start + _stride(old) * np.arange(old.count)[:, None] + np.arange(old.width)
        moved[name] = replace(old, positions=positions, flip=0)
        start += _stride(old) * old.count
    return _with_positions(block_format, 4 * -(-start // 32), moved)


class Spacing(NamedTuple):
    """Value i of a field lies at bit `first + i * stride` of a span's field words."""

    first: int
    stride: int


def spacing(span: BlockFormat, of: Field) -> Spacing:
    return Spacing(int(of.positions[0, 0]) - SPAN * span.code_bits, _stride(of))


class BitMoves(NamedTuple):
    """target[w] = flips[w] ^ XOR over m of (rotate_left(source[sources[w, m]], rotations[w, m]) & masks[w, m])"""

    sources: UInt32[np.ndarray, "words moves"]
    rotations: UInt32[np.ndarray, "words moves"]
    masks: UInt32[np.ndarray, "words moves"]
    flips: UInt32[np.ndarray, " words"]


@cache
def bit_moves(source: BlockFormat, target: BlockFormat) -> BitMoves:
    """The word operations that turn a span in one arrangement into the other."""
    words = -(-target.block_bytes // 4)
    moves: list[dict[tuple[int, int], int]] = [defaultdict(int) for _ in range(words)]
    flips = np.zeros(words, np.uint32)
    for name, new in target.fields.items():
        old = source.fields[name]
        for (index, bit), position in np.ndenumerate(new.positions):
            if position in (PARITY, UNSTORED):
                continue
            word, shift = divmod(int(position), 32)
            flips[word] |= ((old.flip ^ new.flip) >> bit & 1) << shift
            if old.positions[index, bit] == UNSTORED:
                continue
            implied = old.positions[index, bit] == PARITY
            for origin in old.positions[slice(index - 7, index) if implied else [index], bit].tolist():
                moves[word][origin // 32, (shift - origin) % 32] |= 1 << shift
    table = np.zeros((3, words, max(map(len, moves))), np.uint32)
    for word, masks in enumerate(moves):
        table[:, word, : len(masks)] = np.transpose([(*key, mask) for key, mask in masks.items()])
    return BitMoves(table[0], table[1], table[2], flips)


def plane_shapes(block_format: BlockFormat, layout: TileLayout, rows: int, columns: int) -> tuple[tuple[int, ...], ...]:
    """The shapes of one matrix's code words, of which there may be none, and field words."""
    code_words = SPAN * block_format.code_bits // 32
    grid = (-(-rows // layout.tile_rows), -(-columns // SPAN))
    words = tiled_span(block_format, layout).block_bytes // 4 - code_words
    if layout.one_array:
        return ((*grid, code_words + words, layout.tile_rows),)
    return (
        (*grid, code_words // layout.adjacent_words, layout.tile_rows * layout.adjacent_words),
        (*grid, 1, words * layout.tile_rows) if layout.flat_fields else (*grid, words, layout.tile_rows),
    )

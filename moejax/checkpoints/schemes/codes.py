"""From the planes of integer, 8-bit float and 4-bit float weights to our block formats."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from moejax.checkpoints.schemes.method import WHOLE, Joined, Tile, from_words, require_plane, scaled, to_words
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, RawTensor, StoredTensor
from moejax.checkpoints.tensors.views import Elements, Transposed, turned
from moejax.quant import FORMATS
from moejax.quant.blocks import Number
from moejax.quant.formats import FLOAT8_NAMES, GROUPS, grouped_name
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import Settings

# Integer codes with a scale and a zero point for each group of columns, which need not be neighbours.


def group_width(settings: Settings, key: str, size: int) -> int:
    if size != -1 and (size < 1 or size % GROUPS[0]):
        raise settings.error(key, f"is {size}; moejax reads -1, for whole rows, and multiples of {GROUPS[0]}")
    return WHOLE if size == -1 else min(size, WHOLE)


@dataclass(frozen=True)
class ZeroPoints(Elements):
    """[rows, groups], from a source in which each group's stream runs down the rows."""

    bits: int
    places: Callable[[np.ndarray], np.ndarray]  # of rows in a stream

    @classmethod
    def of(
        cls, words: StoredTensor, rows: int, bits: int, places: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Self:
        return cls(words.name, "U8", (rows, words.shape[1]), (words,), bits, places)

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        words = self.sources[0].window(0, range(self.sources[0].shape[0]), columns).view(np.uint32)
        return from_words(words, self.bits, self.places(np.arange(rows.start, rows.stop)))


class Groups(NamedTuple):
    """A plane that gives each column's group."""

    plane: StoredTensor
    in_order_by: str  # the setting by which every group is a run, if there is one


@dataclass(frozen=True)
class _ColumnOrder(Elements):
    width: int
    in_order_by: str

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        groups = self.sources[0].window(0, range(1), range(self.shape[1]))
        order, runs = np.argsort(groups, stable=True), np.arange(self.shape[1]) // self.width
        if (np.sort(groups) != runs).any():
            raise self.error(f"does not put {min(self.width, len(runs))} columns in each group, as the settings do")
        if self.in_order_by and (groups != runs).any():
            raise self.error(f"reorders the columns, which by {self.in_order_by} in the config are in their own order")
        return order[:, columns.start : columns.stop]


@dataclass(frozen=True)
class _SortedCodes(Elements):
    bits: int

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        codes, order = self.sources
        places = order.window(0, range(1), range(order.shape[1]))[0]
        if (np.diff(places) == 1).all():
            return codes.window(0, rows, columns)
        words = np.ascontiguousarray(turned(codes.window(0, rows, range(codes.shape[1])).view(np.uint32)))
        stream = np.ascontiguousarray(turned(to_words(from_words(words, self.bits, places), self.bits)))
        return stream.view(ELEMENT_TYPES[self.type_name])[:, columns.start : columns.stop]


@dataclass(frozen=True)
class _IntegerBlocks(Joined):
    tile: Tile

    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        (codes, *others), block = self.sources, FORMATS[self.type_name]
        elements = block.block_size * block.code_bits // (8 * ELEMENT_TYPES[codes.type_name].itemsize)
        firsts = scaled(blocks, block.block_size)[:: block.block_size]
        scales, *zeros = (self.tile.spread(plane, 0, rows, firsts) for plane in others)
        middle = np.full(scales.shape, 2 ** (block.code_bits - 1), np.uint8)
        return [codes.window(0, rows, scaled(blocks, elements)), scales, zeros[0] if zeros else middle]


def require_whole_blocks(codes: StoredTensor, columns: int) -> None:
    if columns % GROUPS[0]:
        raise codes.error(f"is for {columns} columns, where moejax needs a multiple of {GROUPS[0]}")


def integer_matrix(
    codes: StoredTensor,
    scales: StoredTensor,
    zeros: StoredTensor | None,
    bits: int,
    tile: Tile,
    groups: Groups | None = None,
) -> StoredTensor:
    """A row of `codes` is a stream of unsigned ones. Without `zeros`, the zero point is mid-range."""
    shape, extras = (codes.shape[0], 8 * codes.row_bytes // bits), {}
    if groups:
        require_plane(groups.plane, ["I32", "I64"], shape[1:], codes)
        order = _ColumnOrder(groups.plane.name, "I32", (1, shape[1]), (groups.plane,), tile.columns, groups.in_order_by)
        codes = _SortedCodes(codes.name, codes.type_name, codes.shape, (codes, order), bits)
        extras = {} if groups.in_order_by else {"column_order": order}
    size = math.gcd(min(tile.columns, shape[1]), shape[1], GROUPS[-1])
    type_name = grouped_name("INT", bits, size, Number[scales.type_name])
    return _IntegerBlocks(codes.name, type_name, shape, (codes, scales, *filter(None, [zeros])), tile, extras=extras)


# E4M3 weights with a scale for each tile, of any size.


@dataclass(frozen=True)
class _Float8Blocks(Joined):
    tile: Tile

    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        (weight, scales), size = self.sources, FORMATS[self.type_name].block_size
        columns = scaled(blocks, size)
        codes = weight.window(matrix, rows, range(columns.start, min(columns.stop, self.shape[-1]))).view(np.uint8)
        factors = self.tile.spread(scales, matrix, rows, columns[::size]).astype(np.float32)
        spare = len(columns) - codes.shape[1]
        return [np.pad(codes, ((0, 0), (0, spare))) if spare else codes, factors]


@dataclass(frozen=True)
class _Decoded(Elements):
    tile: Tile

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        codes = self.sources[0].window(matrix, rows, columns)
        scales = self.tile.spread(self.sources[1], matrix, rows, columns)
        return codes.astype(np.float32) * scales.astype(np.float32)


def float8_matrices(weight: RawTensor, scales: RawTensor, tile: Tile, transposed: bool = False) -> StoredTensor:
    """Joins weights and scales into blocks. If no block size divides the tiles' width, they are decoded to float32."""
    require_plane(weight, ["F8_E4M3"], weight.shape if len(weight.shape) > 1 else (1, 1), weight)
    planes: tuple[StoredTensor, ...] = weight, tile.checked(scales, [*FLOAT_TYPES, "F8_E8M0"], weight.shape, weight)
    if transposed:
        planes, tile = tuple(map(Transposed.of, planes)), Tile(tile.columns, tile.rows)
    shape = planes[0].shape
    for size, type_name in FLOAT8_NAMES.items():
        if tile.columns % size == 0 or tile.columns >= shape[-1]:
            return _Float8Blocks(weight.name, type_name, shape, planes, tile)
    return _Decoded(weight.name, "F32", shape, planes, tile)


# E2M1 weights, two to a byte, with a byte of scale for each group. GGUF has both MXFP4 and NVFP4.


@dataclass(frozen=True)
class _Float4Blocks(Joined):
    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        (codes, scales), block = self.sources, FORMATS[self.type_name]
        stream = codes.window(
            matrix, rows, scaled(blocks, block.block_size // 2 // ELEMENT_TYPES[codes.type_name].itemsize)
        )
        factors = scales.window(matrix, rows, scaled(blocks, block.scales.count)).view(np.uint8)
        groups = stream.view(np.uint32).reshape(len(rows), -1, 2, block.group_size // 16)
        if block.scales.number == Number.UE4M3:  # GGUF's scale has no sign, so the codes take it
            groups[factors > 0x7F] ^= 0x88888888
            factors &= 0x7F
        # GGUF has a group's first half in the low nibbles, and its second in the high.
        (low, high), nibbles = np.moveaxis(groups, 2, 0), 0x0F0F0F0F
        even, odd = low & nibbles | (high & nibbles) << 4, low >> 4 & nibbles | high & nibbles << 4
        return [factors, np.stack([np.ravel(words).view(np.uint8) for words in (even, odd)], axis=-1)]


def float4_matrices(
    type_name: str, codes: StoredTensor, scales: StoredTensor, columns: int, multipliers: StoredTensor | None
) -> StoredTensor:
    if columns % (size := FORMATS[type_name].block_size):
        raise codes.error(f"has {columns} columns, where moejax needs a multiple of {size} for {type_name}")
    extras = {"multipliers": multipliers} if multipliers else {}
    return _Float4Blocks(codes.name, type_name, (*codes.shape[:-1], columns), (codes, scales), extras=extras)


def nvfp4_matrix(codes: StoredTensor, scales: StoredTensor, columns: int, multiplier: StoredTensor) -> StoredTensor:
    """Reads an NVFP4 matrix as PyTorch's libraries store it."""
    rows = codes.shape[0] if codes.shape else 1
    require_plane(codes, ["U8"], (rows, columns // 2), codes)
    require_plane(scales, ["F8_E4M3"], (rows, columns // FORMATS["NVFP4"].group_size), codes)
    return float4_matrices("NVFP4", codes, scales, columns, multiplier)

"""Integer codes with a scale and a zero point for each group of columns, which need not be neighbours."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from moejax.checkpoints.schemes.planes import WHOLE, Joined, Tile, require_plane, scaled
from moejax.checkpoints.schemes.words import from_words, to_words
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, StoredTensor
from moejax.checkpoints.tensors.views import Elements
from moejax.quant import FORMATS
from moejax.quant.blocks import Number
from moejax.quant.formats import GROUPS, grouped_name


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
        words = np.ascontiguousarray(codes.window(0, rows, range(codes.shape[1])).view(np.uint32).T)
        stream = np.ascontiguousarray(to_words(from_words(words, self.bits, places), self.bits).T)
        return stream.view(ELEMENT_TYPES[self.type_name])[:, columns.start : columns.stop]


@dataclass(frozen=True)
class _Blocks(Joined):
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
    return _Blocks(codes.name, type_name, shape, (codes, scales, *filter(None, [zeros])), tile, extras=extras)

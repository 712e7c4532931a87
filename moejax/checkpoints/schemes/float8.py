"""E4M3 weights with a scale for each tile, of any size."""

from dataclasses import dataclass

import numpy as np

from moejax.checkpoints.schemes.planes import Joined, Tile, require_plane, scaled
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Elements, Transposed
from moejax.quant import FORMATS
from moejax.quant.formats import FLOAT8_NAMES
from moejax.quant.packed import FLOAT_TYPES


@dataclass(frozen=True)
class _Blocks(Joined):
    tile: Tile

    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        (weight, scales), size = self.sources, FORMATS[self.type_name].block_size
        columns = scaled(blocks, size)
        codes = weight.window(matrix, rows, range(columns.start, min(columns.stop, self.shape[-1]))).view(np.uint8)
        factors = self.tile.spread(scales, matrix, rows, columns[::size]).astype(np.float32)
        return [np.pad(codes, ((0, 0), (0, len(columns) - codes.shape[1]))), factors]


@dataclass(frozen=True)
class _Decoded(Elements):
    tile: Tile

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        codes = self.sources[0].window(matrix, rows, columns)
        scales = self.tile.spread(self.sources[1], matrix, rows, columns)
        return codes.astype(np.float32) * scales.astype(np.float32)


def float8_matrices(weight: RawTensor, scales: RawTensor, tile: Tile, transposed: bool = False) -> StoredTensor:
    """As float32, if tiles are of a width that no block divides."""
    require_plane(weight, ["F8_E4M3"], weight.shape if len(weight.shape) > 1 else (1, 1), weight)
    planes: tuple[StoredTensor, ...] = weight, tile.checked(scales, [*FLOAT_TYPES, "F8_E8M0"], weight.shape, weight)
    if transposed:
        planes, tile = tuple(map(Transposed.of, planes)), Tile(tile.columns, tile.rows)
    shape = planes[0].shape
    for size, type_name in FLOAT8_NAMES.items():
        if tile.columns % size == 0 or tile.columns >= shape[-1]:
            return _Blocks(weight.name, type_name, shape, planes, tile)
    return _Decoded(weight.name, "F32", shape, planes, tile)

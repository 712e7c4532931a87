"""Block FP8, as in Qwen's -FP8 releases: E4M3 weights, and one scale for each block of rows and columns."""

from dataclasses import dataclass

import numpy as np

from moejax.checkpoints.pool import TensorPool
from moejax.checkpoints.schemes.scheme import Joined, Scheme, require_plane, scaled
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.stored import StoredTensor
from moejax.checkpoints.views import Transposed
from moejax.quant import FORMATS
from moejax.quant.packed import FLOAT_TYPES

_FORMAT = FORMATS["FP8_BLOCK"]
_SIDE = _FORMAT.block_size


@dataclass(frozen=True)
class _Blocks(Joined):
    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        (weight, scales), columns = self.sources, scaled(blocks, _SIDE)
        codes = weight.window(matrix, rows, range(columns.start, min(columns.stop, self.shape[-1]))).view(np.uint8)
        bands = np.arange(rows.start, rows.stop) // _SIDE
        factors = scales.window(matrix, range(bands[0], bands[-1] + 1), blocks).astype(np.float32)
        return [np.pad(codes, ((0, 0), (0, len(columns) - codes.shape[1]))), factors[bands - bands[0]]]


class BlockFP8(Scheme):
    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        if (size := settings.get_list("weight_block_size", int, [])) != [_SIDE, _SIDE]:
            raise settings.error("weight_block_size", f"is {size or None!r:.60}; moejax reads fp8 in {[_SIDE, _SIDE]}")

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        weight, scales_name = self.pool.take(name), f"{name}_scale_inv"  # it multiplies, despite the name
        if weight.type_name in FLOAT_TYPES and scales_name not in self.pool:
            return super().matrices(name, columns, transposed)
        require_plane(weight, ["F8_E4M3"], None, weight)
        scales = self.pool.take(scales_name, f"{name} is {weight.type_name}, and needs its scales")
        grid = (*weight.shape[:-2], *(-(-size // _SIDE) for size in weight.shape[-2:]))
        require_plane(scales, [*FLOAT_TYPES, "F8_E8M0"], grid, weight)
        planes = tuple(Transposed.of(plane) if transposed else plane for plane in (weight, scales))
        return _Blocks(name, _FORMAT.name, planes[0].shape, planes)

"""AWQ's `gemm` layout: a word holds one column's codes for eight rows, the even rows' first."""

from dataclasses import dataclass

import numpy as np

from moejax.checkpoints.schemes.grouped import Grouped, Planes
from moejax.checkpoints.schemes.integers import ZeroPoints, integer_matrix
from moejax.checkpoints.schemes.planes import scaled
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Elements, Transposed


def _nibbles_of(rows: np.ndarray) -> np.ndarray:
    return rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4


@dataclass(frozen=True)
class _CodesByRow(Elements):
    """Two neighbouring columns to a byte."""

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        words = range(rows.start // 8, -(-rows.stop // 8))
        stored = self.sources[0].window(0, scaled(columns, 2), words).view(np.uint8)
        even, odd = stored[::2], stored[1::2]
        by_nibble = np.stack([(even & 15 | odd << 4).T, (even >> 4 | odd & 240).T], axis=1).reshape(-1, len(columns))
        return by_nibble[_nibbles_of(np.arange(rows.start, rows.stop)) - 8 * words.start]


class AWQ(Grouped):
    NAME, BITS, LAYOUTS = "awq", (4,), ("gemm",)

    def _shape_of_codes(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return columns, -(-rows // 8)

    def _joined(self, module: str, settings: Settings, planes: Planes) -> StoredTensor:
        codes, scales, zeros, bits, tile = planes
        rows = scales.shape[0]
        by_row = _CodesByRow(codes.name, "U8", (rows, codes.shape[0] // 2), (codes,))
        return integer_matrix(by_row, scales, ZeroPoints.of(Transposed.of(zeros), rows, bits, _nibbles_of), bits, tile)

"""E2M1 weights, two to a byte, with a byte of scale for each group. GGUF has both MXFP4 and NVFP4."""

from dataclasses import dataclass

import numpy as np

from moejax.checkpoints.schemes.planes import Joined, require_plane, scaled
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, StoredTensor
from moejax.quant import FORMATS
from moejax.quant.blocks import Number


@dataclass(frozen=True)
class _Blocks(Joined):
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
    return _Blocks(codes.name, type_name, (*codes.shape[:-1], columns), (codes, scales), extras=extras)


def nvfp4_matrix(codes: StoredTensor, scales: StoredTensor, columns: int, multiplier: StoredTensor) -> StoredTensor:
    """As PyTorch's libraries store one."""
    rows = codes.shape[0] if codes.shape else 1
    require_plane(codes, ["U8"], (rows, columns // 2), codes)
    require_plane(scales, ["F8_E4M3"], (rows, columns // FORMATS["NVFP4"].group_size), codes)
    return float4_matrices("NVFP4", codes, scales, columns, multiplier)

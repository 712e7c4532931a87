"""GPTQ: integer codes stored transposed, with a scale and a zero point for each group. They become affine blocks."""

import math
from dataclasses import dataclass

import numpy as np

from moejax.checkpoints.pool import TensorPool
from moejax.checkpoints.schemes.scheme import Joined, Scheme, require_plane, scaled
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.stored import StoredTensor
from moejax.checkpoints.views import Transposed
from moejax.quant import FORMATS
from moejax.quant.blocks import Number
from moejax.quant.formats import AFFINE_GROUPS, affine_name
from moejax.quant.packed import FLOAT_TYPES

_ZERO_BIAS = {"gptq": 1, "gptq_v2": 0}  # the first format stores each zero point less one


@dataclass(frozen=True)
class _Blocks(Joined):
    group_size: int  # a multiple of the block's
    zero_bias: int

    def _require_groups_in_order(self) -> None:
        columns = range(self.shape[1])
        for groups in self.sources[3:]:
            if (groups.window(0, range(1), columns) != np.arange(len(columns)) // self.group_size).any():
                raise groups.error("reorders the columns (desc_act), where moejax needs each group to be a run")

    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        self._require_groups_in_order()
        (codes, scales, zeros, *_), block = self.sources, FORMATS[self.type_name]
        groups, all_groups = np.array(blocks) * block.block_size // self.group_size, range(zeros.shape[0])
        words = zeros.window(0, all_groups, range(zeros.shape[1])).view(np.uint32)
        points = words[..., None] >> np.arange(0, 32, block.code_bits, dtype=np.uint32) & 2**block.code_bits - 1
        points = points.reshape(len(words), -1)[groups, rows.start : rows.stop].T + self.zero_bias
        factors = scales.window(0, all_groups, rows)[groups].T.astype(np.float32)
        offsets, dtype = -factors * points.astype(np.float32), FLOAT_TYPES[block.scales.number.name]
        if dtype.itemsize < 4 and (wrong := points[points != 2 ** (block.code_bits - 1)]).size:
            raise zeros.error(
                f"holds the zero point {wrong[0]}, where sym in the config gives {2**block.code_bits // 2}"
            )
        words_each = block.block_size * block.code_bits // 32
        return [codes.window(0, rows, scaled(blocks, words_each)), factors.astype(dtype), offsets.astype(dtype)]


class GPTQ(Scheme):
    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        self._bits = settings.one_of("bits", {bits: bits for bits in (2, 4, 8)})
        self._group_size, self._symmetric = settings.get("group_size", int, 128), settings.get("sym", bool, True)
        self._zero_bias = settings.one_of("checkpoint_format", _ZERO_BIAS, settings.get("format", str, "gptq"))
        if self._group_size != -1 and (self._group_size < 1 or self._group_size % AFFINE_GROUPS[0]):
            raise settings.error("group_size", f"is {self._group_size}; moejax reads -1 and multiples of 32")
        if settings.get("desc_act", bool, False) and not settings.get("static_groups", bool, False):
            raise settings.error("desc_act", "is true; moejax reads gptq whose columns are in their own order")

    def has(self, name: str) -> bool:
        return name in self.pool or f"{name.removesuffix('weight')}qweight" in self.pool

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        if name in self.pool:
            return super().matrices(name, columns, transposed)
        stem = name.removesuffix("weight")
        codes = self.pool.take(f"{stem}qweight")
        scales, zeros = (self.pool.take(stem + plane, f"{codes.name} needs it") for plane in ("scales", "qzeros"))
        rows, group = math.prod(codes.shape[-1:]), columns if self._group_size == -1 else self._group_size
        if codes.type_name != "I32" or codes.shape != (columns * self._bits / 32, rows) or columns % AFFINE_GROUPS[0]:
            raise codes.error(
                f"is {codes.type_name} of shape {codes.shape}, where the settings give {columns} inputs of "
                f"{self._bits} bits: I32 of shape {(columns * self._bits // 32, rows)}, in whole blocks of 32"
            )
        require_plane(scales, FLOAT_TYPES, (-(-columns // group), rows), codes)
        require_plane(zeros, ["I32"], (scales.shape[0], -(-rows * self._bits // 32)), codes)
        planes = [Transposed.of(codes), scales, zeros]
        if f"{stem}g_idx" in self.pool:
            planes.append(self.pool.take(f"{stem}g_idx"))
            require_plane(planes[-1], ["I32", "I64"], (columns,), codes)
        # An offset is a scale times a zero point, which 16 bits hold exactly only if that is a power of two.
        number = Number[scales.type_name] if self._symmetric else Number.F32
        type_name = affine_name(self._bits, math.gcd(group, columns, AFFINE_GROUPS[-1]), number)
        return _Blocks(codes.name, type_name, (rows, columns), tuple(planes), group, self._zero_bias)

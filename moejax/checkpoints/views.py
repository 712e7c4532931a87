"""Tensors seen another way: cut, reordered, transposed, stacked or changed. Making a view reads nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int

from moejax.checkpoints.stored import ELEMENT_TYPES, StoredTensor
from moejax.quant import FORMATS, LowRank, dequantize


@dataclass(frozen=True)
class View(StoredTensor):
    sources: tuple[StoredTensor, ...]

    @classmethod
    def _over(cls, source: StoredTensor, shape: tuple[int, ...], *rest: Any) -> Self:
        scaling: Any = {"multipliers": source.multipliers, "multiplier_unit": source.multiplier_unit}
        return cls(source.name, source.type_name, shape, (source,), *rest, **scaling)

    @property
    def files(self) -> set[Path]:
        return {path for source in self.sources for path in source.files}

    def require_whole(self) -> None:
        for source in self.sources:
            source.require_whole()


@dataclass(frozen=True)
class Rows(View):
    """The same run of rows from each matrix."""

    first: int

    @classmethod
    def of(cls, source: StoredTensor, first: int, count: int) -> Self:
        return cls._over(source, (*source.shape[:-2], count, source.shape[-1]), first)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        self.sources[0].fill(out, matrix, self.first + row, byte)


@dataclass(frozen=True)
class Reordered(View):
    order: Int[np.ndarray, " rows"]  # where each row lies in the source

    @classmethod
    def of(cls, source: StoredTensor, order: Int[np.ndarray, " rows"]) -> Self:
        return cls._over(source, (*source.shape[:-2], len(order), source.shape[-1]), order)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        wanted = self.order[row : row + len(out)]
        covering = np.empty((np.ptp(wanted) + 1, out.shape[1]), np.uint8)
        self.sources[0].fill(covering, matrix, int(wanted.min()), byte)
        out[:] = covering[wanted - wanted.min()]


@dataclass(frozen=True)
class Mapped(View):
    """A function of each row's values, as float32."""

    function: Callable[[Any], Any]

    @classmethod
    def of(cls, source: StoredTensor, function: Callable[[Any], Any]) -> Self:
        return cls(source.name, "F32", source.shape, (source,), function)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        rows = np.asarray(dequantize(self.sources[0].read_rows(matrix, range(row, row + len(out)))))
        out[:] = np.stack(list(map(self.function, rows))).view(np.uint8)[:, byte : byte + out.shape[1]]


@dataclass(frozen=True)
class _MovedBlocks(View):
    order: Int[np.ndarray, " blocks"]  # where each block of a row lies in the source

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        whole = np.empty((len(out), len(self.order), self.row_bytes // len(self.order)), np.uint8)
        self.sources[0].fill(whole.reshape(len(out), -1), matrix, row, 0)
        out[:] = whole[:, self.order].reshape(len(out), -1)[:, byte : byte + out.shape[1]]


def with_columns(source: StoredTensor, order: Int[np.ndarray, " columns"]) -> StoredTensor:
    """`order` is where each column lies in the source. If that would part a block, the tensor is decoded."""
    size = FORMATS[source.type_name].block_size if source.type_name in FORMATS else 1
    blocks = order[::size] // size
    if np.array_equal(order, (size * blocks[:, None] + np.arange(size)).ravel()):
        return _MovedBlocks._over(source, source.shape, blocks)
    return Mapped.of(source, lambda row: row[order])


@dataclass(frozen=True)
class Transposed(View):
    """For a tensor of plain elements."""

    @classmethod
    def of(cls, source: StoredTensor) -> Self:
        return cls._over(source, (*source.shape[:-2], *source.shape[:-3:-1]))

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        width = ELEMENT_TYPES[self.type_name].itemsize
        rows, columns = range(row, row + len(out)), range(byte // width, (byte + out.shape[1]) // width)
        # An expert belongs to one device, and reading all of it at once is faster than reading half of each row.
        read = range(self.shape[1]) if len(self.shape) == 3 else rows
        block = self.sources[0].window(matrix, columns, read).view(f"u{width}")
        out.view(block.dtype)[:] = block[:, row - read.start : rows.stop - read.start].T


@dataclass(frozen=True)
class Updated(View):
    """With an adapter merged in, as float32."""

    update: LowRank

    @classmethod
    def of(cls, source: StoredTensor, update: LowRank) -> Self:
        return cls(source.name, "F32", source.shape, (source,), update)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        a, b = (factor.reshape(-1, *factor.shape[-2:])[matrix] for factor in (self.update.a, self.update.b))
        base = np.asarray(dequantize(self.sources[0].read_rows(matrix, range(row, row + len(out)))))
        merged: Any = base + np.float32(self.update.scale) * (b[row : row + len(out)] @ a)
        out[:] = merged.view(np.uint8)[:, byte : byte + out.shape[1]]


@dataclass(frozen=True)
class Stack(View):
    @classmethod
    def of(cls, matrices: Sequence[StoredTensor]) -> Self:
        first, multipliers = matrices[0], tuple(tensor for matrix in matrices for tensor in matrix.multipliers)
        shape, unit = (len(matrices), *first.shape), first.multiplier_unit
        return cls(first.name, first.type_name, shape, tuple(matrices), multipliers=multipliers, multiplier_unit=unit)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        self.sources[matrix].fill(out, 0, row, byte)

"""Tensors seen another way: cut, reordered, transposed, stacked or changed. Making a view reads nothing."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int, Shaped

from moejax.checkpoints.held_files import HeldFile
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, StoredTensor
from moejax.quant import FORMATS, LowRank
from moejax.quant.packed import EXTRAS

_CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class View(StoredTensor):
    sources: tuple[StoredTensor, ...]

    @classmethod
    def _over(cls, source: StoredTensor, shape: tuple[int, ...], *rest: Any) -> Self:
        return cls(source.name, source.type_name, shape, (source,), *rest, extras=source.extras)

    @property
    def files(self) -> set[Path]:
        return {path for source in self.sources for path in source.files}

    def require_whole(self) -> None:
        for source in self.sources:
            source.require_whole()

    def held_by(self, hold: Callable[[Path], HeldFile]) -> Self:
        return replace(super().held_by(hold), sources=tuple(source.held_by(hold) for source in self.sources))


@dataclass(frozen=True)
class Elements(View):
    """A tensor that is not packed, and whose elements are computed from its sources."""

    @abstractmethod
    def _values(self, matrix: int, rows: range, columns: range) -> Shaped[np.ndarray, "rows columns"]: ...

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        elements = out.view(ELEMENT_TYPES[self.type_name])
        first = byte // elements.itemsize
        elements[:] = self._values(matrix, range(row, row + len(out)), range(first, first + elements.shape[1]))


@dataclass(frozen=True)
class Changed(Elements):
    """A function of each element."""

    function: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, source: StoredTensor, type_name: str, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return cls(source.name, type_name, source.shape, (source,), function)

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        return self.function(self.sources[0].window(matrix, rows, columns))

    def pick_rows(self, rows: np.ndarray) -> np.ndarray:
        changed = self.function(self.sources[0].pick_rows(rows).view(ELEMENT_TYPES[self.sources[0].type_name]))
        return changed.astype(ELEMENT_TYPES[self.type_name], copy=False).view(np.uint8)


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
        rows = self.sources[0].float_rows(matrix, range(row, row + len(out)))
        out[:] = np.stack(list(map(self.function, rows))).view(np.uint8)[:, byte : byte + out.shape[1]]


def decoded(source: StoredTensor) -> StoredTensor:
    """Views a tensor as float32."""
    return Mapped.of(source, lambda row: row)


@dataclass(frozen=True)
class Matrix(View):
    """One matrix of a stack that has no extras."""

    index: int

    @classmethod
    def of(cls, source: StoredTensor, index: int) -> Self:
        return cls._over(source, source.shape[1:], index)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        self.sources[0].fill(out, self.index, row, byte)


@dataclass(frozen=True)
class Chosen(View):
    """Some matrices of a stack."""

    matrices: Int[np.ndarray, " count"]

    @classmethod
    def of(cls, source: StoredTensor, matrices: Int[np.ndarray, " count"]) -> Self:
        extras = {name: Reordered.of(extra, matrices) for name, extra in source.extras.items()}
        return replace(cls._over(source, (len(matrices), *source.shape[1:]), matrices), extras=extras)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        self.sources[0].fill(out, int(self.matrices[matrix]), row, byte)


@dataclass(frozen=True)
class Joined(View):
    """Each matrix has the rows of one source, and then those of another of the same type, without extras."""

    @classmethod
    def of(cls, first: StoredTensor, second: StoredTensor) -> Self:
        *stack, rows, columns = first.shape
        return cls(first.name, first.type_name, (*stack, rows + second.shape[-2], columns), (first, second))

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        first, second = self.sources
        count = max(0, first.shape[-2] - row)
        if count:
            first.fill(out[:count], matrix, row, byte)
        if count < len(out):
            second.fill(out[count:], matrix, row + count - first.shape[-2], byte)


@dataclass(frozen=True)
class _MovedBlocks(View):
    order: Int[np.ndarray, " blocks"]  # where each block of a row lies in the source

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        whole = np.empty((len(out), len(self.order), self.row_bytes // len(self.order)), np.uint8)
        self.sources[0].fill(whole.reshape(len(out), -1), matrix, row, 0)
        out[:] = whole[:, self.order].reshape(len(out), -1)[:, byte : byte + out.shape[1]]


def with_columns(source: StoredTensor, order: Int[np.ndarray, " columns"]) -> StoredTensor:
    """`order` is where each column lies in the source. If that would part a block, the tensor is decoded."""
    if packed_order := source.extras.get("column_order"):
        composed = Changed.of(packed_order, "I32", np.argsort(order).take)
        return replace(source, extras={**source.extras, "column_order": composed})
    size = FORMATS[source.type_name].block_size if source.type_name in FORMATS else 1
    blocks = order[::size] // size
    if np.array_equal(order, (size * blocks[:, None] + np.arange(size)).ravel()):
        return _MovedBlocks._over(source, source.shape, blocks)
    return Mapped.of(source, lambda row: row[order])


def turned(matrix: Shaped[np.ndarray, "rows columns"]) -> Shaped[np.ndarray, "columns rows"]:
    """`matrix.T`, but several times quicker to copy from: rows that lie a power of two apart crowd a few cache sets."""
    rows, columns = matrix.shape
    spaced = np.empty((rows, columns + _CACHE_LINE // matrix.itemsize), matrix.dtype)[:, :columns]
    spaced[:] = matrix
    return spaced.T


@dataclass(frozen=True)
class Transposed(View):
    """The transpose of each matrix of a tensor that is not packed."""

    @classmethod
    def of(cls, source: StoredTensor) -> Self:
        return cls._over(source, (*source.shape[:-2], *reversed(source.shape[-2:])))

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        width = ELEMENT_TYPES[self.type_name].itemsize
        rows, columns = range(row, row + len(out)), range(byte // width, (byte + out.shape[1]) // width)
        # An expert belongs to one device, and reading all of it at once is faster than reading half of each row.
        read = range(self.shape[1]) if len(self.shape) == 3 else rows
        block = self.sources[0].window(matrix, columns, read).view(f"u{width}")
        out.view(block.dtype)[:] = turned(block[:, row - read.start : rows.stop - read.start])


@dataclass(frozen=True)
class Updated(View):
    """A tensor with an adapter merged in, as float32."""

    update: LowRank

    @classmethod
    def of(cls, source: StoredTensor, update: LowRank) -> Self:
        return cls(source.name, "F32", source.shape, (source,), update)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        a, b = (factor.reshape(-1, *factor.shape[-2:])[matrix] for factor in (self.update.a, self.update.b))
        base = self.sources[0].float_rows(matrix, range(row, row + len(out)))
        merged: Any = base + np.float32(self.update.scale) * (b[row : row + len(out)] @ a)
        out[:] = merged.view(np.uint8)[:, byte : byte + out.shape[1]]


@dataclass(frozen=True)
class _Piled(Elements):
    """Each source is one row."""

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        return np.vstack([self.sources[row].window(0, range(1), columns) for row in rows])


@dataclass(frozen=True)
class Stack(View):
    @classmethod
    def of(cls, matrices: Sequence[StoredTensor]) -> Self:
        first, count = matrices[0], len(matrices)
        extras = {
            name: _Piled(row.name, EXTRAS[name], (count, row.shape[1]), tuple(each.extras[name] for each in matrices))
            for name, row in first.extras.items()
        }
        return cls(first.name, first.type_name, (count, *first.shape), tuple(matrices), extras=extras)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        self.sources[matrix].fill(out, 0, row, byte)

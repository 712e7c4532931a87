"""A tensor that is still on disk."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Shaped, UInt8

from moejax.errors import CheckpointError
from moejax.parallel import Part
from moejax.quant import FORMATS, PackedWeight, Weight
from moejax.quant.packed import EXTRAS, FLOAT_TYPES, aligned_empty, stored_bytes

# By safetensors' names. Only the floats are weights by themselves.
ELEMENT_TYPES = FLOAT_TYPES | {
    name: np.dtype(kind)
    for name, kind in {
        "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "U32": "u4", "I32": "i4", "U64": "u8",
        "I64": "i8", "F64": "f8", "F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2,
        "F8_E8M0": jnp.float8_e8m0fnu,
    }.items()
}  # fmt: skip


def extra_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """In `StoredTensor.extras`, for a weight of this shape."""
    return math.prod(shape[:-2]), shape[-1] if name == "column_order" else 1


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A stack of matrices, a matrix or one row, of which any rectangle can be read alone."""

    name: str
    type_name: str
    shape: tuple[int, ...]
    _: KW_ONLY
    extras: "Mapping[str, StoredTensor]" = field(default_factory=dict)  # `EXTRAS`, with a row for each matrix

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    @property
    @abstractmethod
    def files(self) -> set[Path]: ...

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{min(self.files, default='the model')}: tensor {self.name} {problem}")

    @abstractmethod
    def require_whole(self) -> None:
        """Fails if some of the bytes are not there."""

    @property
    def row_bytes(self) -> int:
        if self.type_name in ELEMENT_TYPES:
            return math.prod(self.shape[-1:]) * ELEMENT_TYPES[self.type_name].itemsize
        return stored_bytes(self.type_name, self.shape[-1:])

    @abstractmethod
    def fill(self, out: UInt8[np.ndarray, "rows bytes"], matrix: int, row: int, byte: int) -> None:
        """With the rectangle that starts at this row, and this byte of it."""

    def window(self, matrix: int, rows: range, columns: range) -> Shaped[np.ndarray, "rows columns"]:
        """For a tensor of plain elements."""
        out = np.empty((len(rows), len(columns)), ELEMENT_TYPES[self.type_name])
        self.fill(out.view(np.uint8), matrix, rows.start, columns.start * out.itemsize)
        return out

    def _read_bytes(self, leading: Int[np.ndarray, " count"], columns: slice) -> UInt8[np.ndarray, "count *rest"]:
        """Of these indices on the first axis, where -1 gives zeros, and these bytes of each row."""
        data = aligned_empty((len(leading), *self.shape[1:-1], columns.stop - columns.start), np.uint8)
        data[leading < 0] = 0
        places = np.flatnonzero(leading >= 0)
        if len(self.shape) == 3:
            for place in places:
                self.fill(data[place], int(leading[place]), 0, columns.start)
        elif len(places):
            apart = np.flatnonzero((np.diff(leading[places]) != 1) | (np.diff(places) != 1)) + 1
            for first, end in pairwise([0, *apart, len(places)]):
                self.fill(data[places[first] : places[end - 1] + 1], 0, int(leading[places[first]]), columns.start)
        return data

    def _as_weight(self, data: np.ndarray, columns: int, matrices: np.ndarray | int) -> Any:
        if self.type_name in FLOAT_TYPES:
            return data.view(FLOAT_TYPES[self.type_name])
        planes: Any = (data,)
        extras = {name: self.read_extra(name, matrices) for name in self.extras}
        return PackedWeight(planes, FORMATS[self.type_name], math.prod(data.shape[-2:-1]), columns, **extras)

    def read_extra(self, name: str, matrices: np.ndarray | int | None = None) -> Any:
        """Of these matrices, or of all. The zeros that -1 stands for get the first's."""
        tensor = self.extras[name]
        rows = np.maximum(np.arange(tensor.shape[0]) if matrices is None else matrices, 0)
        found = tensor.window(0, range(rows.min(), rows.max() + 1), range(tensor.shape[1]))[rows - rows.min()]
        if name == "column_order" and (np.sort(found) != np.arange(self.shape[-1])).any():
            raise tensor.error("does not name each column once")
        return np.asarray(found[..., 0] if name == "multipliers" else found, ELEMENT_TYPES[EXTRAS[name]])

    def read_rows(self, matrix: int, rows: range) -> Weight:
        data = aligned_empty((len(rows), self.row_bytes), np.uint8)
        self.fill(data, matrix, rows.start, 0)
        return self._as_weight(data, self.shape[-1], matrix)

    def read(self, part: Part | None = None) -> Weight:
        """Into host memory. A mapped file would count the weights twice while they are repacked."""
        leading, columns = np.arange(self.shape[0] if len(self.shape) > 1 else 1), range(self.shape[-1])
        if part and part.axis == 0:
            leading = part.indices
        elif part:
            columns = range(part.indices[0], part.indices[-1] + 1)
        edges = (stored_bytes(self.type_name, [edge]) for edge in (columns.start, columns.stop))
        data = self._read_bytes(leading, slice(*edges))
        matrices = leading if len(self.shape) == 3 else 0
        return self._as_weight(data if len(self.shape) > 1 else data[0], len(columns), matrices)

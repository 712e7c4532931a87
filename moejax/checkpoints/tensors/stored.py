"""Tensors that are still on disk, and a checkpoint's pool of them by name."""

import math
import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32, Int, Shaped, UInt8

from moejax.checkpoints.held_files import HeldFile
from moejax.errors import CheckpointError
from moejax.kernels.native.on_host import repack
from moejax.parallel import Shard
from moejax.quant import FORMATS, PackedWeight, Weight, dequantize
from moejax.quant.packed import EXTRAS, FLOAT_TYPES, aligned_empty, stored_bytes
from moejax.settings import open_file

_PIECE_BYTES = 1 << 26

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
    """Returns the shape of an entry of `StoredTensor.extras`, for a weight of this shape."""
    return math.prod(shape[:-2]), shape[-1] if name == "column_order" else 1


def is_one_run(indices: Int[np.ndarray, " count"]) -> bool:
    return len(indices) > 0 and indices[0] >= 0 and (len(indices) == 1 or bool((np.diff(indices) == 1).all()))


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
        """Fills `out` with the rectangle that starts at this row, and at this byte of the row."""

    def window(self, matrix: int, rows: range, columns: range) -> Shaped[np.ndarray, "rows columns"]:
        """Reads a rectangle of a tensor that is not packed."""
        out = np.empty((len(rows), len(columns)), ELEMENT_TYPES[self.type_name])
        self.fill(out.view(np.uint8), matrix, rows.start, columns.start * out.itemsize)
        return out

    def fill_all(
        self, out: UInt8[np.ndarray, "count *rest"], leading: Int[np.ndarray, " count"], byte: int = 0
    ) -> None:
        """Fills `out` with these indices of the first axis, from this byte of each row. The index -1 gives zeros."""
        if is_one_run(leading):
            return self._fill_run(out, int(leading[0]), byte)
        out[leading < 0] = 0
        if len(places := np.flatnonzero(leading >= 0)):
            apart = np.flatnonzero((np.diff(leading[places]) != 1) | (np.diff(places) != 1)) + 1
            for first, end in pairwise([0, *apart, len(places)]):
                self._fill_run(out[places[first] : places[end - 1] + 1], int(leading[places[first]]), byte)

    def _fill_run(self, out: UInt8[np.ndarray, "count *rest"], first: int, byte: int) -> None:
        if len(self.shape) < 3:
            return self.fill(out, 0, first, byte)
        for index, matrix in enumerate(out, first):
            self.fill(matrix, index, 0, byte)

    def pick_rows(self, rows: Int[np.ndarray, " count"]) -> UInt8[np.ndarray, "count bytes"]:
        """Reads scattered rows of a matrix."""
        self.fill_all(picked := np.empty((len(rows), self.row_bytes), np.uint8), rows)
        return picked

    def in_pieces(self) -> Iterator[tuple[int, UInt8[np.ndarray, "rows bytes"]]]:
        """Yields all the tensor's bytes in pieces, each with its offset."""
        matrices, rows = (1, 1, *self.shape[:-1])[-2:]
        step = max(1, _PIECE_BYTES // self.row_bytes)
        for matrix, row in product(range(matrices), range(0, rows, step)):
            self.fill(data := np.empty((min(step, rows - row), self.row_bytes), np.uint8), matrix, row, 0)
            yield (matrix * rows + row) * self.row_bytes, data

    def fill_tiles(self, out: np.ndarray, leading: Int[np.ndarray, " count"]) -> None:
        """As `fill_all`, in the layout that the CPU's kernels multiply."""
        if self.type_name in FLOAT_TYPES:
            return self.fill_all(out.view(np.uint8), leading)
        repack(FORMATS[self.type_name], self._bytes_for_a_moment(leading), out)

    def _bytes_for_a_moment(self, leading: Int[np.ndarray, " count"]) -> UInt8[np.ndarray, "count *rest"]:
        self.fill_all(data := np.empty((len(leading), *self.shape[1:-1], self.row_bytes), np.uint8), leading)
        return data

    def held_by(self, hold: Callable[[Path], HeldFile]) -> Self:
        """Keeps the tensor's files open, so that it can be read after something else has taken their paths."""
        return replace(self, extras={name: extra.held_by(hold) for name, extra in self.extras.items()})

    def _as_weight(self, data: np.ndarray, columns: int, matrices: np.ndarray | int) -> Any:
        if self.type_name in FLOAT_TYPES:
            return data.view(FLOAT_TYPES[self.type_name])
        planes: Any = (data,)
        extras = {name: self.read_extra(name, matrices) for name in self.extras}
        return PackedWeight(planes, FORMATS[self.type_name], math.prod(data.shape[-2:-1]), columns, **extras)

    def read_extra(self, name: str, matrices: np.ndarray | int | None = None) -> Any:
        """Reads an extra for these matrices, or for all. The index -1, which stands for zeros, gets the first's."""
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

    def float_rows(self, matrix: int, rows: range) -> Float32[np.ndarray, "rows columns"]:
        """Reads some rows of one matrix, and dequantizes them if they are packed."""
        weight = self.read_rows(matrix, rows)
        return np.asarray(weight if isinstance(weight, np.ndarray) else dequantize(weight), np.float32)

    def read(self, part: Shard | None = None) -> Weight:
        """Reads into host memory. A mapped file would count the weights twice while they are repacked."""
        leading, columns = np.arange(self.shape[0] if len(self.shape) > 1 else 1), range(self.shape[-1])
        if part and part.axis == 0:
            leading = part.indices
        elif part:
            columns = range(part.indices[0], part.indices[-1] + 1)
        first, end = (stored_bytes(self.type_name, [edge]) for edge in (columns.start, columns.stop))
        self.fill_all(data := aligned_empty((len(leading), *self.shape[1:-1], end - first), np.uint8), leading, first)
        matrices = leading if len(self.shape) == 3 else 0
        return self._as_weight(data if len(self.shape) > 1 else data[0], len(columns), matrices)


# Tensors that are plain bytes in files, as in GGUF and safetensors.


@dataclass(frozen=True)
class RawTensor(StoredTensor):
    path: Path
    start: int
    held: HeldFile | None = field(default=None, kw_only=True)  # read in place of whatever is at the path by then

    @property
    def files(self) -> set[Path]:
        return {self.path}

    @contextmanager
    def _opened(self) -> Iterator[int]:
        if not self.held:
            with open_file(self.path) as file:
                yield file.fileno()
            return
        try:
            yield self.held.descriptor()
        except OSError as error:  # a network's disk may forget a deleted file
            raise CheckpointError(f"{self.path}: {error.strerror}") from error

    def require_whole(self) -> None:
        if self.held:
            self.held.descriptor()  # which fails if the file has changed
        if (end := self.start + self.size) > (size := self.held.size if self.held else self.path.stat().st_size):
            raise CheckpointError(
                f"{self.path} is cut short: tensor {self.name} ends at byte {end:,}, and the file at {size:,}"
            )

    def held_by(self, hold: Callable[[Path], HeldFile]) -> Self:
        return replace(super().held_by(hold), path=self.path.absolute(), held=self.held or hold(self.path))

    def _bytes_for_a_moment(self, leading: np.ndarray) -> np.ndarray:
        if self.held and type(self) is RawTensor and is_one_run(leading):
            each = self.size // self.shape[0]
            with self._opened():
                data = self.held.read_directly(self.start + int(leading[0]) * each, len(leading) * each)
            if data is not None:
                return data.reshape(len(leading), *self.shape[1:-1], -1)
        return super()._bytes_for_a_moment(leading)

    def pick_rows(self, rows: np.ndarray) -> np.ndarray:
        size, starts = self.row_bytes, (self.start + rows * self.row_bytes).tolist()
        with self._opened() as descriptor:
            for start in starts if hasattr(os, "posix_fadvise") else ():  # so that the disk fetches them all at once
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
            data = b"".join([os.pread(descriptor, size, start) for start in starts])
        if len(data) < len(rows) * size:
            raise CheckpointError(f"{self.path} was cut short while tensor {self.name} was being read")
        return np.frombuffer(data, np.uint8).reshape(len(rows), size)

    def _fill_run(self, out: np.ndarray, first: int, byte: int) -> None:
        """One matrix follows another, so they take one request."""
        if len(self.shape) < 3:
            return super()._fill_run(out, first, byte)
        self.fill(out.reshape(-1, out.shape[-1]), first, 0, byte)

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        """Bypasses the file object's buffer, which would read ahead into other devices' bytes."""
        stride = self.row_bytes
        first = self.start + (matrix * math.prod(self.shape[-2:-1]) + row) * stride + byte
        with self._opened() as descriptor:
            for index, run in enumerate(out.reshape(1, -1) if out.shape[1] == stride else out):
                at = first + index * stride
                while len(run):
                    if not (count := os.preadv(descriptor, [run.data], at)):
                        raise CheckpointError(f"{self.path} was cut short while tensor {self.name} was being read")
                    run, at = run[count:], at + count


def held_open(tensors: Iterable[RawTensor]) -> list[RawTensor]:
    """Keeps the files open, for tensors that are read long after the model is loaded."""
    hold = cache(HeldFile)
    return [tensor.held_by(hold) for tensor in tensors]


# A checkpoint's tensors by name. Each must be taken, so that none is silently ignored.


class TensorPool:
    def __init__(self, origin: Path, tensors: Iterable[RawTensor]) -> None:
        self.origin = origin
        self._tensors: dict[str, RawTensor] = {}
        for tensor in tensors:
            if self._tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"{origin}: tensor {tensor.name} appears twice")
        self._left = dict.fromkeys(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def take(self, name: str, needed_by: str = "") -> RawTensor:
        if name not in self._tensors:
            reason = f": {needed_by}" if needed_by else ""
            raise CheckpointError(f"{self.origin}: tensor {name} is missing{reason}")
        self._left.pop(name, None)
        return self._tensors[name]

    def take_multipliers(self, name: str, weight_shape: tuple[int, ...]) -> RawTensor:
        """Takes a tensor that has one float for each matrix of a weight."""
        tensor, shape = self.take(name), weight_shape[:-2] or (1,)
        if (tensor.shape or (1,)) != shape or tensor.type_name not in FLOAT_TYPES:
            raise tensor.error(f"is {tensor.type_name} of shape {tensor.shape}, where floats of shape {shape} belong")
        return replace(tensor, shape=(*shape, 1))

    def left(self) -> KeysView[str]:
        """The names that have not been taken."""
        return self._left.keys()

    def require_all_taken(self) -> None:
        if spare := list(self._left):
            others = f" (and {len(spare) - 1} more)" if len(spare) > 1 else ""
            raise CheckpointError(f"{self.origin}: tensor {spare[0]}{others} has no place in this model")


# Checkpoints may hold scales for rounding activations or the cache, which no kernel here uses.

_NAMES = re.compile(
    r".*([._](input|output|activation)_(global_scale|scale|zero_point)|\.(q|k|v|kv|prob)_(scale|zero_point|bias))"
)


def take_activation_scales(pool: TensorPool) -> list[str]:
    return [pool.take(name).name for name in pool if _NAMES.fullmatch(name)]


def warn_of_activations(origin: Path, signs: Sequence[str]) -> None:
    """`signs` are the keys or tensors that ask for them to be quantized, if any do."""
    if signs:
        warnings.warn(
            f"{origin} was made to run with quantized activations ({signs[0]}). moejax uses only its weights, "
            "so its logits will differ a little from those of an engine that quantizes both",
            stacklevel=2,
        )

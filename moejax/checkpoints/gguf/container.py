"""The GGUF container: metadata and a table of tensors, in one file or several.

gguf-py's reader takes seconds over a real vocabulary and trusts every count, so this is our own.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValue, GGUFValueType

from moejax.checkpoints.tensors.stored import RawTensor, StoredTensor
from moejax.errors import CheckpointError
from moejax.quant import FORMATS, GGUF_FORMATS
from moejax.quant.formats import GGML_TYPE_IDS
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import MAX_HEADER_BYTES, Settings, open_file, printable, refuse_placeholder

# A GGUF file's tensors follow one another, so their offsets show whether each type has the size that ggml gives it.
#
# Forks of llama.cpp use the same numbers for other blocks. One such is read: Bonsai's first Q2_0, with a scale for 128.

_Q2_0 = FORMATS["Q2_0"]
_SCALE_BYTES = _Q2_0.scales.width // 8
_LONG_BYTES = 2 * _Q2_0.block_bytes - _SCALE_BYTES
# Where each byte of two standard blocks lies in a long one.
_SPLIT = np.r_[: _Q2_0.block_bytes, :_SCALE_BYTES, _Q2_0.block_bytes : _LONG_BYTES]


@dataclass(frozen=True)
class _LongBlocks(RawTensor):
    """Each is read as two blocks of Q2_0 with the same scale, which hold the same values."""

    @property
    def in_file(self) -> RawTensor:
        row_bytes = self.row_bytes // len(_SPLIT) * _LONG_BYTES
        return replace(RawTensor(**vars(self)), type_name="U8", shape=(*self.shape[:-1], row_bytes))

    def require_whole(self) -> None:
        self.in_file.require_whole()

    def pick_rows(self, rows: np.ndarray) -> np.ndarray:
        return StoredTensor.pick_rows(self, rows)  # through `fill`, since the file's own bytes are not Q2_0

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        rows = self.in_file.window(matrix, range(row, row + len(out)), range(self.in_file.row_bytes))
        split = rows.reshape(len(out), -1, _LONG_BYTES)[..., _SPLIT].reshape(len(out), -1)
        out[:] = split[:, byte : byte + out.shape[1]]


def _with_long_blocks(tensor: RawTensor) -> RawTensor:
    if tensor.type_name != _Q2_0.name or tensor.row_bytes % len(_SPLIT):
        return tensor
    return _LongBlocks(**vars(tensor))


def _room_after(tensor: RawTensor, end: int) -> int:
    return end - tensor.start - (tensor.in_file if isinstance(tensor, _LongBlocks) else tensor).size


def _misfits(tensors: Sequence[RawTensor], alignment: int) -> list[tuple[RawTensor, int]]:
    """Lists the tensors that do not end where the next begins, each with the bytes that the file gives it."""
    pairs = pairwise(sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)))
    return [
        (own, after.start - own.start) for own, after in pairs if not 0 <= _room_after(own, after.start) < alignment
    ]


def _fill_the_file(tensors: Sequence[RawTensor], alignment: int, file_size: int) -> bool:
    return 0 <= _room_after(max(tensors, key=lambda tensor: tensor.start), file_size) < alignment


def checked_against_offsets(tensors: list[RawTensor], alignment: int, file_size: int) -> list[RawTensor]:
    """The file may end early, since a header is enough for planning."""
    misfits = _misfits(tensors, alignment)
    older = list(map(_with_long_blocks, tensors))
    if any(isinstance(tensor, _LongBlocks) for tensor in older) and not _misfits(older, alignment):
        only_the_end_tells = _fill_the_file(older, alignment, file_size) > _fill_the_file(tensors, alignment, file_size)
        if misfits or only_the_end_tells:
            return older
    if misfits:
        tensor, room = misfits[0]
        raise tensor.error(
            f"has {room:,} bytes before the next, where {tensor.type_name} of shape {tensor.shape} takes "
            f"{tensor.size:,}: the file is damaged, or is from a fork of llama.cpp with other types"
        )
    return tensors


PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_ELEMENTS = 1 << 23  # in all of a header's arrays together
_MAX_AXES = 4
# By value type, its `struct` code. 8 is a string and 9 an array.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TYPE_NAMES = {number: name for name, number in GGML_TYPE_IDS.items()}
_READABLE = [*FLOAT_TYPES, *GGUF_FORMATS]


class Metadata(Settings):
    def __init__(self, path: Path, typed: dict[str, GGUFValue]) -> None:
        super().__init__(path, {key: entry.value for key, entry in typed.items()})
        self.typed = typed


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.position = path, file, 0
        self.size = path.stat().st_size
        self._elements = 0

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {problem}")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header would pass the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if self.position > self.size:
            raise CheckpointError(f"{self.path} is cut short: it ends inside its header, at byte {self.size:,}")
        return self.file.read(count)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        (count,) = self.numbers(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def values(self, key: str, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise self.damaged(f"key {key!r:.80} holds values of the unsupported type {kind}")
        return list(self.numbers(_SCALARS[kind], count))

    def entry(self) -> tuple[str, GGUFValue]:
        key, (kind,) = self.string(), self.numbers("I")
        if kind != GGUFValueType.ARRAY:
            return key, GGUFValue(self.values(key, kind, 1)[0], GGUFValueType(kind))
        (kind,), count = self.numbers("I"), self.count(f"entries in {key!r:.80}", _MAX_ELEMENTS - self._elements)
        self._elements += count
        return key, GGUFValue(self.values(key, kind, count), GGUFValueType.ARRAY, GGUFValueType(kind))

    def tensor(self) -> tuple[str, str, tuple[int, ...], int]:
        name = printable(self.string())
        shape = self.numbers("Q", self.count(f"axes for tensor {name}", _MAX_AXES, "I"))[::-1]
        (kind,), (offset,) = self.numbers("I"), self.numbers("Q")
        return (
            name,
            _TYPE_NAMES.get(kind, f"{kind}, unknown to ggml (ik_llama.cpp and other forks have their own)"),
            shape,
            offset,
        )


def _require_readable(tensor: RawTensor) -> None:
    if tensor.type_name not in _READABLE:
        raise tensor.error(f"has type {tensor.type_name}; moejax reads {', '.join(_READABLE)}")
    if (block := GGUF_FORMATS.get(tensor.type_name)) and (not tensor.shape or tensor.shape[-1] % block.block_size):
        raise tensor.error(f"has shape {tensor.shape}, which {tensor.type_name} blocks do not fill")


def read_part(path: Path) -> tuple[Metadata, list[RawTensor]]:
    with open_file(path) as file:
        start = file.read(64)
        refuse_placeholder(path, start)
        if not b"GGUF".startswith(start[:4]):
            raise CheckpointError(f"{path} is not a GGUF file: it starts with {start[:16]!r}")
        file.seek(0)
        reader = _Reader(path, file)
        _, version = reader.numbers("I", 2)
        if version not in (2, 3):
            raise CheckpointError(f"{path} has GGUF version {version}; moejax reads 2 and 3, little-endian")
        tensor_count, key_count = reader.count("tensors", _MAX_ENTRIES), reader.count("keys", _MAX_ENTRIES)
        settings = Metadata(path, dict(reader.entry() for _ in range(key_count)))
        table = [reader.tensor() for _ in range(tensor_count)]
    alignment = settings.get("general.alignment", int, 32)
    if alignment < 1 or alignment & (alignment - 1):
        raise settings.error("general.alignment", f"must be a power of two, not {alignment}")
    data_start = reader.position + -reader.position % alignment
    tensors = [RawTensor(name, kind, shape, path, data_start + offset) for name, kind, shape, offset in table]
    for tensor in tensors:
        _require_readable(tensor)
    return settings, checked_against_offsets(tensors, alignment, reader.size)


def read_gguf(path: Path) -> tuple[Metadata, list[RawTensor]]:
    """Any part of a split file stands for the whole."""
    given = read_part(path)
    count = given[0].get("split.count", int, 1)
    if count <= 1:
        return given
    if not PART_SUFFIX.search(path.name):
        raise CheckpointError(
            f"{path} is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = []
    for index in range(count):
        part = path.with_name(PART_SUFFIX.sub(f"-{index + 1:05}-of-{count:05}.gguf", path.name))
        if not part.exists():
            raise CheckpointError(f"{part} is missing: it is part {index + 1} of {count}")
        parts.append(given if part == path else read_part(part))
        if (number := parts[-1][0].get("split.no", int)) != index:
            raise CheckpointError(f"{part} is named as part {index + 1}, but holds part {number + 1}")
    return parts[0][0], [tensor for _, tensors in parts for tensor in tensors]

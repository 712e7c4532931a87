"""A GGUF file's tensors follow one another, so their offsets show whether each type has the size that ggml gives it.

Forks of llama.cpp use the same numbers for other blocks. One such is read: Bonsai's first Q2_0, with a scale for 128.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from moejax.checkpoints.tensors.raw import RawTensor
from moejax.quant import FORMATS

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
    """Those that do not end where the next begins, with the bytes that the file gives them."""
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

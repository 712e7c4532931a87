"""GPTQ: a row's codes run down a column of words. With `desc_act`, a group's columns lie anywhere."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from moejax.checkpoints.schemes.grouped import Grouped, Planes
from moejax.checkpoints.schemes.integers import Groups, ZeroPoints, integer_matrix
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Changed, Elements, Transposed
from moejax.quant.formats import INTEGER_BITS


def _add_one_to_each(bits: int, words: np.ndarray) -> np.ndarray:
    """With carries, since GPTQModel subtracted from whole words, and a zero point of 0 borrowed from the next."""
    return (words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1))).view(np.int32)


def _first_formats_zeros(words: StoredTensor, rows: int, bits: int) -> StoredTensor:
    """It stores each less one."""
    if 32 % bits:
        return Changed.of(ZeroPoints.of(words, rows, bits), "U8", lambda points: (points + 1) % 2**bits)
    return ZeroPoints.of(Changed.of(words, "I32", partial(_add_one_to_each, bits)), rows, bits)


@dataclass(frozen=True)
class _InEitherFormat(Elements):
    """The sources are the same zero points, read as the first format and as the second."""

    is_second: Callable[[], bool]

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        return self.sources[self.is_second()].window(matrix, rows, columns)


def _in_the_middle(plane: StoredTensor, middle: int, points: np.ndarray) -> np.ndarray:
    """Any other value means that the file is damaged, or is not in the format that it is read in."""
    if (wrong := points[points != middle]).size:
        raise plane.error(f"holds the zero point {wrong[0]}, where sym and the format in the config give {middle}")
    return points


class GPTQ(Grouped):
    NAME, BITS, LAYOUTS = "gptq", INTEGER_BITS, ("gptq", "gptq_v2")

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        self._witness: ZeroPoints | None = None  # of the first symmetric matrix, as they are stored

    @cached_property
    def _is_mislabelled(self) -> bool:
        """Qwen3.5's releases are in the second format, and do not say so. A symmetric zero point tells them apart.

        It is read with the first weights, since opening a checkpoint reads only headers.
        """
        stored = self._witness
        return stored is not None and stored.window(0, range(1), range(1)).item() == 2 ** (stored.bits - 1)

    def _zero_points(self, settings: Settings, planes: Planes) -> StoredTensor:
        words, rows, symmetric = Transposed.of(planes.zeros), planes.scales.shape[0], settings.get("sym", bool, True)
        stored = ZeroPoints.of(words, rows, planes.bits)
        points: StoredTensor = stored
        if self._layout(settings) == "gptq":
            if symmetric and self._witness is None:
                self._witness = stored
            readings = _first_formats_zeros(words, rows, planes.bits), stored
            points = _InEitherFormat(stored.name, "U8", stored.shape, readings, lambda: self._is_mislabelled)
        if symmetric:
            return Changed.of(points, "U8", partial(_in_the_middle, planes.zeros, 2 ** (planes.bits - 1)))
        return points

    def _shape_of_codes(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return columns * bits // 32, rows

    def _joined(self, module: str, settings: Settings, planes: Planes) -> StoredTensor:
        codes, scales, _, bits, tile = planes
        keeping_order = {
            "desc_act": not settings.get("desc_act", bool, False),
            "static_groups": settings.get("static_groups", bool, False),
            "group_size": scales.shape[1] == 1,
        }
        in_order_by, groups = next(filter(keeping_order.get, keeping_order), ""), None
        if f"{module}.g_idx" in self.pool or not in_order_by:
            groups = Groups(self.plane(module, "g_idx"), in_order_by)
        return integer_matrix(Transposed.of(codes), scales, self._zero_points(settings, planes), bits, tile, groups)

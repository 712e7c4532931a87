"""GPTQ: a row's codes run down a column of words. With `desc_act`, a group's columns lie anywhere."""

from functools import partial

import numpy as np

from moejax.checkpoints.schemes.grouped import Grouped, Planes
from moejax.checkpoints.schemes.integers import Groups, ZeroPoints, integer_matrix
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Changed, Transposed
from moejax.quant.formats import INTEGER_BITS


def _add_one_to_each(bits: int, words: np.ndarray) -> np.ndarray:
    """With carries, since GPTQModel subtracted from whole words, and a zero point of 0 borrowed from the next."""
    return (words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1))).view(np.int32)


def _first_formats_zeros(words: StoredTensor, rows: int, bits: int) -> StoredTensor:
    """It stores each less one."""
    if 32 % bits:
        return Changed.of(ZeroPoints.of(words, rows, bits), "U8", lambda points: (points + 1) % 2**bits)
    return ZeroPoints.of(Changed.of(words, "I32", partial(_add_one_to_each, bits)), rows, bits)


def _in_the_middle(plane: StoredTensor, middle: int, points: np.ndarray) -> np.ndarray:
    """This catches a file that is labelled with the wrong format, in which all are off by one."""
    if (wrong := points[points != middle]).size:
        raise plane.error(f"holds the zero point {wrong[0]}, where sym and the format in the config give {middle}")
    return points


class GPTQ(Grouped):
    BITS, LAYOUTS = INTEGER_BITS, ("gptq", "gptq_v2")

    def _shape_of_codes(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return columns * bits // 32, rows

    def _joined(self, module: str, settings: Settings, planes: Planes) -> StoredTensor:
        codes, scales, zeros, bits, tile = planes
        read_zeros = _first_formats_zeros if self._layout(settings) == "gptq" else ZeroPoints.of
        keeping_order = {
            "desc_act": not settings.get("desc_act", bool, False),
            "static_groups": settings.get("static_groups", bool, False),
            "group_size": scales.shape[1] == 1,
        }
        in_order_by, groups = next(filter(keeping_order.get, keeping_order), ""), None
        if f"{module}.g_idx" in self.pool or not in_order_by:
            groups = Groups(self.plane(module, "g_idx"), in_order_by)
        points = read_zeros(Transposed.of(zeros), scales.shape[0], bits)
        if settings.get("sym", bool, False):
            points = Changed.of(points, "U8", partial(_in_the_middle, zeros, 2 ** (bits - 1)))
        return integer_matrix(Transposed.of(codes), scales, points, bits, tile, groups)

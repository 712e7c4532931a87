"""The kernels that take NumPy's arrays, outside any XLA program. Other threads run meanwhile."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32, Int32, UInt8, UInt32

from moejax.kernels.native.library import library
from moejax.quant import CPU_TILES, BlockFormat
from moejax.quant.layouts import bit_moves, file_span, tiled_span

_MOST_SPAN_BYTES = 4 * 128  # kMostSpanWords in loops.h


class _Repacking(ctypes.Structure):
    _fields_ = [("moves", ctypes.c_void_p * 4), ("sizes", ctypes.c_int64 * 4)]


class _HostProduct(ctypes.Structure):
    _fields_ = [
        ("operands", ctypes.c_void_p * 3),
        ("values", ctypes.c_void_p * 3),
        ("results", ctypes.c_void_p * 3),
        ("sizes", ctypes.c_int64 * 4),
    ]


def _addresses(*arrays: np.ndarray) -> tuple[ctypes.c_void_p, ...]:
    assert all(array.flags.c_contiguous for array in arrays)
    return tuple(ctypes.c_void_p(array.ctypes.data) for array in arrays)


def repack(
    block_format: BlockFormat,
    data: UInt8[np.ndarray, "*experts rows bytes"],
    tiles: UInt32[np.ndarray, "*experts tiles spans words tile_rows"],
) -> None:
    """`quant.converting.to_layout`, but with nothing to compile and no temporaries. It uses this thread alone."""
    source = file_span(block_format)
    assert source.block_bytes <= _MOST_SPAN_BYTES
    moves = bit_moves(source, tiled_span(block_format, CPU_TILES))
    job = _Repacking(_addresses(*moves), (data.shape[-1], source.block_bytes, *moves.masks.shape))
    sizes = map(ctypes.c_int64, (math.prod(data.shape[:-2]), data.shape[-2]))
    library().moejax_repack(ctypes.byref(job), *_addresses(data, tiles), *sizes)


def multiply(
    operation: str,
    x: Float32[np.ndarray, "tokens *k width"],
    ids: Int32[np.ndarray, "tokens k"],
    descriptions: Int32[np.ndarray, " words"],
    values: Sequence[np.ndarray],
    results: Sequence[Float32[np.ndarray, "tokens k _"]],
) -> None:
    """One of the products in host_calls.cc. It writes only the rows of the assignments that have an expert."""
    sizes: Any = ids.size, x.shape[-1], ids.size * x.shape[-1] // x.size, len(descriptions)
    job = _HostProduct(_addresses(x, ids, descriptions), _addresses(*values), _addresses(*results), sizes)
    getattr(library(), f"moejax_host_{operation}")(ctypes.byref(job))


def combine(
    rows: Float32[np.ndarray, "tokens k width"],
    shares: Float32[np.ndarray, "tokens k"],
    result: Float32[np.ndarray, "tokens width"],
) -> None:
    library().moejax_host_combine(*_addresses(rows, shares, result), *map(ctypes.c_int64, rows.shape))

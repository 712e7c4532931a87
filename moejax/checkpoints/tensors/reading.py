"""Reading a whole tensor as fast as the disk and the cores allow."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.kernels.native.library import thread_count
from moejax.parallel import Shard
from moejax.quant import CPU_TILES, Weight
from moejax.quant.packed import aligned_empty, weight_of

_PIECE_BYTES = 4 << 20  # which are repacked while they are still in the processor's cache
_MOST_TEMPORARY_BYTES = 16 << 20


def new_readers() -> ThreadPoolExecutor:
    """More threads than cores would only contend for Python's lock, but one must work while another waits."""
    np.empty(
        _MOST_TEMPORARY_BYTES, np.uint8
    )  # once glibc has freed a block, it stops mapping smaller ones anew each time
    return ThreadPoolExecutor(min(16, max(2, thread_count())), "moejax-reader")


def read_in_pieces(tensor: StoredTensor, part: Shard | None, readers: Executor, for_cpu: bool) -> Weight:
    """As `tensor.read(part)`, for a matrix or a stack. If it is `for_cpu`, it comes in the CPU's layout."""
    if part and part.axis:
        return tensor.read(part)
    leading, is_stack = part.indices if part else np.arange(tensor.shape[0]), len(tensor.shape) == 3
    shape, layout = (len(leading), *tensor.shape[1:]), CPU_TILES if for_cpu else None
    weight: Any = weight_of(tensor.type_name, shape, layout, aligned_empty)
    (values,) = jax.tree.leaves(weight)
    unit = CPU_TILES.tile_rows if values.ndim == 4 else 1  # of the leading axis, in each entry of the values
    step = max(1, _PIECE_BYTES * tensor.shape[0] // tensor.size // unit)

    def read_piece(first: int) -> None:
        fill = tensor.fill_tiles if for_cpu else tensor.fill_all
        out = values[first : first + step]
        fill(out if for_cpu else out.view(np.uint8), leading[first * unit : (first + step) * unit])

    for _ in readers.map(read_piece, range(0, len(values), step)):
        pass
    extras = {name: tensor.read_extra(name, leading if is_stack else 0) for name in tensor.extras}
    return replace(weight, **extras) if extras else weight

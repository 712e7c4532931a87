"""Reading a whole tensor as fast as the disk and the cores allow."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.parallel import Shard
from moejax.quant import CPU_TILES, Weight
from moejax.quant.packed import aligned_empty, weight_of

READERS = 8  # threads. They also wait for the disk, and for Python's lock while programs are traced
_PIECE_BYTES = 4 << 20  # which are repacked while they are still in the processor's cache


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

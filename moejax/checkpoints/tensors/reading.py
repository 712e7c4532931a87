"""Reading whole tensors as fast as the disk and the cores allow, while the caller does something else."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from moejax.checkpoints.held_files import HeldFile
from moejax.checkpoints.tensors.stored import RawTensor, StoredTensor
from moejax.kernels.native.library import thread_count
from moejax.parallel import Shard
from moejax.quant import CPU_TILES, Weight
from moejax.quant.packed import aligned_empty, weight_of

_MOST_THREADS = 12
_PIECE_BYTES = 4 << 20  # which are repacked while they are still in the processor's cache
_MOST_TEMPORARY_BYTES = 16 << 20


class Reading(NamedTuple):
    pieces: list[Future[None]]
    result: Callable[[], Weight]  # waits for them

    def is_done(self) -> bool:
        return all(piece.done() for piece in self.pieces)


def needs_no_python(tensors: Iterable[StoredTensor]) -> bool:
    """Whether the experts are plain bytes in a file. Joining them from planes holds Python's lock much of the time."""
    return all(isinstance(tensor, RawTensor) for tensor in tensors if len(tensor.shape) == 3)


class Readers:
    """Threads that read these tensors. With `for_cpu`, weights come in the CPU's layout. `direct` is `HeldFile`'s."""

    def __init__(self, tensors: Iterable[StoredTensor], for_cpu: bool, direct: bool = False) -> None:
        self._for_cpu, self._direct = for_cpu, direct
        # Threads wait for the disk, and for Python's lock while programs are traced. But many slow down NumPy.
        count = _MOST_THREADS if needs_no_python(tensors) else min(_MOST_THREADS, thread_count())
        self._threads = ThreadPoolExecutor(count, "moejax-reader")
        np.empty(_MOST_TEMPORARY_BYTES, np.uint8)  # once glibc has freed a block, it stops mapping smaller ones anew

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, tensor: StoredTensor, part: Shard | None = None) -> Reading:
        """Its result is that of `tensor.read(part)`, for a matrix or a stack."""
        if part and part.axis:
            return Reading([], partial(tensor.read, part))
        leading, is_stack = part.indices if part else np.arange(tensor.shape[0]), len(tensor.shape) == 3
        shape, layout = (len(leading), *tensor.shape[1:]), CPU_TILES if self._for_cpu else None
        weight: Any = weight_of(tensor.type_name, shape, layout, aligned_empty)
        (values,) = jax.tree.leaves(weight)
        unit = CPU_TILES.tile_rows if values.ndim == 4 else 1  # of the leading axis, in each entry of the values
        step = max(1, _PIECE_BYTES * tensor.shape[0] // tensor.size // unit)
        # Its files are open from its first piece to its last.
        held = cache(partial(tensor.held_by, cache(partial(HeldFile, direct=self._direct))))

        def read_piece(first: int) -> None:
            out, indices = values[first : first + step], leading[first * unit : (first + step) * unit]
            if self._for_cpu:
                held().fill_tiles(out, indices)
            else:
                held().fill_all(out.view(np.uint8), indices)

        pieces = [self._threads.submit(read_piece, first) for first in range(0, len(values), step)]

        def result() -> Weight:
            for piece in pieces:
                piece.result()
            extras = {name: tensor.read_extra(name, leading if is_stack else 0) for name in tensor.extras}
            return replace(weight, **extras) if extras else weight

        return Reading(pieces, result)

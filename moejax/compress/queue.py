"""The queue of chunks. One thread reads ahead, a little, while the others search and write.

A chunk is a run of rows of one matrix, so it has one row of importance. Rows are searched independently and at one
compiled shape, so neither the chunks' size nor the number of threads can change a byte.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.kernels.native.library import thread_count
from moejax.quant import FORMATS, PackedWeight, Weight, dequantize
from moejax.quant.compensate import Feedback, encode_compensated
from moejax.quant.encode import Encoded, encode
from moejax.quant.packed import FLOAT_TYPES, stored_bytes

CHUNK_WEIGHTS = 1 << 21


class Job(NamedTuple):
    tensor: StoredTensor
    type_name: str
    importance: Float[np.ndarray, "matrices columns"] | None
    write: Callable[[int, np.ndarray], None]  # bytes, from an offset into the packed tensor
    only: int | None = None  # of its matrices
    feedback: Feedback | None = None  # of that one's errors, in place of importance


class Done(NamedTuple):
    """The result of one chunk. Both sums are weighted by importance."""

    job: int
    weights: int
    squared_error: float
    squared_weights: float


def _sum_of_squares(values: Float[np.ndarray, " count"]) -> float:
    return float(np.einsum("i,i", values, values))


def convert(weight: Weight, type_name: str, guide: Float[np.ndarray, " columns"] | Feedback | None = None) -> Encoded:
    """A `guide` that is an array is each column's importance."""
    if isinstance(weight, PackedWeight) and weight.format.name == type_name:
        return Encoded(np.asarray(weight.planes[0]), 0, 0)
    values = np.asarray(dequantize(weight) if isinstance(weight, PackedWeight) else weight)
    if isinstance(guide, Feedback):
        return encode_compensated(values, FORMATS[type_name], guide)
    if type_name in FORMATS:
        return encode(values, FORMATS[type_name], guide)
    with np.errstate(all="ignore"):
        rounded, exact = values.astype(FLOAT_TYPES[type_name], copy=False), np.asarray(values, np.float32).ravel()
        squared_error = 0.0 if rounded is values else _sum_of_squares(rounded.ravel() - exact)
        return Encoded(rounded.view(np.uint8), squared_error, _sum_of_squares(exact))


def _work(index: int, job: Job, matrix: int, rows: range, weight: Weight) -> Done:
    shape = job.tensor.shape
    data, *sums = convert(weight, job.type_name, job.feedback if job.importance is None else job.importance[matrix])
    if not np.isfinite(sums).all():
        expert = f"expert {matrix}, " if len(shape) == 3 else ""
        where = f"{expert}rows {rows.start} to {rows.stop - 1}"
        raise job.tensor.error(f"has NaN or infinite weights, or ones too large for {job.type_name} ({where})")
    first_row = matrix * shape[-2] + rows.start if len(shape) == 3 else rows.start
    job.write(first_row * stored_bytes(job.type_name, shape[-1:]), data)
    return Done(index, len(rows) * shape[-1], *sums)


def read_in_runs(tensor: StoredTensor, only: int | None = None) -> Iterator[tuple[int, range, Any]]:
    """Reads a tensor in chunks of rows, and yields each one's matrix index, rows and weights."""
    matrices, rows, columns = (1, 1, *tensor.shape)[-3:]
    step = max(1, CHUNK_WEIGHTS // columns)
    for matrix in range(matrices) if only is None else [only]:
        for first in range(0, rows, step):
            run = range(first, min(first + step, rows))
            yield matrix, run, tensor.read_rows(matrix, run)


def _chunks(jobs: Iterable[Job]) -> Iterator[tuple[Any, ...]]:
    for index, job in enumerate(jobs):
        yield from ((index, job, *run) for run in read_in_runs(job.tensor, job.only))


def run_queue(jobs: Iterable[Job], threads: int | None = None, searched: Iterable[str] = ()) -> Iterator[Done]:
    """Runs the jobs in order, taking each only when it is reached. Closing the iterator stops the work.

    The searches for the types in `searched` are compiled side by side at the start, and not each at its first job.
    """
    threads = threads or 2 * thread_count()  # a spare for each core, while one waits for the GIL
    pool, waiting = ThreadPoolExecutor(threads, "moejax-quantize"), deque[Future[Done]]()
    try:
        for name in dict.fromkeys(searched):
            pool.submit(convert, np.zeros((1, 256), np.float32), name)  # type: ignore[arg-type]
        for chunk in _chunks(jobs):
            waiting.append(pool.submit(_work, *chunk))
            if len(waiting) > 4 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

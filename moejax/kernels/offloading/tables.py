"""Rows of a table, which may be on the device or still in its file."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from moejax.kernels.dispatch import Target
from moejax.kernels.offloading.products import call_host
from moejax.quant import FORMATS, PackedWeight, Weight, dequantize
from moejax.quant.converting import take_rows
from moejax.quant.packed import FLOAT_TYPES, DiskTable, stored_bytes


def _from_disk(target: Target, table: DiskTable, rows: Int32[Array, " count"]) -> Float32[Array, "count columns"]:
    """The host only reads. Rows are unpacked on the device."""

    def fill(results: Sequence[np.ndarray], rows: np.ndarray) -> None:
        results[0].view(np.uint8)[:] = table.source.read(rows)

    if table.type_name in FLOAT_TYPES:
        shape, dtype = (len(rows), table.shape[1]), FLOAT_TYPES[table.type_name]
        # As integers, which every kind of buffer can hold.
        (bits,) = call_host(target, fill, [shape], rows, dtype=np.dtype(f"u{dtype.itemsize}"))
        return bits.view(dtype).astype(jnp.float32)
    shape = len(rows), stored_bytes(table.type_name, table.shape[1:])
    planes = tuple(call_host(target, fill, [shape], rows, dtype=np.uint8))
    return dequantize(PackedWeight(planes, FORMATS[table.type_name], len(rows), table.shape[1]))


def look_up(
    target: Target, rows: Int32[Array, "*tokens heads"], table: Weight | DiskTable
) -> Float32[Array, "*tokens heads_times_columns"]:
    found = _from_disk(target, table, rows.ravel()) if isinstance(table, DiskTable) else take_rows(table, rows.ravel())
    return found.reshape(*rows.shape[:-1], -1)

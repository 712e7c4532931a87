"""The table of n-grams, which is too large to load. It stays in its files, and a step reads the rows that it needs."""

import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt8

from moejax.checkpoints.held_files import HeldFile
from moejax.checkpoints.tensors.stored import StoredTensor, TensorPool
from moejax.checkpoints.tensors.views import Changed, View
from moejax.quant.packed import FLOAT_TYPES, DiskTable
from moejax.roles import Shape


@dataclass(frozen=True)
class _Shards(View):
    """Each source's rows follow those of the one before."""

    edges: tuple[int, ...]

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        for shard, (first, end) in zip(self.sources, pairwise(self.edges), strict=True):
            if (start := max(first, row)) < (stop := min(end, row + len(out))):
                shard.fill(out[start - row : stop - row], 0, start - first, byte)

    def pick_rows(self, rows: Int[np.ndarray, " count"]) -> UInt8[np.ndarray, "count bytes"]:
        picked, homes = np.empty((len(rows), self.row_bytes), np.uint8), np.searchsorted(self.edges, rows, "right") - 1
        for home in np.unique(homes).tolist():
            picked[homes == home] = self.sources[home].pick_rows(rows[homes == home] - self.edges[home])
        return picked


def _scaled(codes: StoredTensor, multiplier: StoredTensor) -> StoredTensor:
    scale = multiplier.window(0, range(1), range(1)).astype(np.float32)
    return Changed.of(codes, "BF16", lambda rows: (rows.astype(np.float32) * scale).astype(jnp.bfloat16))


def gguf_table(pool: TensorPool, name: str, shape: Shape) -> StoredTensor:
    """Finds the table in a GGUF file. It may have spare rows after the last head's, and may be FP8 with one scale."""
    table, scale = pool.take(name), name.removesuffix("weight") + "scale"
    if table.shape[1:] == shape[1:] and table.shape[0] > shape[0]:
        table = replace(table, shape=shape)
    is_scaled = table.type_name == "F8_E4M3" and scale in pool
    return _scaled(table, pool.take_multipliers(scale, shape)) if is_scaled else table


def published_table(pool: TensorPool, name: str, shape: Shape) -> StoredTensor:
    """Finds the table in safetensors files. It may be in shards, and may be FP8 with one scale."""
    module = name.removesuffix(".weight")
    count = sum(bool(re.fullmatch(rf"{re.escape(module)}\.shard_\d+\.weight", each)) for each in pool)
    shards = [pool.take(f"{module}.shard_{number}.weight") for number in range(count)] or [pool.take(name)]
    kind = shards[0].type_name
    for shard in shards:
        if shard.shape[1:] != shape[1:] or shard.type_name != kind or kind not in (*FLOAT_TYPES, "F8_E4M3"):
            raise shard.error(f"is {shard.type_name} of shape {shard.shape}, where rows of {shape[1]} floats belong")
    edges = tuple(accumulate((shard.shape[0] for shard in shards), initial=0))
    table = _Shards(name, kind, (min(edges[-1], shape[0]), shape[1]), tuple(shards), edges)
    return table if kind in FLOAT_TYPES else _scaled(table, pool.take_multipliers(f"{module}.weight_scale", shape))


class TableSource:
    def __init__(self, tensor: StoredTensor) -> None:
        self.tensor = tensor.held_by(cache(HeldFile))

    def __deepcopy__(self, memo: dict[int, object]) -> "TableSource":
        return self  # copies of a model read the same files

    def read(self, rows: Int[np.ndarray, " count"]) -> UInt8[np.ndarray, "count bytes"]:
        """Reads each row once, however often it is asked for."""
        distinct, places = np.unique(rows, return_inverse=True)
        return self.tensor.pick_rows(distinct.astype(np.int64))[places]


def left_on_disk(tensor: StoredTensor) -> DiskTable:
    return DiskTable(TableSource(tensor), tensor.type_name, tensor.shape)

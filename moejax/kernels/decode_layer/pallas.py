"""Twelve launches. Each kernel writes just what the next one reads, since any slice or padding would be another."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues
from moejax.kernels.decode_layer import LayerSettings, Places
from moejax.kernels.dispatch import Target
from moejax.kernels.experts import pallas as experts
from moejax.kernels.matmul import pallas as matmul
from moejax.kernels.tiles import plan_tiles
from moejax.quant import PackedWeight
from moejax.quant.packed import extras_of

_MOST_ROWS = 32  # past this the experts take nearly all the time
_MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


def decline(target: Target, x: Array, weights: Mapping[str, Any], cache: KeysAndValues, *_: object) -> str | None:
    line, (capacity, head) = target.pallas.LINE, cache.keys.shape[2:]
    if len(x) > _MOST_ROWS or head != line or x.shape[1] % line or capacity % CACHE_BLOCK:
        return f"it takes up to {_MOST_ROWS} rows, heads of {line}, and a hidden size that they divide"
    packed = {role: weight for role, weight in weights.items() if isinstance(weight, PackedWeight)}
    if _MATRICES - packed.keys() or any(map(extras_of, packed.values())):
        return "it takes packed weights, with no scale for each matrix and no reordered columns"
    return target.pallas.unsupported([weights[role] for role in _MATRICES])


def run(
    target: Target, x: Array, weights: Mapping[str, Any], cache: KeysAndValues, places: Places, settings: LayerSettings
) -> tuple[Array, KeysAndValues]:
    gpu, (query, key, value, output, *feed_forward) = target.pallas, (weights[role] for role in _MATRICES)
    tiles, tiling = plan_tiles(target, len(x), None, [query])
    room, group = tiles.assignments.size, query.shape[0] // key.shape[0]

    def times(rows: Array, *matrices: Any) -> list[Array]:
        parts = gpu.partial_products(target, tiling, tiles.permute(rows), tiles, matrices)
        return [part.reshape(len(part), room, -1) for part in parts]

    *_, inputs = gpu.add_and_norm(target, x, None, weights["mixer_norm"], room, settings)
    norms = weights.get("query_norm"), weights.get("key_norm")
    queries, cache = gpu.prepare_heads(target, times(inputs, query, key, value), norms, cache, places, settings)
    parts = gpu.attend_in_parts(target, queries, cache, places.starts, places.stops, places.slots, group)
    (mixed,) = times(gpu.merge_parts(target, *parts, group, room).reshape(room, -1), output)
    x, exact, inputs = gpu.add_and_norm(target, x, mixed, weights["feed_forward_norm"], room, settings)
    (logits,) = matmul.run(target, exact, (weights["router"],), None)
    choice = gpu.choose(target, logits, places.limits, settings)
    return x + settings.residual_scale * experts.run(target, inputs, tuple(feed_forward), choice), cache

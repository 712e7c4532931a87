"""One weight as a whole, and as the shards that devices hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from moejax.parallel.mesh import EXPERT
from moejax.parallel.rules import COLUMNS
from moejax.quant import AdaptedWeight, AnyWeight, LowRank, PackedWeight, Weight


def factor_axes(ndim: int, axis: int | None) -> tuple[int | None, int | None]:
    """How an update's `a` and `b` are split, if its weight is split along this axis."""
    if ndim == 3:
        return axis, axis
    return (axis, None) if axis == COLUMNS else (None, axis)


def split_along(axis: int | None) -> P:
    return P() if axis is None else P(*[None] * axis, EXPERT)


def is_replicated_extra(weight: Weight, leaf: Array) -> bool:
    return weight.ndim == 2 and leaf.ndim < 2


def specs_of(weight: AnyWeight, axis: int | None) -> Any:
    """In every layout a plane's axes begin as the weight's do. A single matrix's extras are replicated."""
    if isinstance(weight, AdaptedWeight):
        a, b = map(specs_of, (weight.update.a, weight.update.b), factor_axes(weight.ndim, axis))
        return AdaptedWeight(specs_of(weight.base, axis), LowRank(a, b, weight.update.scale))
    return jax.tree.map(lambda plane: P() if is_replicated_extra(weight, plane) else split_along(axis), weight)


def resized(weight: AnyWeight, axis: int | None, times: int = 1, over: int = 1) -> Any:
    """Brings a packed matrix's stated size in line with planes that have been joined or cut."""
    if isinstance(weight, AdaptedWeight):
        return replace(weight, base=resized(weight.base, axis, times, over))
    if axis is None or not isinstance(weight, PackedWeight) or weight.ndim == 3:
        return weight
    size = weight.shape[axis] * times // over
    return replace(weight, columns=size) if axis else replace(weight, rows=size)


def join(mesh: Mesh, axis: int | None, shards: Sequence[Weight]) -> Weight:
    """From a shard on each of this process's devices."""
    devices = mesh.shape[EXPERT]

    def join_plane(spec: P, *planes: Array) -> Array:
        shape = tuple(size * (devices if spec and index == axis else 1) for index, size in enumerate(planes[0].shape))
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), planes)

    return resized(jax.tree.map(join_plane, specs_of(shards[0], axis), *shards), axis, times=devices)


def shard_on(device: Any, weight: Weight, axis: int | None, devices: int) -> Weight:
    def own(plane: Array) -> Array:
        return next(shard.data for shard in plane.addressable_shards if shard.device == device)

    return resized(jax.tree.map(own, weight), axis, over=devices)

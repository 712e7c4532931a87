"""How a mesh holds weights and other arrays: the half of `Partition` that runs no layer."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from moejax.errors import MoejaxError
from moejax.kernels.memory import require_memory
from moejax.parallel.job import from_any_process, from_first_process, run_watched, watched
from moejax.parallel.mesh import DATA, EXPERT
from moejax.parallel.partition import ExpertMap, Partition, WeightsByRole
from moejax.parallel.rules import COLUMNS, Shard, WeightSpec, data_axis
from moejax.quant import AdaptedWeight, AnyWeight, LowRank, PackedWeight, Weight
from moejax.quant.converting import as_in_file, dequantize_by_expert
from moejax.quant.packed import extras_of, in_matrix_order

# One weight as a whole, and as the shards that devices hold.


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
    """The `PartitionSpec` of each of a weight's arrays.

    In every layout, a plane's leading axes follow the weight's. The extras of a single matrix are replicated.
    """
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
    """Assembles a global weight from one shard on each of this process's devices."""
    devices = mesh.shape[EXPERT]

    def join_plane(spec: P, *planes: Array) -> Array:
        shape = tuple(size * (devices if spec and index == axis else 1) for index, size in enumerate(planes[0].shape))
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), planes)

    return resized(jax.tree.map(join_plane, specs_of(shards[0], axis), *shards), axis, times=devices)


def shard_on(device: Any, weight: Weight, axis: int | None, devices: int) -> Weight:
    def own(plane: Array) -> Array:
        return next(shard.data for shard in plane.addressable_shards if shard.device == device)

    return resized(jax.tree.map(own, weight), axis, over=devices)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _in_order(plane: Array, expert_map: Array | None, axis: int, size: int, sharding: Sharding) -> Array:
    wanted = lax.slice_in_dim(plane, 0, size, axis=axis) if expert_map is None else plane[expert_map]
    return lax.with_sharding_constraint(wanted, sharding)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _spread(values: Array, expert_map: Array | None, axis: int, size: int, sharding: Sharding) -> Array:
    """The inverse of `_in_order`. Spare places are zeros."""
    padded = jnp.pad(values, [(0, size - length if index == axis else 0) for index, length in enumerate(values.shape)])
    placed = padded if expert_map is None else jnp.zeros_like(padded).at[expert_map].set(values, unique_indices=True)
    return lax.with_sharding_constraint(placed, sharding)


@partial(jax.jit, static_argnums=2)
def _picked(stack: Array, places: Array, sharding: Sharding) -> Array:
    picked = stack.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.with_sharding_constraint(picked, sharding)


@dataclass(frozen=True, kw_only=True)
class MeshPlacement(Partition):
    mesh: Mesh
    has_placement: bool = False  # without one, each device holds a run of experts

    @property
    def data_size(self) -> int:
        return self.mesh.shape[DATA]

    @property
    def replicated(self) -> Sharding:
        return NamedSharding(self.mesh, P())

    def _holds(self, array: Any) -> bool:
        sharding = getattr(array, "sharding", None)
        return isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh

    def sharding_of(self, array: Any) -> Sharding:
        return array.sharding if self._holds(array) else self.replicated

    def training_sharding(self, array: Any) -> Sharding:
        held: Any = self.sharding_of(array)
        if array is None or self._without_data(array):  # a model may still be split from its last training
            return held
        if (axis := data_axis(held.shard_shape(array.shape), self.data_size)) is None:
            return held
        axes = [*held.spec, *[None] * (array.ndim - len(held.spec))]
        axes[axis] = (axes[axis], DATA) if axes[axis] else DATA
        return NamedSharding(self.mesh, P(*axes))

    def _without_data(self, array: Any) -> Sharding | None:
        """The array's sharding once it is gathered over `data`, or None if it is not split over `data`."""
        axes = [jax.tree.leaves(each) for each in array.sharding.spec] if self._holds(array) else []
        if not any(DATA in each for each in axes):
            return None
        return NamedSharding(self.mesh, split_along(next((at for at, each in enumerate(axes) if EXPERT in each), None)))

    def gathered(self, arrays: Any) -> Any:
        leaves, structure = jax.tree.flatten(arrays)
        wanted = {at: sharding for at, leaf in enumerate(leaves) if (sharding := self._without_data(leaf))}
        if not wanted:
            return arrays
        size = sum(math.prod(each.shard_shape(leaves[at].shape)) * leaves[at].itemsize for at, each in wanted.items())
        shortage = None
        try:
            self.require_memory(size, "a whole copy of what is trained", "it stays split, so generating will be slow")
        except MoejaxError as error:
            shortage = str(error)
        if shortage := from_any_process(shortage) if self.spans_processes else shortage:
            warnings.warn(shortage, stacklevel=1)
            return arrays
        for at, sharding in wanted.items():
            leaves[at] = run_watched(jax.device_put, leaves[at], sharding)
        return jax.tree.unflatten(structure, leaves)

    def by_rows(self, array: Array) -> Array:
        is_even = array.ndim and len(array) % self.data_size == 0
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, P(DATA) if is_even else P()))

    def _unless_in_order(self, spec: WeightSpec, expert_map: ExpertMap) -> ExpertMap:
        """The map, or None if it is the identity. Its values are not read, so it may be traced."""
        return expert_map if self.has_placement or spec.shape[0] % self.splits.devices else None

    def _evenly(self, shape: Sequence[int], axis: int | None) -> Sharding:
        """A sharding over `expert`: along this axis if it divides evenly, or else along the first that does."""
        even = [index for index, size in enumerate(shape) if size % self.splits.devices == 0]
        return NamedSharding(self.mesh, split_along(axis if axis is None or axis in even else next(iter(even), None)))

    def replicate(self, arrays: Any) -> Any:
        def everywhere(array: Any) -> Array:
            if isinstance(array, jax.core.Tracer) or self._holds(array):
                return jax.device_put(array, self.replicated)
            return jax.make_array_from_callback(array.shape, self.replicated, array.__getitem__)

        return jax.tree.map(everywhere, arrays)

    @watched()
    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array if array.is_fully_addressable else process_allgather(array, tiled=True))

    def random_seed(self) -> int:
        return int.from_bytes(from_first_process(super().random_seed().to_bytes(8)))

    def require_memory(self, each: int, what: str, advice: str) -> None:
        devices = self.mesh.local_devices
        if self.device.platform == "cpu":  # virtual devices share the host's memory
            each, devices = each * len(devices), devices[:1]
        for device in devices:
            require_memory(device, each, f"on a mesh of {self.mesh.size} devices, {what}", advice)

    def place(self, spec: WeightSpec, read: Callable[[Shard | None], Weight], expert_map: ExpertMap) -> Weight:
        parts = self.splits.parts(spec, None if expert_map is None else np.asarray(expert_map))
        shards, local = [], set(self.mesh.local_devices)
        for part, holders in zip(parts, self.mesh.devices.T, strict=True) if parts else [(None, local)]:
            if devices := [device for device in holders if device in local]:
                shard = self.kernels.place(read(part), devices[0])
                shards += [jax.device_put(shard, device) for device in devices]
        return join(self.mesh, parts[0].axis if parts else None, shards)

    def unplace(self, spec: WeightSpec, weight: Weight, expert_map: ExpertMap) -> Weight:
        axis, count = self.splits.axis(spec.role, weight.ndim), self.splits.devices
        if isinstance(weight, PackedWeight):
            shards = {d: as_in_file(shard_on(d, weight, axis, count)) for d in self.mesh.local_devices}
            weight = join(self.mesh, axis, [jax.device_put(shard, device) for device, shard in shards.items()])
        expert_map = self._unless_in_order(spec, expert_map)
        if axis is None or (expert_map is None and weight.shape == spec.shape):
            return weight

        def in_order(plane: Array) -> Array:
            if is_replicated_extra(weight, plane):
                return plane
            shape = (spec.shape[0], *plane.shape[1:])
            sharding = self.sharding_of(plane) if shape == plane.shape else self._evenly(shape, 0)
            return run_watched(_in_order, plane, expert_map, 0, shape[0], sharding)

        weight = jax.tree.map(in_order, weight)
        return replace(weight, rows=spec.shape[-2]) if isinstance(weight, PackedWeight) else weight

    def _axis(self, spec: WeightSpec, factor: str) -> int | None:
        axis = self.splits.axis(spec.role, len(spec.shape))
        return factor_axes(len(spec.shape), axis)["ab".index(factor)] if factor else axis

    def arrange(self, spec: WeightSpec, values: Array, expert_map: ExpertMap, factor: str = "") -> Array:
        if (axis := self._axis(spec, factor)) is None:
            return self.replicate(values)
        values = values if isinstance(values, jax.core.Tracer) or self._holds(values) else self.replicate(values)
        size = self.splits.devices * self.splits.share(spec)[axis]
        sharding = NamedSharding(self.mesh, specs_of(values, axis))
        with watched():
            return _spread(values, self._unless_in_order(spec, expert_map), axis, size, sharding)

    def decoded(self, spec: WeightSpec, weight: Weight, expert_map: ExpertMap, factor: str = "") -> Array:
        with watched():
            return self._decoded(spec, weight, self._unless_in_order(spec, expert_map), self._axis(spec, factor))

    @partial(jax.jit, static_argnums=(0, 1, 4))
    def _decoded(self, spec: WeightSpec, weight: Any, expert_map: Any, axis: int | None) -> Array:
        if weight.ndim == 2 and (order := extras_of(weight).get("column_order")) is not None:  # it spans the devices
            return in_matrix_order(self._decoded(spec, replace(weight, column_order=None), expert_map, axis), order)
        if isinstance(weight, PackedWeight):
            split = split_along(axis)
            weight = self._on_devices(lambda own: dequantize_by_expert(own[spec.role]), split, {spec.role: weight})
        size = len(weight) if axis is None else spec.shape[axis]
        sharding = self._evenly([size if index == axis else each for index, each in enumerate(weight.shape)], axis)
        return _in_order(weight.astype(jnp.float32), expert_map, axis or 0, size, sharding)

    def take_experts(self, stack: Array, places: np.ndarray) -> Array:
        sharding = NamedSharding(self.mesh, P(EXPERT))
        if not stack.size:
            return jnp.zeros((len(places), *stack.shape[1:]), stack.dtype, device=sharding)
        return run_watched(_picked, stack, places, sharding)

    def _on_devices(
        self, function: Callable[..., Any], result: Any, weights: WeightsByRole, *operands: tuple[Any, P]
    ) -> Any:
        """Runs `function` under `shard_map`. It gets a device's weights, and then its share of each operand."""
        axes = {role: self.splits.axis(role, weight.ndim) for role, weight in weights.items()}

        def local(shards: WeightsByRole, *arrays: Any) -> Any:
            # Codebook formats have an empty plane, and XLA crashes if such an operand is sharded and used.
            shards = jax.tree.map(lambda plane: plane if plane.size else jnp.zeros(plane.shape, plane.dtype), shards)
            return function({r: resized(shards[r], axes[r], over=self.splits.devices) for r in axes}, *arrays)

        specs = {role: specs_of(weights[role], axis) for role, axis in axes.items()}, *(spec for _, spec in operands)
        # With check_vma, the result of a kernel loses its varying axes, and its gradient goes silently wrong.
        mapped = jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False)
        return mapped(dict(weights), *(array for array, _ in operands))

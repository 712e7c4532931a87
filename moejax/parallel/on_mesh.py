"""The operations of `Partition` on a mesh. Each wraps its one-device form in `shard_map`.

Activations are [batch, tokens, ...]. Sequences are split over `data` if they divide. Between operations a long
sequence's tokens are split over `expert`, and a short one's are on every device.
"""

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

from moejax.kernels import NO_EXPERT, ExpertChoice, KeysAndValues
from moejax.kernels.chunks import pad_to
from moejax.kernels.memory import require_memory
from moejax.parallel import exchange
from moejax.parallel.job import from_first_process
from moejax.parallel.mesh import DATA, EXPERT
from moejax.parallel.partition import Partition, Slots, Weights
from moejax.parallel.rules import COLUMNS, FEWEST_TOKENS_TO_EXCHANGE, Part, WeightSpec, sequences_per_device
from moejax.parallel.shards import factor_axes, join, resized, shard_on, specs_of
from moejax.parallel.watchdog import run_watched, watched
from moejax.quant import AnyWeight, PackedWeight, Weight
from moejax.quant.packed import as_in_file, dequantize_by_expert


@partial(jax.jit, static_argnums=(2, 3, 4))
def _in_order(plane: Array, slots: Array | None, axis: int, size: int, sharding: Sharding) -> Array:
    wanted = lax.slice_in_dim(plane, 0, size, axis=axis) if slots is None else plane[slots]
    return lax.with_sharding_constraint(wanted, sharding)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _spread(values: Array, slots: Array | None, axis: int, size: int, sharding: Sharding) -> Array:
    """The inverse of `_in_order`. Spare places are zeros."""
    padded = jnp.pad(values, [(0, (size - length) * (index == axis)) for index, length in enumerate(values.shape)])
    placed = padded if slots is None else jnp.zeros_like(padded).at[slots].set(values, unique_indices=True)
    return lax.with_sharding_constraint(placed, sharding)


@partial(jax.jit, static_argnums=2)
def _picked(stack: Array, places: Array, sharding: Sharding) -> Array:
    picked = stack.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.with_sharding_constraint(picked, sharding)


def _in_slots(ids: Array, slots: Slots) -> Array:
    return jnp.where(ids == NO_EXPERT, NO_EXPERT, jnp.asarray(slots)[ids])


@dataclass(frozen=True, kw_only=True)
class MeshPartition(Partition):
    mesh: Mesh

    @property
    def replicated(self) -> Sharding:
        return NamedSharding(self.mesh, P())

    def own_sequences(self, batch: int) -> int:
        return sequences_per_device(batch, self.mesh.shape[DATA])

    def cache_sharding(self, batch: int) -> Sharding:
        return NamedSharding(self.mesh, self._cache_spec(batch))

    def hidden_sharding(self, batch: int, tokens: int) -> Sharding:
        return NamedSharding(self.mesh, self._spec((batch, tokens), spread=True))

    def _holds(self, array: Any) -> bool:
        sharding = getattr(array, "sharding", None)
        return isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh

    def sharding_of(self, array: Any) -> Sharding:
        return array.sharding if self._holds(array) else self.replicated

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

    def place(self, spec: WeightSpec, read: Callable[[Part | None], Weight], slots: Slots) -> Weight:
        parts = self.splits.parts(spec, None if slots is None else np.asarray(slots))
        shards, local = [], set(self.mesh.local_devices)
        for part, holders in zip(parts, self.mesh.devices.T, strict=True) if parts else [(None, local)]:
            if devices := [device for device in holders if device in local]:
                shard = self.kernels.place(read(part), devices[0])
                shards += [jax.device_put(shard, device) for device in devices]
        return join(self.mesh, parts[0].axis if parts else None, shards)

    def unplace(self, spec: WeightSpec, weight: Weight, slots: Slots) -> Weight:
        axis, count = self.splits.axis(spec.role, weight.ndim), self.splits.devices
        if isinstance(weight, PackedWeight):
            shards = {d: as_in_file(shard_on(d, weight, axis, count)) for d in self.mesh.local_devices}
            weight = join(self.mesh, axis, [jax.device_put(shard, device) for device, shard in shards.items()])
        if slots is not None and np.array_equal(slots, np.arange(spec.shape[0])):
            slots = None
        if axis is None or (slots is None and weight.shape == spec.shape):
            return weight

        def in_order(plane: Array) -> Array:
            shape = (spec.shape[0], *plane.shape[1:])
            even = next(([None] * index + [EXPERT] for index, size in enumerate(shape) if size % count == 0), [])
            sharding = NamedSharding(self.mesh, P(*even))
            return run_watched(_in_order, plane, slots, 0, shape[0], sharding) if plane.ndim else plane

        weight = jax.tree.map(in_order, weight)
        return replace(weight, rows=spec.shape[-2]) if isinstance(weight, PackedWeight) else weight

    def _axis(self, spec: WeightSpec, factor: str) -> int | None:
        axis = self.splits.axis(spec.role, len(spec.shape))
        return factor_axes(len(spec.shape), axis)["ab".index(factor)] if factor else axis

    def arrange(self, spec: WeightSpec, values: Array, slots: Slots, factor: str = "") -> Array:
        if (axis := self._axis(spec, factor)) is None:
            return self.replicate(values)
        values = values if isinstance(values, jax.core.Tracer) or self._holds(values) else self.replicate(values)
        size, sharding = (
            self.splits.devices * self.splits.share(spec)[axis],
            NamedSharding(self.mesh, specs_of(values, axis)),
        )
        with watched():
            return _spread(values, slots, axis, size, sharding)

    def decoded(self, spec: WeightSpec, weight: Weight, slots: Slots, factor: str = "") -> Array:
        with watched():
            return self._decoded(spec, weight, slots, self._axis(spec, factor))

    @partial(jax.jit, static_argnums=(0, 1, 4))
    def _decoded(self, spec: WeightSpec, weight: Any, slots: Any, axis: int | None) -> Array:
        if isinstance(weight, PackedWeight):
            split = P() if axis is None else P(*[None] * axis, EXPERT)
            weight = self._on_devices(lambda own: dequantize_by_expert(own[spec.role]), split, {spec.role: weight})
        return _in_order(
            weight.astype(jnp.float32),
            slots,
            axis or 0,
            len(weight) if axis is None else spec.shape[axis],
            self.replicated,
        )

    def pick_experts(self, stack: Array, places: np.ndarray) -> Array:
        sharding = NamedSharding(self.mesh, P(EXPERT))
        if not stack.size:
            return jnp.zeros((len(places), *stack.shape[1:]), stack.dtype, device=sharding)
        return run_watched(_picked, stack, places, sharding)

    def _batch_axis(self, batch: int) -> str | None:
        return DATA if self.own_sequences(batch) < batch else None

    def _cache_spec(self, batch: int) -> P:
        return P(self._batch_axis(batch), EXPERT if self.splits.heads else None)

    def _spec(self, tokens: tuple[int, ...], last: str | None = None, spread: bool = False) -> P:
        """For activations with these leading axes. With `spread`, as they lie between operations."""
        if len(tokens) != 2:
            return P(*[None] * len(tokens), last)
        long = tokens[1] >= FEWEST_TOKENS_TO_EXCHANGE and tokens[1] % self.splits.devices == 0
        return P(self._batch_axis(tokens[0]), EXPERT if spread and long else None, last)

    def _total(self, partial_sums: Array, spec: P) -> Array:
        if spec[1:2] == (EXPERT,):
            return lax.psum_scatter(partial_sums, EXPERT, scatter_dimension=1, tiled=True)
        return lax.psum(partial_sums, EXPERT)

    def _on_devices(self, function: Callable[..., Any], result: Any, weights: Weights, *operands: tuple[Any, P]) -> Any:
        """`function` gets a device's weights, and then its share of each operand."""
        axes = {role: self.splits.axis(role, weight.ndim) for role, weight in weights.items()}

        def local(shards: Weights, *arrays: Any) -> Any:
            # Codebook formats have an empty plane, and XLA crashes if such an operand is sharded and used.
            shards = jax.tree.map(lambda plane: plane if plane.size else jnp.zeros(plane.shape, plane.dtype), shards)
            return function({r: resized(shards[r], axes[r], over=self.splits.devices) for r in axes}, *arrays)

        specs = {role: specs_of(weights[role], axis) for role, axis in axes.items()}, *(spec for _, spec in operands)
        # With check_vma, the result of a kernel loses its varying axes, and its gradient goes silently wrong.
        mapped = jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False)
        return mapped(dict(weights), *(array for array, _ in operands))

    @partial(jax.jit, static_argnums=0)
    def embed(self, table: AnyWeight, ids: Array) -> Array:
        split = "embedding" in self.splits.roles
        result = self._spec(ids.shape, spread=split)

        def look_up(weights: Weights, ids: Array) -> Array:
            shard, size = weights["embedding"], weights["embedding"].shape[0]
            rows = Partition.embed(self, shard, ids % size)
            own = ids // size == lax.axis_index(EXPERT)
            return self._total(jnp.where(own[..., None], rows, 0), result) if split else rows

        return self._on_devices(look_up, result, {"embedding": table}, (ids, P(*self._spec(ids.shape)[:-1])))

    @partial(jax.jit, static_argnums=0)
    def project(self, x: Array, weights: Weights) -> dict[str, Array]:
        tokens, split = x.shape[:-1], self.splits.roles
        spread = self._spec(tokens, spread=True)
        if not split & set(weights):
            return self._on_devices(lambda w, x: Partition.project(self, x, w), spread, weights, (x, spread))
        if any(self.splits.axis(role, 2) == COLUMNS for role in weights):

            def summed(shards: Weights, x: Array) -> Any:
                return jax.tree.map(lambda part: self._total(part, spread), Partition.project(self, x, shards))

            return self._on_devices(summed, spread, weights, (x, self._spec(tokens, EXPERT)))
        results = {role: self._spec(tokens, EXPERT if role in split else None) for role in weights}
        return self._on_devices(
            lambda w, x: Partition.project(self, self._gather(x, spread), w), results, weights, (x, spread)
        )

    def _gather(self, x: Array, spec: P) -> Array:
        return lax.all_gather(x, EXPERT, axis=1, tiled=True) if spec[1:2] == (EXPERT,) else x

    def per_token(self, function: Callable[..., Any], rows: Sequence[Any], shared: Sequence[Any]) -> Any:
        spread = self._spec(rows[0].shape[:-1], spread=True)
        return self._on_devices(lambda _, own, all_: function(*own, *all_), spread, {}, (rows, spread), (shared, P()))

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        cache: KeysAndValues,
        starts: Array,
        stops: Array,
        scale: float,
        cache_slots: Array | None = None,
        firsts: Array | None = None,
    ) -> tuple[Array, KeysAndValues]:
        cached = batch, heads = self._cache_spec(len(cache.keys))
        # A row's slot may be anywhere along `data`, so all see every row, and attend for those that they hold.
        scattered = cache_slots is not None and batch is not None
        batch = None if scattered else batch
        fresh, copies = P(batch, None, heads), self.splits.cached_heads(keys.shape[2]) // keys.shape[2]

        def attend(_: Weights, queries: Array, new: tuple[Array, Array], cache: KeysAndValues, edges: Any) -> Any:
            if copies > 1:
                new = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, lax.axis_index(EXPERT) // copies, 2), new)
            starts, stops, slots, firsts = edges
            if scattered:
                holder, slots = jnp.divmod(slots, len(cache.keys))
                stops = jnp.where(holder == lax.axis_index(DATA), stops, starts)
            mixed, cache = Partition.attend(self, queries, *new, cache, starts, stops, scale, slots, firsts)
            return lax.psum(mixed, DATA) if scattered else mixed, cache

        new = (keys, values), P(batch) if copies > 1 else fresh
        operands = (queries, fresh), new, (cache, cached), ((starts, stops, cache_slots, firsts), P(batch))
        return self._on_devices(attend, (fresh, cached), {}, *operands)

    def project_by_expert(self, x: Array, weights: Weights, ids: Array, slots: Slots) -> dict[str, Array]:
        whole = P(self._batch_axis(len(x)))

        def local(shards: Weights, x: Array, places: Array) -> dict[str, Array]:
            own = exchange.own_slots(places, next(iter(shards.values())).shape[0])
            return lax.psum(Partition.project_by_expert(self, x, shards, own, None), EXPERT)

        return self._on_devices(local, whole, weights, (x, whole), (_in_slots(ids, slots), whole))

    def feed_forward(self, x: Array, weights: Weights, choice: ExpertChoice | None, slots: Slots = None) -> Array:
        if choice is not None:
            return self._experts(x, weights, choice._replace(ids=_in_slots(choice.ids, slots)))
        spread = self._spec(x.shape[:-1], spread=True)

        def dense(shards: Weights, x: Array) -> Array:
            if "gate" not in self.splits.roles:
                return Partition.feed_forward(self, x, shards, None)
            return self._total(Partition.feed_forward(self, self._gather(x, spread), shards, None), spread)

        return self._on_devices(dense, spread, weights, (x, spread))

    def _experts(self, x: Array, weights: Weights, choice: ExpertChoice) -> Array:
        tokens, devices = x.shape[1], self.splits.devices
        route: Any = exchange.by_sum
        if tokens >= FEWEST_TOKENS_TO_EXCHANGE and devices > 1:
            route = partial(exchange.by_all_to_all, on_cpu=self.device.platform == "cpu")
            x, ids, shares = (pad_to(array, devices, 1) for array in (x, choice.ids - NO_EXPERT, choice.weights))
            choice = ExpertChoice(ids + NO_EXPERT, shares)
        self.kernels.record("exchange", "sum" if route is exchange.by_sum else "all-to-all")

        def apply(shards: Weights, x: Array, choice: ExpertChoice) -> Array:
            rows, choice = jax.tree.map(lambda array: lax.collapse(array, 0, -1), (x, choice))

            def local(rows: Array, choice: ExpertChoice) -> Array:
                return Partition.feed_forward(self, rows, shards, choice)

            return route(local, shards["gate"].shape[0], rows, choice).reshape(x.shape)

        spread = self._spec(x.shape[:-1], spread=True)
        return self._on_devices(apply, spread, weights, (x, spread), (choice, spread))[:, :tokens]

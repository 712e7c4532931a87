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
from jax import Array, lax
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from moejax.kernels import (
    NO_EXPERT,
    AttentionOptions,
    DeltaInputs,
    DeltaState,
    ExpertChoice,
    Gating,
    Heads,
    IndexCache,
    Indexing,
    KeysAndValues,
)
from moejax.kernels.attention.options import PLAIN
from moejax.kernels.chunks import pad_to
from moejax.kernels.experts.gating import SWIGLU
from moejax.kernels.formulas import XLA, Formulas
from moejax.parallel import exchange
from moejax.parallel.holding import MeshPlacement
from moejax.parallel.mesh import DATA, EXPERT
from moejax.parallel.partition import CacheIndex, ExpertMap, Partition, WeightsByRole
from moejax.parallel.rules import COLUMNS, FEWEST_TOKENS_TO_EXCHANGE, sequences_per_device
from moejax.quant import AdaptedWeight, AnyWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import extras_of

_BY_HEAD = P(DATA, None, EXPERT)


def _mapped(ids: Array, expert_map: ExpertMap) -> Array:
    return jnp.where(ids == NO_EXPERT, NO_EXPERT, jnp.asarray(expert_map)[ids])


def _column_order(weight: AnyWeight) -> Array | None:
    return extras_of(base_of(weight)).get("column_order")


def _as_packed(weight: Any, order: Array) -> AnyWeight:
    """The weight for inputs that are already in its order."""
    if isinstance(weight, AdaptedWeight):
        return AdaptedWeight(_as_packed(weight.base, order), replace(weight.update, a=weight.update.a[:, order]))  # type: ignore[arg-type]
    return replace(weight, column_order=None)


@dataclass(frozen=True, kw_only=True)
class MeshPartition(MeshPlacement):
    @property
    def formulas(self) -> Formulas:
        return XLA  # outside `shard_map`, a kernel's operands would be gathered

    def own_sequences(self, batch: int) -> int:
        return sequences_per_device(batch, self.data_size)

    def cache_sharding(self, batch: int, recurrent: bool) -> Sharding:
        return NamedSharding(self.mesh, self._cache_spec(batch, recurrent))

    def hidden_sharding(self, batch: int, tokens: int) -> Sharding:
        return NamedSharding(self.mesh, self._spec((batch, tokens), spread=True))

    def _batch_axis(self, batch: int) -> str | None:
        return DATA if self.own_sequences(batch) < batch else None

    def _cache_spec(self, batch: int, recurrent: bool) -> P:
        return P(self._batch_axis(batch), EXPERT if self.splits.splits_state(recurrent) else None)

    def _spec(self, tokens: tuple[int, ...], last: str | None = None, spread: bool = False) -> P:
        """The spec of activations with these leading axes. `spread` gives the one they have between operations."""
        if len(tokens) != 2:
            return P(*[None] * len(tokens), last)
        long = tokens[1] >= FEWEST_TOKENS_TO_EXCHANGE and tokens[1] % self.splits.devices == 0
        return P(self._batch_axis(tokens[0]), EXPERT if spread and long else None, last)

    def _total(self, partial_sums: Array, spec: P) -> Array:
        if spec[1:2] == (EXPERT,):
            return lax.psum_scatter(partial_sums, EXPERT, scatter_dimension=1, tiled=True)
        return lax.psum(partial_sums, EXPERT)

    @partial(jax.jit, static_argnums=0)
    def embed(self, table: AnyWeight, ids: Array) -> Array:
        split = "embedding" in self.splits.roles
        result = self._spec(ids.shape, spread=split)

        def look_up(weights: WeightsByRole, ids: Array) -> Array:
            shard, size = weights["embedding"], weights["embedding"].shape[0]
            rows = Partition.embed(self, shard, ids % size)
            own = ids // size == lax.axis_index(EXPERT)
            return self._total(jnp.where(own[..., None], rows, 0), result) if split else rows

        return self._on_devices(look_up, result, {"embedding": table}, (ids, P(*self._spec(ids.shape)[:-1])))

    @partial(jax.jit, static_argnums=0)
    def project(self, x: Array, weights: WeightsByRole) -> dict[str, Array]:
        tokens, split = x.shape[:-1], self.splits.roles
        spread = self._spec(tokens, spread=True)
        if not split & set(weights):
            return self._on_devices(lambda w, x: Partition.project(self, x, w), spread, weights, (x, spread))
        if any(self.splits.axis(role, 2) == COLUMNS for role in weights):
            ((role, weight),) = weights.items()
            if (order := _column_order(weight)) is not None:  # a device's columns then want other devices' inputs
                x, weights = x[..., order], {role: _as_packed(weight, order)}

            def summed(shards: WeightsByRole, x: Array) -> Any:
                return jax.tree.map(lambda part: self._total(part, spread), Partition.project(self, x, shards))

            return self._on_devices(summed, spread, weights, (x, self._spec(tokens, EXPERT)))
        results = {role: self._spec(tokens, EXPERT if role in split else None) for role in weights}
        return self._on_devices(
            lambda w, x: Partition.project(self, self._gather(x, spread), w), results, weights, (x, spread)
        )

    def _gather(self, x: Array, spec: P) -> Array:
        return lax.all_gather(x, EXPERT, axis=1, tiled=True) if spec[1:2] == (EXPERT,) else x

    def per_token(self, function: Callable[..., Any], rows: Sequence[Any], shared: Sequence[Any]) -> Any:
        spread = self._spec(rows[0].shape[:-1][:2], spread=True)
        return self._on_devices(lambda _, own, all_: function(*own, *all_), spread, {}, (rows, spread), (shared, P()))

    def _mix(
        self, mix: Callable[..., Any], state: Any, recurrent: bool, index: CacheIndex, *operands: tuple[Any, P]
    ) -> tuple[Array, Any]:
        """`mix(*operands, state, index)` on each device's share. In the operands' specs, `DATA` marks the rows."""
        cached = batch, heads = self._cache_spec(len(state[0]), recurrent)
        # A row's slot may be anywhere along `data`, so all see every row, and work on those that they hold.
        scattered = index.slots is not None and batch is not None
        axes = {DATA: None if scattered else batch, EXPERT: heads, None: None}

        def local(_: WeightsByRole, state: Any, index: Any, *operands: Any) -> Any:
            if scattered:
                held = len(state[0])  # slots of a recurrent state, or pages of keys and values
                holder = (index.slots if recurrent else index.pages[:, 0]) // held
                stops = jnp.where(holder == lax.axis_index(DATA), index.stops, index.starts)
                slots, pages = jax.tree.map(lambda numbers: numbers % held, (index.slots, index.pages))
                index = index._replace(stops=stops, slots=slots, pages=pages)
            mixed, state = mix(*operands, state, index)
            return lax.psum(mixed, DATA) if scattered else mixed, state

        shares = ((array, P(*map(axes.get, spec))) for array, spec in ((index, P(DATA)), *operands))
        return self._on_devices(local, (P(axes[DATA], None, heads), cached), {}, (state, cached), *shares)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        cache: KeysAndValues,
        scale: float,
        index: CacheIndex,
        options: AttentionOptions = PLAIN,
    ) -> tuple[Array, KeysAndValues]:
        copies = self.splits.cached_heads(keys.shape[2]) // keys.shape[2]

        def attend(
            queries: Array, new: tuple[Array, Array], sinks: Any, blocks: Any, cache: KeysAndValues, index: CacheIndex
        ) -> Any:
            if copies > 1:
                new = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, lax.axis_index(EXPERT) // copies, 2), new)
            return Partition.attend(
                self, queries, *new, cache, scale, index, replace(options, sinks=sinks, blocks=blocks)
            )

        fresh = (queries, _BY_HEAD), ((keys, values), P(DATA) if copies > 1 else _BY_HEAD)
        return self._mix(attend, cache, False, index, *fresh, (options.sinks, P(EXPERT)), (options.blocks, P(DATA)))

    def choose_blocks(
        self, indexing: Indexing, queries: Array, entries: Array, cache: IndexCache, index: CacheIndex
    ) -> tuple[Array, IndexCache]:
        """The indexer has one key head, so every device keeps a copy of its cache, and makes the same choice."""

        def choose(queries: Array, entries: Array, cache: IndexCache, index: CacheIndex) -> Any:
            blocks, cache = Partition.choose_blocks(self, indexing, queries, entries, cache, index)
            return blocks[:, :, None], cache

        blocks, cache = self._mix(choose, cache, False, index, (queries, P(DATA)), (entries, P(DATA)))
        return blocks[:, :, 0], cache

    def recur(
        self, heads: Heads, inputs: DeltaInputs, filters: Array, state: DeltaState, index: CacheIndex
    ) -> tuple[Array, DeltaState]:
        """A device's rows of the matrices are not its heads', so each takes all the channels, and picks its own."""
        parts = self.splits.devices if self.splits.recurrent_heads else 1

        def own(parted: Array) -> Array:
            return lax.dynamic_index_in_dim(parted, lax.axis_index(EXPERT) % parts, parted.ndim - 2, keepdims=False)

        def recur(inputs: DeltaInputs, filters: Array, state: DeltaState, index: CacheIndex) -> Any:
            channels, filters = (own(heads.parted_channels(x, parts)) for x in (inputs.channels, filters))
            inputs = DeltaInputs(channels, *(own(heads.parted(gates, parts)) for gates in inputs[1:]))
            values, state = Partition.recur(
                self, replace(heads, count=heads.count // parts), inputs, filters, state, index
            )
            if heads.alternate and parts > 1:  # a device's columns of `out_proj` are not its heads' either
                every = lax.all_gather(values, EXPERT, axis=2)
                values = own(heads.joined(every).reshape(every.shape))
            return values, state

        return self._mix(recur, state, True, index, (inputs, P(DATA)), (filters, P()))

    def project_by_expert(
        self, x: Array, weights: WeightsByRole, ids: Array, expert_map: ExpertMap
    ) -> dict[str, Array]:
        whole = P(self._batch_axis(len(x)))

        def local(shards: WeightsByRole, x: Array, mapped: Array) -> dict[str, Array]:
            own = exchange.own_experts(mapped, next(iter(shards.values())).shape[0])
            return lax.psum(Partition.project_by_expert(self, x, shards, own, None), EXPERT)

        return self._on_devices(local, whole, weights, (x, whole), (_mapped(ids, expert_map), whole))

    def feed_forward(
        self,
        x: Array,
        weights: WeightsByRole,
        choice: ExpertChoice | None,
        expert_map: ExpertMap = None,
        gating: Gating = SWIGLU,
    ) -> Array:
        if choice is not None:

            def as_held(bias: Array) -> Array:
                return jnp.zeros((weights["gate"].shape[0], bias.shape[1]), bias.dtype).at[expert_map].set(bias)

            choice = choice._replace(ids=_mapped(choice.ids, expert_map))
            return self._experts(x, weights, choice, jax.tree.map(as_held, gating))
        if "down" in self.splits.roles & set(weights) and _column_order(weights["down"]) is not None:
            inner = self.project(x, {role: weights[role] for role in ("gate", "up")})
            return self.project(jax.nn.silu(inner["gate"]) * inner["up"], {"down": weights["down"]})["down"]
        spread = self._spec(x.shape[:-1], spread=True)

        def dense(shards: WeightsByRole, x: Array) -> Array:
            if not self.splits.roles & set(weights):
                return Partition.feed_forward(self, x, shards, None)
            return self._total(Partition.feed_forward(self, self._gather(x, spread), shards, None), spread)

        return self._on_devices(dense, spread, weights, (x, spread))

    def _experts(self, x: Array, weights: WeightsByRole, choice: ExpertChoice, gating: Gating) -> Array:
        tokens, devices = x.shape[1], self.splits.devices
        route: Any = exchange.by_sum
        if tokens >= FEWEST_TOKENS_TO_EXCHANGE and devices > 1:
            route = partial(exchange.by_all_to_all, on_cpu=self.device.platform == "cpu")
            # Padding is zeros, so the ids are shifted until it stands for no expert.
            x, ids, shares = (pad_to(array, devices, 1) for array in (x, choice.ids - NO_EXPERT, choice.weights))
            choice = ExpertChoice(ids + NO_EXPERT, shares)
        self.kernels.record("exchange", "sum" if route is exchange.by_sum else "all-to-all")

        def apply(shards: WeightsByRole, x: Array, choice: ExpertChoice, gating: Gating) -> Array:
            rows, choice = jax.tree.map(lambda array: lax.collapse(array, 0, -1), (x, choice))

            def local(rows: Array, choice: ExpertChoice) -> Array:
                return Partition.feed_forward(self, rows, shards, choice, None, gating)

            return route(local, shards["gate"].shape[0], rows, choice).reshape(x.shape)

        spread = self._spec(x.shape[:-1], spread=True)
        return self._on_devices(apply, spread, weights, (x, spread), (choice, spread), (gating, P(EXPERT)))[:, :tokens]

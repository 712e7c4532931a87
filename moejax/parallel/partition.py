"""How a model holds its weights and runs its heavy operations. This is the case of one device."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding, make_single_device_sharding
from jaxtyping import Float, Float32, Int, Int32

from moejax.kernels import (
    AttentionOptions,
    DeltaInputs,
    DeltaState,
    ExpertChoice,
    Gating,
    Heads,
    IndexCache,
    Indexing,
    Kernels,
    KeysAndValues,
    attention,
    choose_blocks,
    delta_rule,
    experts,
    matmul,
)
from moejax.kernels.attention.options import PLAIN
from moejax.kernels.experts.gating import SWIGLU
from moejax.kernels.formulas import Formulas
from moejax.kernels.look_back import look_back
from moejax.kernels.memory import peak_bytes, require_memory
from moejax.kernels.offloading.tables import look_up
from moejax.parallel.rules import Shard, Splits, WeightSpec
from moejax.quant import AdaptedWeight, AnyWeight, Weight
from moejax.quant.adapted import base_of
from moejax.quant.converting import as_in_file, dequantize_by_expert, take_rows

WeightsByRole = Mapping[str, AnyWeight]
ExpertMap = Int32[Array | np.ndarray, " experts"] | None  # on a mesh, where each expert lies in its stacks


class CacheIndex(NamedTuple):
    """Where some rows of tokens lie in a cache. `attention` explains the fields."""

    starts: Int32[Array, " batch"]
    stops: Int32[Array, " batch"]
    slots: Int32[Array, " batch"] | None
    firsts: Int32[Array, "batch tokens"] | None
    pages: Int32[Array, "batch pages"] | None = None  # given with the slots. Only attention reads them


@dataclass(frozen=True)
class Partition:
    kernels: Kernels
    splits: Splits = field(default_factory=Splits)

    @property
    def device(self) -> Any:
        """The first of this process's devices."""
        return self.kernels.target.device

    @property
    def formulas(self) -> Formulas:
        return self.kernels.formulas

    @property
    def replicated(self) -> Sharding:
        return make_single_device_sharding(self.device)

    def own_sequences(self, batch: int) -> int:
        """How many of a batch's sequences one device works on."""
        return batch

    def cache_sharding(self, batch: int, recurrent: bool) -> Sharding:
        return self.replicated

    def hidden_sharding(self, batch: int, tokens: int) -> Sharding:
        """The sharding of the residual stream between layers."""
        return self.replicated

    def sharding_of(self, array: Any) -> Sharding:
        return self.replicated

    def training_sharding(self, array: Any) -> Sharding:
        """The sharding of a parameter, its gradient and its optimizer's state. A layer gathers it while it runs."""
        return self.replicated

    def gathered(self, arrays: Any) -> Any:
        """Undoes `training_sharding`. If the devices have no room for that they stay split, and compute the same."""
        return arrays

    def by_rows(self, array: Array) -> Array:
        """Inside a program, constrains an array so that each device holds only its own sequences."""
        return array

    @property
    def data_size(self) -> int:
        """The size of the `data` axis. A batch is split only if its rows are a multiple of this."""
        return 1

    def shardings_of(self, arrays: Any) -> Any:
        return jax.tree.map(self.sharding_of, arrays)

    def replicate(self, arrays: Any) -> Any:
        """Copies arrays to every device. All processes must pass the same values."""
        return jax.device_put(arrays, self.device)

    def to_host(self, array: Array) -> np.ndarray:
        """Gives every process the whole array."""
        return np.asarray(array)

    @property
    def spans_processes(self) -> bool:
        """Whether several processes run the model. If so, what one of them decides must be sent to the others."""
        return not self.replicated.is_fully_addressable

    def random_seed(self) -> int:
        """A seed that all the model's processes share, since otherwise each would sample its own tokens."""
        return secrets.randbits(64)

    def peak_bytes(self) -> int:
        """The highest peak of memory among this process's devices."""
        return max(map(peak_bytes, self.replicated.addressable_devices))

    def require_memory(self, each: int, what: str, advice: str) -> None:
        """Raises unless every device has `each` bytes free."""
        require_memory(self.device, each, what, advice)

    def place(self, spec: WeightSpec, read: Callable[[Shard | None], Weight], expert_map: ExpertMap) -> Weight:
        """Puts a weight on the devices. `read` gives one shard of it, or the whole weight if it is passed None."""
        return self.kernels.place(read(None))

    def unplace(self, spec: WeightSpec, weight: Weight, expert_map: ExpertMap) -> Weight:
        """Undoes `place`: restores the file's bytes, shape and order of experts."""
        return as_in_file(weight)

    def arrange(self, spec: WeightSpec, values: Float[Array, "..."], expert_map: ExpertMap, factor: str = "") -> Array:
        """`place` for floats, which may be traced: the weight's own, or the factor "a" or "b" of its adapter."""
        return self.replicate(values)

    def decoded(
        self, spec: WeightSpec, weight: Weight, expert_map: ExpertMap, factor: str = ""
    ) -> Float32[Array, "..."]:
        """The weight's values as floats, with the shape and order of experts that it had before it was placed."""
        return dequantize_by_expert(weight)

    def take_experts(self, stack: Array, places: Int[np.ndarray, " count"]) -> Array:
        """A new stack from these places in an old one. On a mesh, -1 marks a spare place, which gets zeros."""
        return stack[places]

    def embed(self, table: AnyWeight, ids: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        rows = take_rows(base_of(table), ids.ravel())
        if isinstance(table, AdaptedWeight):
            update = table.update
            rows = self.kernels.formulas.rounded(rows)
            rows += matmul(self.kernels, update.scale * update.b[ids.ravel()], [update.a.T])[0]
        return rows.reshape(*ids.shape, table.shape[1])

    def project(
        self, x: Float[Array, "*tokens columns"], weights: WeightsByRole
    ) -> dict[str, Float32[Array, "*tokens _"]]:
        return dict(zip(weights, matmul(self.kernels, x, list(weights.values())), strict=True))

    def project_by_expert(
        self,
        x: Float[Array, "batch tokens *k columns"],
        weights: WeightsByRole,
        ids: Int32[Array, "batch tokens k"],
        expert_map: ExpertMap,
    ) -> dict[str, Float32[Array, "batch tokens k _"]]:
        results = matmul(self.kernels, lax.collapse(x, 0, 2), list(weights.values()), lax.collapse(ids, 0, 2))
        return {role: result.reshape(*ids.shape, -1) for role, result in zip(weights, results, strict=True)}

    def per_token(self, function: Callable[..., Any], rows: Sequence[Any], shared: Sequence[Any]) -> Any:
        """`function(*rows, *shared)`, which must treat each token alone."""
        return function(*rows, *shared)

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
        starts, stops, _, firsts, pages = index
        return attention(self.kernels, queries, keys, values, cache, starts, stops, scale, pages, firsts, options)

    def choose_blocks(
        self, indexing: Indexing, queries: Array, entries: Array, cache: IndexCache, index: CacheIndex
    ) -> tuple[Array, IndexCache]:
        starts, stops, _, firsts, pages = index
        return choose_blocks(self.kernels, indexing, queries, entries, cache, starts, stops, pages, firsts)

    def look_back(
        self, x: Array, distances: Sequence[int], before_start: int, index: CacheIndex, ring: Array | None
    ) -> tuple[list[Array], Array | None]:
        return look_back(x, distances, before_start, ring, index.starts, index.stops, index.slots, index.firsts)

    def look_up(self, table: Weight, rows: Int32[Array, "batch tokens heads"]) -> Float32[Array, "batch tokens _"]:
        """Reads rows of a table that is replicated, or that is on disk."""
        return self.per_token(partial(look_up, self.kernels.target), [rows], [table])

    def recur(
        self, heads: Heads, inputs: DeltaInputs, filters: Array, state: DeltaState, index: CacheIndex
    ) -> tuple[Array, DeltaState]:
        return delta_rule(
            self.kernels, heads, inputs, filters, state, index.starts, index.stops, index.slots, index.firsts
        )

    def feed_forward(
        self,
        x: Float[Array, "*tokens hidden"],
        weights: WeightsByRole,
        choice: ExpertChoice | None,
        expert_map: ExpertMap = None,
        gating: Gating = SWIGLU,
    ) -> Float32[Array, "*tokens hidden"]:
        own = {role.removeprefix("shared_"): weight for role, weight in weights.items()}
        return experts(self.kernels, x, own["gate"], own["up"], own["down"], choice, gating)

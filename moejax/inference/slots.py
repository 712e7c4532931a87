"""A cache with a slot for each of several sequences, and the fixed shapes that fill it.

A step has rows of one token (decoding) or of `ROW_TOKENS` (prefill). A long prompt takes several rows, so prompts of
any lengths share a step with little padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Int32

from moejax.inference.runner import Runner
from moejax.inference.step import Row, States, Step, as_table
from moejax.model.activations import NOTHING, Observer
from moejax.parallel.watchdog import run_watched

ROW_TOKENS = 32
_EXACT_ROWS = 4


def rows_of(slot: int, start: int, ids: Int32[np.ndarray, " tokens"], experts_per_token: int = 0) -> list[Row]:
    return [
        Row(slot, start + at, ids[at : at + ROW_TOKENS], experts_per_token) for at in range(0, len(ids), ROW_TOKENS)
    ]


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _copied(layers: Any, source: Array, target: Array, sharding: Any) -> Any:
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda a: a.at[target].set(a[source]), layers), sharding)


@partial(jax.jit, static_argnums=2, donate_argnums=0)
def _filled(layers: Any, smaller: Any, sharding: Any) -> Any:
    filled = jax.tree.map(lambda new, old: new.at[tuple(map(slice, old.shape))].set(old), layers, smaller)
    return jax.lax.with_sharding_constraint(filled, sharding)


def _irreversible(layers: States) -> States:
    return tuple(layer.irreversible for layer in layers)


@jax.jit
def _taken(layers: States, slot: Array) -> States:
    return jax.tree.map(lambda array: array[slot], layers)


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _restored(layers: States, snapshot: States, slot: Array, sharding: Any) -> States:
    def put(kept: Array | None, whole: Any) -> Any:
        return whole if kept is None else whole.at[slot].set(kept)

    return jax.lax.with_sharding_constraint(
        jax.tree.map(put, snapshot, layers, is_leaf=lambda node: node is None), sharding
    )


def doublings(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


class Slots:
    def __init__(self, runner: Runner, count: int, tokens: int, observer: Observer = NOTHING) -> None:
        self._runner, self._observer, self._cache = runner, observer, runner.new_cache(tokens, count)
        self.count, self.capacity = count, min(self._cache.capacity, runner.limit)
        self._usual = min(runner.model.routing.counts(runner.model.config), default=0)
        most_rows = min(runner.largest_chunk, count * self._cache.capacity) // ROW_TOKENS
        self.heights = {1: doublings(count), ROW_TOKENS: doublings(most_rows)}  # by tokens in a row
        if count > 1 and runner.model.setup.kernels.backend == "reference":
            # XLA orders sums by their shapes. With one of each, no bit of a row depends on the others.
            self.heights = {1: [count], ROW_TOKENS: [_EXACT_ROWS]}

    def height(self, rows: int, tokens: int) -> int:
        return next(height for height in self.heights[tokens] if height >= rows)

    def program(self, height: int, tokens: int, most_experts: int = 0) -> Callable[..., Step]:
        return self._runner.compiled_step(self._cache, height, tokens, most_experts, self._observer)

    def advance(self, rows: Sequence[Row], tokens: int, latest: Int32[Array, " slots"] | None = None) -> Step:
        """Fewer experts than usual compile nothing: a row's unused places are skipped."""
        height, most = self.height(len(rows), tokens), max(row.experts_per_token for row in rows)
        program = self.program(height, tokens, most if most > self._usual else 0)
        latest = self._cache.lengths if latest is None else latest  # which stay zero: rows say where they start
        step = program(self._cache.layers, as_table(rows, height, tokens), latest)
        self._cache = replace(self._cache, layers=step.states)
        return step

    def copy(self, source: int, target: int) -> None:
        sharding = self._runner.partition.shardings_of(self._cache.layers)
        layers = run_watched(_copied, self._cache.layers, np.int32(source), np.int32(target), sharding)
        self._cache = replace(self._cache, layers=layers)

    @property
    def irreversible_bytes(self) -> int:
        """Of all slots. If there are none, a slot can go back to any of its tokens."""
        return sum(array.nbytes for array in jax.tree.leaves(_irreversible(self._cache.layers)))

    def snapshot(self, slot: int) -> States:
        return run_watched(_taken, _irreversible(self._cache.layers), np.int32(slot))

    def restore(self, slot: int, snapshot: States) -> None:
        sharding = self._runner.partition.shardings_of(self._cache.layers)
        layers = run_watched(_restored, self._cache.layers, snapshot, np.int32(slot), sharding)
        self._cache = replace(self._cache, layers=layers)

    def grown(self, tokens: int) -> "Slots":
        """With room for so many tokens in each slot, and all that these hold."""
        grown = Slots(self._runner, self.count, tokens, self._observer)
        sharding = self._runner.partition.shardings_of(self._cache.layers)
        grown._cache = replace(grown._cache, layers=_filled(grown._cache.layers, self._cache.layers, sharding))
        return grown

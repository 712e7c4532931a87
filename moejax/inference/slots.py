"""A cache with a slot for each of several sequences, and the fixed shapes that fill it.

A step has rows of one token (decoding) or of `ROW_TOKENS` (prefill). A long prompt takes several rows, so prompts of
any lengths share a step with little padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from moejax.inference.runner import Runner, Step
from moejax.model import Decoder, Routing

ROW_TOKENS = 32
SAMPLED = -1  # an id that stands for the slot's latest token, which need not have left the device
_FIELDS = 4  # of a row's line in the table, before its ids
_EXACT_ROWS = 4


class Row(NamedTuple):
    slot: int
    start: int
    ids: Sequence[int] | Int32[np.ndarray, " tokens"]
    experts_per_token: int = 0  # 0 is the routing's own


def rows_of(slot: int, start: int, ids: Int32[np.ndarray, " tokens"], experts_per_token: int = 0) -> list[Row]:
    return [
        Row(slot, start + at, ids[at : at + ROW_TOKENS], experts_per_token) for at in range(0, len(ids), ROW_TOKENS)
    ]


def as_table(rows: Sequence[Row], height: int, tokens: int) -> Int32[np.ndarray, "height _"]:
    """One array, since each costs a transfer."""
    table = np.zeros((height, _FIELDS + tokens), np.int32)
    for line, row in zip(table, rows, strict=False):
        line[: _FIELDS + len(row.ids)] = row.slot, row.start, len(row.ids), row.experts_per_token, *row.ids
    return table


@dataclass(frozen=True)
class Advance:
    """The step. Its findings are the logits after each row's last token."""

    most_experts: int = 0

    def __call__(self, model: Decoder, routing: Routing, cache: Any, table: Array, latest: Array) -> Step:
        (slots, starts, counts, experts), ids = table[:, :_FIELDS].T, table[:, _FIELDS:]
        real = jnp.arange(ids.shape[1]) < counts[:, None]
        hidden, filled, _ = model.hidden_states(
            model.embed(jnp.where(ids == SAMPLED, latest[slots, None], ids)),
            cache._replace(lengths=starts),
            routing=routing.by_row(model.config, experts, self.most_experts, real),
            real_tokens=counts,
            slots=slots,
        )
        last = hidden[jnp.arange(len(hidden)), jnp.maximum(counts - 1, 0)]
        return Step(hidden, cache._replace(layers=filled.layers), model.logits(last))


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _copied(layers: Any, source: Array, target: Array, sharding: Any) -> Any:
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda a: a.at[target].set(a[source]), layers), sharding)


def _doublings(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


class Slots:
    def __init__(self, runner: Runner, count: int, tokens: int) -> None:
        self._runner, self._cache = runner, runner.new_cache(tokens, count)
        self.count, self.capacity = count, min(self._cache.capacity, runner.limit)
        self._usual = min(runner.routing.counts(runner.model.config), default=0)
        self._no_tokens = runner.partition.replicate(np.zeros(count, np.int32))
        self._programs: dict[tuple[int, int, int], Callable[..., Step]] = {}
        most_rows = min(runner.largest_chunk, count * self._cache.capacity) // ROW_TOKENS
        self.heights = {1: _doublings(count), ROW_TOKENS: _doublings(most_rows)}  # by tokens in a row
        if count > 1 and runner.model.setup.kernels.backend == "reference":
            # XLA orders sums by their shapes. With one of each, no bit of a row depends on the others.
            self.heights = {1: [count], ROW_TOKENS: [_EXACT_ROWS]}

    def height(self, rows: int, tokens: int) -> int:
        return next(height for height in self.heights[tokens] if height >= rows)

    def program(self, height: int, tokens: int, most_experts: int = 0) -> Callable[..., Step]:
        if (key := (height, tokens, most_experts)) not in self._programs:
            operands = self._cache, as_table([], height, tokens), self._no_tokens
            self._programs[key] = self._runner.program(Advance(most_experts), *operands)
        return self._programs[key]

    def advance(self, rows: Sequence[Row], tokens: int, latest: Int32[Array, " slots"] | None = None) -> Step:
        """Fewer experts than usual compile nothing: a row's unused places are skipped."""
        height, most = self.height(len(rows), tokens), max(row.experts_per_token for row in rows)
        program = self.program(height, tokens, most if most > self._usual else 0)
        step = program(self._cache, as_table(rows, height, tokens), self._no_tokens if latest is None else latest)
        self._cache = step.cache
        return step

    def copy(self, source: int, target: int) -> None:
        sharding = self._runner.partition.cache_sharding(self.count)
        layers = _copied(self._cache.layers, np.int32(source), np.int32(target), sharding)
        self._cache = self._cache._replace(layers=layers)

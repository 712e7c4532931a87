"""The KV cache, with a slot for each of several sequences, and the fixed shapes that fill it.

A step has rows of one token (decoding), of a few (a token and its draft) or of `ROW_TOKENS` (prefill). A long prompt or
draft takes several rows, so those of any lengths share a step with little padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Int32

from moejax.decoder.programs import Program, compile_program, run_program
from moejax.inference.runner import Runner
from moejax.inference.step import CompiledStep, Row, States, Step, as_table, depths_of, joined_media, replayed, row_at
from moejax.media.layout import Media
from moejax.nn.cache import mixer_of
from moejax.nn.context import recorder
from moejax.nn.points import RECURRENT_INPUTS
from moejax.parallel.job import run_watched

ROW_TOKENS = 32
_DRAFT_ROW_TOKENS = 4
_EXACT_ROWS = 4


def rows_of(
    slot: int,
    start: int,
    ids: Int32[np.ndarray, " tokens"],
    experts_per_token: int = 0,
    media: Media | None = None,
    width: int = ROW_TOKENS,
) -> list[Row]:
    return [
        row_at(slot, start + at, ids[at : at + width], experts_per_token, media) for at in range(0, len(ids), width)
    ]


def _copied(slots: tuple[Array, Array], layers: States) -> States:
    source, target = slots
    return jax.tree.map(lambda array: array.at[target].set(array[source]), layers)


def _filled(smaller: States, layers: States) -> States:
    return jax.tree.map(lambda new, old: new.at[tuple(map(slice, old.shape))].set(old), layers, smaller)


def _irreversible(layers: States) -> States:
    return tuple(layer.irreversible for layer in layers)


@jax.jit
def _taken(layers: States, slot: Array) -> States:
    return jax.tree.map(lambda array: array[slot], layers)


def _restored(given: tuple[States, Array], layers: States) -> States:
    snapshot, slot = given

    def put(kept: Array | None, whole: Any) -> Any:
        return whole if kept is None else whole.at[slot].set(kept)

    return jax.tree.map(put, snapshot, layers, is_leaf=lambda node: node is None)


def doublings(most: int) -> list[int]:
    return [*(1 << power for power in range(int(most - 1).bit_length())), most]


class KVCache:
    """Its steps record the given `points`."""

    def __init__(self, runner: Runner, count: int, tokens: int, points: tuple[str, ...] = ()) -> None:
        self._runner, self._points, self._cache = runner, points, runner.new_cache(tokens, count)
        self.count, self.capacity = count, min(self._cache.capacity, runner.limit)
        # Of all slots. If there are none, a slot can go back to any of its tokens.
        self.irreversible_bytes = sum(array.nbytes for array in jax.tree.leaves(_irreversible(self._cache.layers)))
        config = runner.model.config
        self._usual = min(runner.model.routing.counts(config), default=0)
        self._replays: dict[int, dict[int, Program]] = {}  # by height and layer

        most_rows = min(runner.largest_chunk, count * self._cache.capacity) // ROW_TOKENS
        self.draft_tokens = min(ROW_TOKENS, max(_DRAFT_ROW_TOKENS, config.delta.taps if config.delta else 0))
        self.heights = {  # by tokens in a row
            1: doublings(count),
            self.draft_tokens: doublings(max(count, ROW_TOKENS // self.draft_tokens)),
        }
        self.heights[ROW_TOKENS] = doublings(most_rows)
        if count > 1 and runner.model.runtime.kernels.backend == "reference":
            # XLA orders sums by their shapes. With one of each, no bit of a row depends on the others.
            self.heights |= {1: [count], ROW_TOKENS: [_EXACT_ROWS]}

    def height(self, rows: int, tokens: int) -> int:
        return next(height for height in self.heights[tokens] if height >= rows)

    def program(
        self, height: int, tokens: int, max_top_k: int = 0, depths: int = 0, has_drafts: bool = False
    ) -> CompiledStep:
        points = (*self._points, RECURRENT_INPUTS) if has_drafts and self.irreversible_bytes else self._points
        return self._runner.compiled_step(
            self._cache, height, tokens, max_top_k, recorder(points), depths, has_drafts=has_drafts
        )

    def advance(
        self, rows: Sequence[Row], tokens: int, latest: Int32[Array, " slots"] | None = None, has_drafts: bool = False
    ) -> Step:
        """Fewer experts than usual compile nothing: a row's unused choices are skipped. After drafts, call `keep`."""
        height, most = self.height(len(rows), tokens), max(row.experts_per_token for row in rows)
        program = self.program(height, tokens, most if most > self._usual else 0, depths := depths_of(rows), has_drafts)
        media = joined_media(rows, height, tokens, depths, self._runner.model.config.hidden_size)
        latest = self._cache.lengths if latest is None else latest  # any ids will do if no row is `SAMPLED`
        step = program(self._cache.layers, as_table(rows, height, tokens), latest, media)
        self._cache = replace(self._cache, layers=step.states)
        return step

    def keep(self, rows: Sequence[Row], step: Step) -> None:
        """After a step with drafts, given its rows without the rejected tokens. Keys and values just forget those."""
        if not self.irreversible_bytes:
            return
        layers, table = list(self._cache.layers), as_table(rows, *step.hidden.shape[:2])
        partition, programs = self._runner.partition, self._replays.setdefault(len(table), {})
        for index, found in enumerate(step.observations):
            if RECURRENT_INPUTS in found:
                state = layers[index].mixer
                operands = state, found[RECURRENT_INPUTS], table
                if index not in programs:
                    mixer, shardings = mixer_of(self._runner.placed.layers[index]), partition.shardings_of(state)
                    programs[index] = compile_program(
                        partition, replayed, mixer, *operands, shardings=shardings, donated=(0,)
                    )
                layers[index] = layers[index]._replace(mixer=programs[index](*operands))
        self._cache = replace(self._cache, layers=tuple(layers))

    def warm_up(self) -> None:
        """Compiles what moves tokens between slots."""
        self.copy(0, 0)
        if self.irreversible_bytes:
            self.restore(0, self.snapshot(0))

    def _change(self, function: Callable[[Any, States], States], given: Any) -> None:
        """In place."""
        partition, layers = self._runner.partition, self._cache.layers
        layers = run_program(partition, function, given, layers, shardings=partition.shardings_of(layers), donated=(0,))
        self._cache = replace(self._cache, layers=layers)

    def copy(self, source: int, target: int) -> None:
        self._change(_copied, (np.int32(source), np.int32(target)))

    def snapshot(self, slot: int) -> States:
        return run_watched(_taken, _irreversible(self._cache.layers), np.int32(slot))

    def restore(self, slot: int, snapshot: States) -> None:
        self._change(_restored, (snapshot, np.int32(slot)))

    def grown(self, tokens: int) -> "KVCache":
        """With room for so many tokens in each slot, and all that these hold."""
        grown = KVCache(self._runner, self.count, tokens, self._points)
        grown._change(_filled, self._cache.layers)
        return grown

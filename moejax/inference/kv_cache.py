"""The KV cache of several sequences, and the fixed shapes that fill it.

Each sequence has a slot. Its keys and values lie in pages, which it takes from a pool as it grows.

A step has rows of one token (decoding), of a few (a token and its draft) or of `ROW_TOKENS` (prefill). A long prompt or
draft takes several rows, so those of any lengths share a step with little padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from moejax.decoder.programs import Program, compile_program, run_program
from moejax.errors import ContextError
from moejax.inference.pages import PageTable, pages_for
from moejax.inference.runner import Runner, bucket
from moejax.inference.step import (
    CompiledStep,
    Row,
    States,
    Step,
    StepInputs,
    as_table,
    depths_of,
    joined_media,
    replayed,
    row_at,
    run_steps,
)
from moejax.kernels.attention import PAGE_TOKENS
from moejax.kernels.formulas import Formulas
from moejax.media.layout import Media
from moejax.nn.cache import is_paged, mixer_of
from moejax.nn.context import Recorders
from moejax.nn.points import RECURRENT_INPUTS, Places
from moejax.parallel.job import run_watched

ROW_TOKENS = 32
_DRAFT_ROW_TOKENS = 4
_EXACT_ROWS = 4
SMALLEST_POOL = 1024  # tokens
_MOST_DOUBLED = 32  # pages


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


@dataclass(frozen=True)
class _Copy:
    """Copies one page of keys and values, or else all of one slot's other state."""

    formulas: Formulas
    of_page: bool

    def __call__(self, places: tuple[Array, Array], layers: States) -> States:
        source, target = places

        def copied(state: Any) -> Any:
            if is_paged(state) != self.of_page:
                return state
            return jax.tree.map(lambda array: self.formulas.copy_row(array, source, target), state)

        return jax.tree.map(copied, layers, is_leaf=is_paged)


@dataclass(frozen=True)
class _Enlarge:
    pools: int
    added: int  # pages, to each

    def __call__(self, _: None, state: Any) -> Any:
        by_pool = (part.reshape(self.pools, -1, *part.shape[1:]) for part in state)
        padding = [(0, 0), (0, self.added), (0, 0), (0, 0), (0, 0)]
        return state._make(jnp.pad(part, padding).reshape(-1, *part.shape[2:]) for part in by_pool)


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


def _usual_size(pages: int) -> int:
    """Rounds up a pool's size, since each is compiled: to a power of two at first, then to four sizes per doubling."""
    power = bucket(pages, 1)
    return power if power <= _MOST_DOUBLED else pages + -pages % (power // 8)


class KVCache:
    """It begins with room for so many `tokens` in all, as far as memory allows. Its steps record at these `places`."""

    def __init__(self, runner: Runner, count: int, tokens: int, places: Places = ()) -> None:
        self.runner = runner  # which takes the next step. One that differs only in its adapter may be put here
        self._places, self.count = places, count
        self._pools = count // runner.partition.own_sequences(count)
        self._page_bytes = runner.model.page_bytes(PAGE_TOKENS, 1)
        least = max(count // self._pools, pages_for(SMALLEST_POOL))
        size = self._allowed(_usual_size(max(least, -(-pages_for(tokens) // self._pools))))
        while size // 2 >= least and not runner.has_memory_for(size * self._page_bytes):
            size = self._allowed(size // 2)
        self.pages = PageTable(count, self._pools, size, pages_for(runner.limit))
        self._cache = runner.model.new_cache(self.capacity, count, paged=True)
        # Of all slots. If there are none, a slot can go back to any of its tokens.
        self.irreversible_bytes = sum(array.nbytes for array in jax.tree.leaves(_irreversible(self._cache.layers)))
        config = runner.model.config
        self._usual = min(runner.model.routing.counts(config), default=0)
        self._replays: dict[int, dict[int, Program]] = {}  # by height and layer

        self.draft_tokens = min(ROW_TOKENS, max(_DRAFT_ROW_TOKENS, config.delta.taps if config.delta else 0))
        self.heights = {  # by tokens in a row
            1: doublings(count),
            self.draft_tokens: doublings(max(count, ROW_TOKENS // self.draft_tokens)),
        }
        self.heights[ROW_TOKENS] = doublings(
            min(runner.largest_chunk // ROW_TOKENS, count * -(-runner.limit // ROW_TOKENS))
        )
        if count > 1 and runner.model.runtime.kernels.backend == "reference":
            # XLA orders sums by their shapes. With one of each, no bit of a row depends on the others.
            self.heights |= {1: [count], ROW_TOKENS: [_EXACT_ROWS]}

    # Room.

    @property
    def capacity(self) -> int:
        """How many tokens all slots can hold together."""
        return self._pools * self.pages.pool_size * PAGE_TOKENS

    def _allowed(self, pool_size: int) -> int:
        """Caps the size at what all slots could fill, and avoids one that a mesh would wrongly split over `data`."""
        size = min(pool_size, self.count // self._pools * pages_for(self.runner.limit))
        data = self.runner.partition.data_size
        return size + (self._pools < data and size % data == 0)

    def room(self, slot: int) -> int:
        """How many tokens the slot's pages hold."""
        return min(self.pages.room(slot), self.runner.limit)

    def reserve(self, slot: int, start: int, stop: int) -> bool:
        """Readies the slot for tokens at these positions, if there are enough free pages."""
        if self.pages.shortage(slot, start, stop):
            return False
        for source, target in self.pages.claim(slot, start, stop):
            self._copy(source, target, of_page=True)
        return True

    def grow(self, slot: int, start: int, stop: int) -> bool:
        """Adds the pages that `reserve` lacks, if memory allows. It tries to double, since each size is compiled."""
        size = self.pages.pool_size
        needed = size + self.pages.shortage(slot, start, stop)
        for wanted in (max(_usual_size(needed), 2 * size), max(needed, size + size // 8)):
            added = self._allowed(wanted) - size
            if size + added >= needed and self.could_add(added):
                self._enlarge(added)
                return True
        return False

    def could_add(self, pages: int) -> bool:
        return pages <= 0 or self.runner.has_memory_for(pages * self._page_bytes)

    def _enlarge(self, added: int) -> None:
        """Adds pages a layer at a time, so that the old pools and the new are never all in memory."""
        partition, layers = self.runner.partition, list(self._cache.layers)
        self._cache = replace(self._cache, layers=())

        def enlarged(state: Any) -> Any:
            if not is_paged(state):
                return state
            enlarge, shardings = _Enlarge(self._pools, added), partition.shardings_of(state)
            return jax.block_until_ready(run_program(partition, enlarge, None, state, shardings=shardings))

        for index in range(len(layers)):
            layers[index] = jax.tree.map(enlarged, layers[index], is_leaf=is_paged)
        self.pages.grow(self.pages.pool_size + added)
        self._cache = replace(self._cache, layers=tuple(layers), capacity=self.capacity)

    def make_room(self, slot: int, start: int, stop: int) -> bool:
        return self.reserve(slot, start, stop) or (self.grow(slot, start, stop) and self.reserve(slot, start, stop))

    def share(self, source: int, target: int, tokens: int) -> None:
        """The target is left with the source's first tokens, and with all its state that cannot go back."""
        self.pages.share(source, target, tokens)
        if source != target and self.irreversible_bytes:
            self._copy(source, target, of_page=False)

    def release(self, slot: int) -> None:
        self.pages.share(slot, slot, 0)

    # Steps.

    def height(self, rows: int, tokens: int) -> int:
        return next(height for height in self.heights[tokens] if height >= rows)

    def program(
        self, height: int, tokens: int, max_top_k: int = 0, depths: int = 0, has_drafts: bool = False
    ) -> CompiledStep:
        recorders = Recorders(self._places, (RECURRENT_INPUTS,) if has_drafts and self.irreversible_bytes else ())
        return self.runner.compiled_step(
            self._cache, self.pages.width, height, tokens, max_top_k, recorders, depths, has_drafts=has_drafts
        )

    def in_steps(self, rows: Sequence[Row], tokens: int) -> list[Sequence[Row]]:
        """Splits the rows into groups that each fit in one step."""
        most = self.heights[tokens][-1]
        return [rows[first : first + most] for first in range(0, len(rows), most)]

    def advance_all(
        self, rows: Sequence[Row], tokens: int, latest: Int32[Array, " slots"] | None = None, has_drafts: bool = False
    ) -> list[Step]:
        """A step for each of `in_steps`. Fewer experts than usual compile nothing, since spare choices are skipped."""
        for row in rows:
            if len(row.ids) and not self.make_room(row.slot, row.start, row.start + len(row.ids)):
                raise ContextError(f"there is not the memory for a sequence of {row.start + len(row.ids):,} tokens")
        latest = self._cache.lengths if latest is None else latest  # any ids will do if no row is `SAMPLED`

        def step_of(own: Sequence[Row]) -> tuple[CompiledStep, StepInputs]:
            height, depths = self.height(len(own), tokens), depths_of(own)
            most = max(row.experts_per_token for row in own)
            pages = self.pages.of_rows([row.slot for row in own], height)
            media = joined_media(own, height, tokens, depths, self.runner.model.config.hidden_size)
            program = self.program(height, tokens, most if most > self._usual else 0, depths, has_drafts)
            return program, StepInputs(as_table(own, height, tokens), pages, latest, media)

        steps = run_steps(self._cache.layers, list(map(step_of, self.in_steps(rows, tokens))))
        self._cache = replace(self._cache, layers=steps[-1].states)
        return steps

    def advance(self, rows: Sequence[Row], tokens: int, has_drafts: bool = False) -> Step:
        """Runs rows that fit in one step. After drafts, call `keep`."""
        (step,) = self.advance_all(rows, tokens, has_drafts=has_drafts)
        return step

    def keep(self, rows: Sequence[Row], step: Step) -> None:
        """After a step with drafts, given its rows without the rejected tokens. Keys and values just forget those."""
        if not self.irreversible_bytes:
            return
        layers, table = list(self._cache.layers), as_table(rows, *step.hidden.shape[:2])
        partition, programs = self.runner.partition, self._replays.setdefault(len(table), {})
        for index, found in enumerate(step.observations):
            if RECURRENT_INPUTS in found:
                state = layers[index].mixer
                operands = state, found[RECURRENT_INPUTS], table
                if index not in programs:
                    mixer, shardings = mixer_of(self.runner.placed.layers[index]), partition.shardings_of(state)
                    programs[index] = compile_program(
                        partition, replayed, mixer, *operands, shardings=shardings, donated=(0,)
                    )
                layers[index] = layers[index]._replace(mixer=programs[index](*operands))
        self._cache = replace(self._cache, layers=tuple(layers))

    def warm_up(self) -> None:
        """Compiles what moves tokens between slots."""
        self._copy(0, 0, of_page=True)
        if self.irreversible_bytes:
            self._copy(0, 0, of_page=False)
            self.restore(0, self.snapshot(0))

    def _copy(self, source: int, target: int, of_page: bool) -> None:
        self._change(_Copy(self.runner.partition.formulas, of_page), (np.int32(source), np.int32(target)))

    def _change(self, function: Callable[[Any, States], States], given: Any) -> None:
        """Applies `function` to the cache, in place."""
        partition, layers = self.runner.partition, self._cache.layers
        layers = run_program(partition, function, given, layers, shardings=partition.shardings_of(layers), donated=(0,))
        self._cache = replace(self._cache, layers=layers)

    def snapshot(self, slot: int) -> States:
        return run_watched(_taken, _irreversible(self._cache.layers), np.int32(slot))

    def restore(self, slot: int, snapshot: States) -> None:
        self._change(_restored, (snapshot, np.int32(slot)))

"""Trials of attention and the delta rule."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.errors import counted
from moejax.kernels import AttentionOptions, DeltaInputs, DeltaState, Heads, Kernels, KeysAndValues
from moejax.kernels.attention import CACHE_BLOCK, PAGE_TOKENS
from moejax.kernels.check.cases import Case, normal


def cache_before(starts: np.ndarray, key_heads: int, capacity: int, head: int) -> KeysAndValues:
    """Rows have their slots in reverse. What lies past a sequence must not matter. Values average out to about 1/2."""
    filled = np.arange(capacity)[:, None] < starts[::-1, None, None, None]
    keys, values = np.where(filled, normal(4, 2, len(starts), key_heads, capacity, head), np.nan)
    return KeysAndValues(keys.astype(jnp.bfloat16), (values * starts[0] ** 0.5 / 3).astype(jnp.bfloat16))


def cached(cache: KeysAndValues, starts: Array, stops: Array) -> list[Array]:
    """The cache's old and new entries as separate arrays, since the old would outweigh an error in the new."""
    places = jnp.arange(cache.keys.shape[2])[:, None]
    old, live = (places < edges[::-1, None, None, None] for edges in (starts, stops))
    return [jnp.where(part, half, 0) for half in cache for part in (old, live & ~old)]


def places_for(rows: int, tokens: int, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Starts, stops and slots. The first row starts a block near the end of its slot, the others a little earlier."""
    first, numbers = max(0, capacity - tokens) // CACHE_BLOCK * CACHE_BLOCK, np.arange(rows, dtype=np.int32)
    starts = first - numbers * (first // 128 + bool(first))
    return starts, np.minimum(starts + tokens, capacity), numbers[::-1]


def newest_gain(starts: np.ndarray) -> float:
    """A factor for the value of a single new token, so that it counts as much as all the old ones."""
    return 1 + starts.min() / 3


def _firsts(starts: Array, tokens: int) -> Array:
    """The `firsts` of packed sequences of 7 tokens."""
    return starts[:, None] + np.arange(tokens, dtype=np.int32) // 7 * 7


def in_pages(cache: KeysAndValues, slots: np.ndarray) -> tuple[KeysAndValues, np.ndarray]:
    """Cuts a cache into pages, in reverse order, and also returns each row's table of pages.

    A cache whose capacity is no multiple of `PAGE_TOKENS` keeps one page for each sequence.
    """
    sequences, heads, capacity, _ = cache.keys.shape
    count = 1 if capacity % PAGE_TOKENS else capacity // PAGE_TOKENS
    parts = (part.reshape(sequences, heads, count, -1, part.shape[-1]).swapaxes(1, 2)[:, ::-1] for part in cache)
    pages = slots[:, None] * count + np.arange(count, dtype=np.int32)[::-1]
    return KeysAndValues._make(part.reshape(-1, *part.shape[2:]) for part in parts), pages


def out_of_pages(cache: KeysAndValues, sequences: int) -> KeysAndValues:
    """Undoes `in_pages`."""
    heads = cache.keys.shape[1]
    parts = (part.reshape(sequences, -1, *part.shape[1:])[:, ::-1].swapaxes(1, 2) for part in cache)
    return KeysAndValues._make(part.reshape(sequences, heads, -1, part.shape[-1]) for part in parts)


def _reversed(cache: KeysAndValues) -> KeysAndValues:
    return KeysAndValues(cache.keys[::-1], cache.values[::-1])


def random_state(heads: Heads, taps: int, slots: int) -> DeltaState:
    return jax.tree.map(lambda like: normal(2, *like.shape) / 4, DeltaState.shapes(heads, taps, slots))


@dataclass(frozen=True)
class Attention:
    rows: int
    tokens: int
    heads: int
    key_heads: int
    head: int
    capacity: int
    packed: bool = False
    slotted: bool = True
    latent: int = 0  # the size of a value, if it is also a part of the key
    window: int = 0
    sinks: bool = False
    blocks: tuple[int, int] = (0, 0)  # how many each token chooses, and their size
    operation: str = "attention"
    tiling: None = None

    @property
    def is_paged(self) -> bool:
        return self.slotted and not self.packed

    def __str__(self) -> str:
        kinds = {"packed": self.packed, "latent": self.latent, "windowed": self.window, "sparse": self.blocks[0]}
        named = "".join(f", {kind}" for kind, holds in (kinds | {"with sinks": self.sinks}).items() if holds)
        return f"{self.heads} heads of {self.head}, for {counted(self.tokens, 'token')}{named}"

    def _options(self, starts: Array, firsts: Array | None) -> AttentionOptions:
        """The chosen blocks are spread evenly over those that are finished."""
        (count, size), blocks = self.blocks, None
        if count:
            finished = (starts[:, None] + jnp.arange(self.tokens) + 1 - (0 if firsts is None else firsts)) // size
            blocks = (jnp.arange(count) * finished[..., None] // count).astype(jnp.int32)
        sinks = jnp.linspace(2, 7, self.heads, dtype=jnp.float32) if self.sinks else None
        return AttentionOptions(self.window, sinks, blocks, size)

    def _run(self, kernels: Kernels, _: Array, __: Any, *operands: Any) -> list[Array]:
        *fresh, cache, starts, stops, pages = operands
        firsts = _firsts(starts, self.tokens) if self.packed else None
        scale, options = (self.head + self.latent) ** -0.5, self._options(starts, firsts)
        mixed, cache = kernels.run("attention", *fresh, cache, starts, stops, pages, scale, firsts, options)
        return [mixed, *cached(out_of_pages(cache, self.rows) if self.is_paged else _reversed(cache), starts, stops)]

    def case(self) -> Case:
        counts, places = (self.heads, self.key_heads, self.key_heads), places_for(self.rows, self.tokens, self.capacity)
        shapes = zip(counts, (self.head + self.latent, self.head, self.latent or self.head), strict=True)
        fresh = [normal(seed, self.rows, self.tokens, *shape) for seed, shape in enumerate(shapes)]
        cache = cache_before(places[0], self.key_heads, self.capacity, self.head)
        if self.latent:  # which are keys too, and so cannot be made larger
            cache = cache._replace(values=cache_before(places[0], self.key_heads, self.capacity, self.latent).keys)
        elif self.tokens == 1:
            fresh[2] *= newest_gain(places[0])
        work = 4 * fresh[0].size * (self.capacity - self.tokens / 2)
        cache, pages = in_pages(cache, places[2]) if self.is_paged else (_reversed(cache), None)
        return Case(self._run, (), (*fresh, cache, *places[:2], pages), 2 * cache.keys.nbytes, work)


@dataclass(frozen=True)
class DeltaRule:
    """With slots it is one sequence, in rows as a step has them. Without, each row is a sequence."""

    rows: int
    tokens: int
    heads: Heads
    taps: int = 4
    slotted: bool = True
    operation: str = "delta_rule"
    tiling: None = None

    def __str__(self) -> str:
        return f"heads of {self.heads.key_size} x {self.heads.value_size}, for {counted(self.tokens, 'token')}"

    def _run(self, kernels: Kernels, _: Array, __: Any, *operands: Any) -> list[Array]:
        return jax.tree.leaves(kernels.run("delta_rule", self.heads, *operands, None))

    def case(self) -> Case:
        heads, each = self.heads, (self.rows, self.tokens)
        gates = normal(1, 2, *each, heads.count * heads.group)
        starts = 5 + self.tokens * np.arange(self.rows, dtype=np.int32)
        inputs = DeltaInputs._make([normal(0, *each, heads.channels), -np.exp(2 * gates[0] - 3), np.sin(gates[1]) ** 2])
        state = random_state(heads, self.taps, 1 if self.slotted else self.rows)
        slots = np.zeros_like(starts) if self.slotted else None
        operands = inputs, normal(3, self.taps, heads.channels) / 2, state, starts, starts + self.tokens, slots
        moved = 2 * state.memory.nbytes + inputs.channels.nbytes
        work = 7 * self.rows * self.tokens * state.memory[0].size
        return Case(self._run, (), operands, moved, work)

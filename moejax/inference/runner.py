"""Runs a model in a few fixed shapes, each compiled once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, Int, Int32

from moejax.decoder import Decoder, Routing
from moejax.decoder.inputs import as_array, is_traced, require_in_vocabulary
from moejax.decoder.programs import compile_program
from moejax.decoder.routing_hooks import refuse_invalid_ids
from moejax.errors import ContextError, MoejaxError
from moejax.inference.step import (
    CompiledStep,
    Step,
    StepInputs,
    as_table,
    compile_step,
    depths_of,
    joined_media,
    row_at,
    run_steps,
)
from moejax.kernels.attention import CACHE_BLOCK
from moejax.media.layout import Media
from moejax.nn.cache import Cache
from moejax.nn.context import NO_OBSERVER, Observer, Observers
from moejax.parallel.job import from_any_process

# Padding to these costs less than compiling more shapes would.
SMALLEST_CHUNK = 32
SMALLEST_CACHE = 1024
_HEADROOM = 1.25  # times its size is what a larger cache must find free, since the steps need some too
_PASS_FROM_DISK = 8192  # tokens. So many take far longer to multiply than a layer takes to read
_HEAD_ROWS = 128  # logits exist for this many tokens at a time


def largest_chunk(platform: str) -> int:
    return 512 if platform == "cpu" else 2048


def bucket(size: int, smallest: int) -> int:
    return max(smallest, 1 << int(size - 1).bit_length())


class Logits(NamedTuple):
    values: Float32[np.ndarray, "rows vocabulary"]
    log_totals: Float32[np.ndarray, " rows"]  # which every log-probability takes from the same formula

    def log_probabilities(self) -> Float32[np.ndarray, "rows vocabulary"]:
        return self.values - self.log_totals[:, None]


def _head(model: Decoder, hidden: Array) -> tuple[Array, Array]:
    logits = model.logits(hidden)
    return logits, model.runtime.formulas.logsumexp(logits)


class Runner:
    """A model's weights as they are now, with its limit on length."""

    def __init__(self, model: Decoder, context: int | None = None) -> None:
        arrays, structure = jax.tree.flatten(model)
        self.model: Decoder = jax.tree.unflatten(structure, arrays)  # a copy, so that later updates leave it alone
        self.is_traced, self._context = is_traced(arrays), context
        self.partition = model.runtime.partition
        self.device = self.partition.device
        self.limit = context or model.config.max_positions
        self.largest_chunk = largest_chunk(self.device.platform)
        self.longest_pass = _PASS_FROM_DISK if model.runtime.reads_from_disk else self.largest_chunk  # see `run_steps`
        self.placed = self.model.placed()
        self._steps: dict[Any, CompiledStep] = {}

    def rerouted(self, routing: Routing) -> "Runner":
        return Runner(self.model.with_routing(routing), self._context)

    def check_ids(self, ids: Any, what: str, spare: int = 0) -> Int32[np.ndarray, " tokens"]:
        ids = as_array(ids, what)
        if ids.size == 0:
            raise MoejaxError(f"{what} is empty")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise MoejaxError(f"{what} must be a list of token ids, not {ids.dtype} of shape {ids.shape}")
        require_in_vocabulary(self.model.config, ids, what)
        if len(ids) + spare > self.limit:
            raise ContextError(f"{what} has {len(ids):,} tokens, too many for the context of {self.limit:,}")
        return ids.astype(np.int32)

    def has_memory_for(self, size: int) -> bool:
        """Whether the cache can grow by `size` bytes. All the model's processes ask together, and get one answer."""
        lack = None
        try:
            self.partition.require_memory(int(size * _HEADROOM), "the cache", "")
        except MoejaxError as error:
            lack = str(error)
        return not (from_any_process(lack) if self.partition.spans_processes else lack)

    def compiled_step(
        self,
        cache: Cache,
        width: int,
        height: int,
        tokens: int,
        max_top_k: int,
        observer: Observers,
        depths: int = 0,
        logits: bool = True,
        has_drafts: bool = False,
    ) -> CompiledStep:
        """The step for caches like this one, with `height` rows of `tokens` tokens and `width` pages each."""
        sizes = cache.capacity, len(cache.lengths), width, height, tokens
        key = *sizes, max_top_k, observer, depths, logits, has_drafts
        if key not in self._steps:
            if self.is_traced:
                raise MoejaxError("under jit or grad a model can be run only by logits, trace, unembed and lm.model")
            if (replay := self.model.routing.replay) is not None and len(replay.lengths) > 1:
                raise MoejaxError("a recording of several sequences can be replayed only by logits, trace and lm.model")
            layers = self.placed.hooked_layers(observer, max_top_k)
            media = joined_media([], height, tokens, depths, self.model.config.hidden_size)
            inputs = StepInputs(as_table([], height, tokens), np.zeros((height, width), np.int32), cache.lengths, media)
            self._steps[key] = compile_step(self.placed, layers, cache.layers, inputs, logits, has_drafts)
        return self._steps[key]

    def observed_shapes(self, tokens: int) -> list[tuple[int, int]]:
        """The shapes in which `observe` takes a sequence of this length."""
        sizes = {min(self.largest_chunk, tokens - start) for start in range(0, tokens, self.largest_chunk)}
        return sorted({(1, bucket(size, SMALLEST_CHUNK)) for size in sizes})

    def observe(
        self, ids: Int[np.ndarray, " tokens"], observer: Observer = NO_OBSERVER, media: Media | None = None
    ) -> Iterator[Step]:
        """A step for each chunk of a new sequence."""
        capacity = min(bucket(len(ids), SMALLEST_CACHE), self.limit)
        states = (cache := self.model.new_cache(capacity + -capacity % CACHE_BLOCK)).layers

        def chunk_at(start: int) -> tuple[CompiledStep, StepInputs]:
            row = row_at(0, start, ids[start : start + self.largest_chunk], media=media)
            size, depths = (1, bucket(len(row.ids), SMALLEST_CHUNK)), depths_of([row])
            features = joined_media([row], *size, depths, self.model.config.hidden_size)
            inputs = StepInputs(as_table([row], *size), np.zeros((1, 1), np.int32), cache.lengths, features)
            return self.compiled_step(cache, 1, *size, 0, observer, depths, logits=False), inputs

        for first in range(0, len(ids), self.longest_pass):
            starts = range(first, min(first + self.longest_pass, len(ids)), self.largest_chunk)
            for step in run_steps(states, list(map(chunk_at, starts))):
                refuse_invalid_ids(step.invalid_ids)
                states = step.states
                yield step

    def record(
        self, ids: Int[np.ndarray, " tokens"], observer: Observer = NO_OBSERVER
    ) -> tuple[Float32[np.ndarray, "tokens hidden"], list[Any]]:
        """The last hidden states, and by layer the observations, which must have a row for each token."""
        chunks = [jax.device_get((step.hidden, step.observations)) for step in self.observe(ids, observer)]
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[0, : len(ids)], *chunks)

    def logits(self, hidden: Float32[np.ndarray, "tokens hidden"]) -> Iterator[Logits]:
        """Yields the logits a few rows at a time."""
        like = np.zeros((_HEAD_ROWS, hidden.shape[1]), np.float32)
        head = compile_program(self.partition, _head, self.placed.without_layers(), like)
        for start in range(0, len(hidden), _HEAD_ROWS):
            rows = hidden[start : start + _HEAD_ROWS]
            padded = head(np.pad(rows, ((0, _HEAD_ROWS - len(rows)), (0, 0))))
            yield Logits._make(np.asarray(array)[: len(rows)] for array in padded)

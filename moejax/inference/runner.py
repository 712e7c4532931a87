"""Runs a model in a few fixed shapes, each compiled once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, Int, Int32

from moejax.errors import ContextError, MoejaxError
from moejax.kernels.attention import CACHE_BLOCK
from moejax.model import Decoder, KVCache, Routing
from moejax.model.observation import NOTHING, Observer
from moejax.parallel import Partition

# Padding to these costs less than compiling more shapes would.
_SMALLEST_CHUNK = 32
_SMALLEST_CACHE = 1024
LARGEST_CHUNK = {"cpu": 512, "gpu": 2048, "tpu": 2048}
_HEAD_ROWS = 128  # logits exist for this many tokens at a time


def bucket(size: int, smallest: int) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def as_id_array(ids: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(ids)
    except ValueError:
        raise MoejaxError(f"{what} has lists of token ids that differ in length") from None


class Step(NamedTuple):
    hidden: Float32[Array, "rows tokens hidden"]
    cache: KVCache
    findings: Any  # whatever else the step was made for


@dataclass(frozen=True)
class _Observing:
    observer: Observer

    def __call__(self, model: Decoder, routing: Routing, cache: KVCache, ids: Array, real_tokens: Array) -> Step:
        embeddings, real = model.embed(ids[None]), real_tokens[None]
        return Step(*model.hidden_states(embeddings, cache, routing=routing, real_tokens=real, observer=self.observer))


def _logits(model: Decoder, routing: Routing, hidden: Array) -> Array:
    return model.logits(hidden)


def _signature(partition: Partition, tree: Any) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=partition.sharding_of(a)) for a in leaves)


def step_shardings(partition: Partition, sequences: int = 1) -> Step:
    """Every process can read all of a step's results but the cache."""
    everywhere: Any = partition.replicated
    by_head: Any = partition.cache_sharding(sequences)
    return Step(everywhere, KVCache(by_head, everywhere), everywhere)


@lru_cache(maxsize=128)
def _compile(function: Any, partition: Partition, fixed: Any, operands: Any) -> Any:
    """The model and its routing enter as a flat list: flattening them for every token would take milliseconds."""

    def program(weights: Sequence[Array], *operands: Any) -> Any:
        return function(*jax.tree.unflatten(fixed[0], weights), *operands)

    operands = jax.tree.unflatten(*operands)
    if function is _logits:
        jitted = jax.jit(program, out_shardings=partition.replicated)
    else:
        shardings = step_shardings(partition, operands[0].lengths.shape[0])
        jitted = jax.jit(program, out_shardings=shardings, donate_argnums=1)
    return jitted.lower(fixed[1], *operands).compile()


class Runner:
    """A model's weights as they are now, with its routing and its limit on length."""

    def __init__(self, model: Decoder, routing: Routing, context: int | None = None) -> None:
        self.model, self.routing, self._context = model, routing, context
        self.partition = model.setup.partition
        self.device = self.partition.device
        self.limit = context or model.config.max_positions
        self.largest_chunk = LARGEST_CHUNK[self.device.platform]
        fixed = model, self.partition.replicate(routing)
        self._weights, self._signature = tuple(jax.tree.leaves(fixed)), _signature(self.partition, fixed)

    def rerouted(self, routing: Routing) -> "Runner":
        return Runner(self.model, routing, self._context)

    def check_ids(self, ids: Any, what: str, spare: int = 0) -> Int32[np.ndarray, " tokens"]:
        ids, vocabulary = as_id_array(ids, what), self.model.config.vocabulary_size
        if ids.size == 0:
            raise MoejaxError(f"{what} is empty")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise MoejaxError(f"{what} must be a list of token ids, not {ids.dtype} of shape {ids.shape}")
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise MoejaxError(f"{what} has token id {outside[0]}, outside the vocabulary of {vocabulary:,}")
        if len(ids) + spare > self.limit:
            raise ContextError(f"{what} has {len(ids):,} tokens, too many for the context of {self.limit:,}")
        return ids.astype(np.int32)

    def new_cache(self, tokens: int, sequences: int = 1) -> KVCache:
        capacity = self._context or min(bucket(tokens, _SMALLEST_CACHE), self.limit)
        return self.model.new_cache(capacity + -capacity % CACHE_BLOCK, sequences)

    def program(self, function: Callable[..., Any], *operands: Any) -> Callable[..., Any]:
        """`function(model, routing, *operands)`, compiled for operands like these. A `Step` uses up its cache."""
        compiled = _compile(function, self.partition, self._signature, _signature(self.partition, operands))
        return partial(compiled, self._weights)

    def observe(self, ids: Int[np.ndarray, " tokens"], observer: Observer = NOTHING) -> Iterator[Step]:
        """A step for each chunk of a new sequence. Its findings are the observer's, by layer."""
        cache = self.new_cache(len(ids))
        for start in range(0, len(ids), self.largest_chunk):
            chunk = ids[start : start + self.largest_chunk]
            operands = cache, np.pad(chunk, (0, bucket(len(chunk), _SMALLEST_CHUNK) - len(chunk))), np.int32(len(chunk))
            step = self.program(_Observing(observer), *operands)(*operands)
            cache = step.cache
            yield step

    def record(
        self, ids: Int[np.ndarray, " tokens"], observer: Observer = NOTHING
    ) -> tuple[Float32[np.ndarray, "tokens hidden"], list[Any]]:
        """The last hidden states, and by layer the observations, which must have a row for each token."""
        chunks = [jax.device_get((step.hidden, step.findings)) for step in self.observe(ids, observer)]
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[0, : len(ids)], *chunks)

    def logits(self, hidden: Float32[np.ndarray, "tokens hidden"]) -> Iterator[Float32[np.ndarray, "rows vocabulary"]]:
        """A few rows at a time."""
        head = self.program(_logits, np.zeros((_HEAD_ROWS, hidden.shape[1]), np.float32))
        for start in range(0, len(hidden), _HEAD_ROWS):
            rows = hidden[start : start + _HEAD_ROWS]
            yield np.asarray(head(np.pad(rows, ((0, _HEAD_ROWS - len(rows)), (0, 0)))))[: len(rows)]

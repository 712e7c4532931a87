"""What a user hands the model, checked and made into a `Batch`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Int32

from moejax.errors import ContextError, MoejaxError
from moejax.kernels.shapes import require_shape
from moejax.nn.batch import Batch
from moejax.nn.cache import Cache
from moejax.nn.config import ModelConfig

NO_ID = -1  # of a token that came as an embedding


def is_traced(arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(arrays))


def as_array(given: Any, what: str, of: str = "token ids") -> Any:
    """Converts to a NumPy array, which can be checked and needs no device. Traced values stay in JAX."""
    try:
        return jnp.asarray(given) if is_traced(given) else np.asarray(given)
    except (ValueError, TypeError):
        raise MoejaxError(f"{what} has lists of {of} that differ in length") from None


def require_in_vocabulary(config: ModelConfig, ids: Any, what: str) -> None:
    """Traced ids cannot be checked."""
    if not is_traced(ids):
        ids, size = np.asarray(ids), config.vocabulary_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise MoejaxError(f"{what} has token id {outside[0]}, outside the vocabulary of {size:,}")


def checked_segments(given: Any, shape: tuple[int, ...]) -> Int32[Array, "batch tokens"]:
    segments = as_array(given, "segments", "numbers")
    require_shape("the array of segments", segments, shape)
    if segments.dtype.kind not in "biu":
        raise MoejaxError(f"segments are whole numbers, with 0 for padding, not {segments.dtype}")
    return segments.astype(np.int32).reshape(-1, shape[-1])


def _checked_positions(config: ModelConfig, given: Any, shape: tuple[int, ...]) -> Int[Array, "*axes batch tokens"]:
    positions, tokens = jnp.asarray(given), shape[-1]
    plain = list(dict.fromkeys([shape, (tokens,), (1, tokens)]))
    spatial = [(3, *each) for each in plain if len(each) > 1 or math.prod(shape) == tokens]
    if positions.shape in spatial and not config.rope_sections:
        raise MoejaxError("positions on three axes need a model with M-RoPE: this config has no rope_sections")
    require_shape("the array of positions", positions, *plain, *(spatial if config.rope_sections else ()))
    return positions.reshape(-1, tokens) if positions.shape in plain else positions.reshape(3, -1, tokens)


def checked_batch(
    config: ModelConfig, ids: Any, segments: Any, embeddings: Any, positions: Any, deepstack: Any
) -> tuple[Batch, tuple[int, ...]]:
    """Checks the model's arguments. Returns them as a batch, and the shape in which the tokens were given."""
    if ids is None and embeddings is None:
        raise MoejaxError("the model needs ids or embeddings")
    if ids is None and config.ngrams:
        raise MoejaxError("this model looks up n-grams of its tokens, so it needs ids beside the embeddings")
    if embeddings is not None and not hasattr(embeddings, "shape"):
        raise MoejaxError(f"embeddings must be an array, not {embeddings!r:.60}")
    ids = np.full(embeddings.shape[:-1], NO_ID) if ids is None else as_array(ids, "the input")
    if not (shape := ids.shape) or not ids.size:
        raise MoejaxError(f"the model needs at least one token, in a list; it was given shape {shape}")
    if ids.dtype.kind not in "iu":
        raise MoejaxError(f"token ids are whole numbers, not {ids.dtype}")

    rows = math.prod(shape[:-1]), shape[-1]
    if segments is not None:
        segments = checked_segments(segments, shape)
    if embeddings is not None:
        require_shape("the array of embeddings", embeddings, (*shape, config.hidden_size))
        embeddings = embeddings.reshape(*rows, -1)
    elif not is_traced((ids, segments)):
        real = True if segments is None else segments != 0  # padding may hold any id
        require_in_vocabulary(config, ids.reshape(rows) * real, "the input")
    if positions is not None:
        positions = _checked_positions(config, positions, shape)
    if deepstack is not None:
        deepstack = jnp.asarray(deepstack, jnp.float32)
        require_shape("deepstack", deepstack, (min(len(deepstack), config.layer_count), *shape, config.hidden_size))
        if len(deepstack) and config.streams:
            raise MoejaxError("deepstack cannot be added to a model with several residual streams")
        deepstack = deepstack.reshape(len(deepstack), *rows, config.hidden_size)
    ids = ids.astype(np.int32).reshape(rows)
    return Batch.of(ids, segments=segments, embeddings=embeddings, position_ids=positions, deepstack=deepstack), shape


def require_fitting_cache(cache: Cache, batch: Batch, layers: int) -> None:
    """Checks that the cache suits the batch and has room. Under `jit` only the shapes can be checked."""
    if len(cache.layers) != layers:
        raise MoejaxError(f"the cache has {len(cache.layers)} layers, and the model {layers}")
    if len(cache.lengths) != len(batch.ids):
        raise MoejaxError(f"the cache holds {len(cache.lengths)} sequences, and {len(batch.ids)} were given")
    if is_traced(batch.segments):
        return
    if batch.segments is not None and (batch.segments >> 1).any():
        raise MoejaxError("with a cache a row is one sequence, so segments must be 0 or 1")
    new = batch.ids.shape[1] if batch.segments is None else batch.segments.sum(axis=1)
    held = 0 if is_traced(cache.lengths) else np.asarray(cache.lengths)
    if (needed := np.max(held + new)) > cache.capacity:
        raise ContextError(f"the cache has room for {cache.capacity:,} tokens in a sequence, and {needed:,} are needed")

"""What a user hands the model, checked and brought to one shape."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Float32, Int, Int32

from moejax.errors import MoejaxError
from moejax.kernels.shapes import require_shape
from moejax.model.config import ModelConfig

NO_ID = -1  # of a token that came as an embedding
MODALITIES = ("text", "image", "video", "audio")


class Overlay(NamedTuple):
    """What images, video and sound make of some rows of tokens."""

    modality: Int32[Array, "batch tokens"]  # an index into `MODALITIES`
    features: Float32[Array, "depths batch tokens hidden"]  # embeddings, and then DeepStack's; zeros for text
    turns: Float32[Array, "3 batch tokens"]  # RoPE's positions, of the text too

    def padded(self, tokens: int, depths: int = 0) -> "Overlay":
        """On the host, with more tokens of text."""
        spare, deeper = (0, tokens - self.modality.shape[1]), (0, max(0, depths - len(self.features)))
        gaps = [(0, 0), spare], [deeper, (0, 0), spare, (0, 0)], [(0, 0), (0, 0), spare]
        return Overlay._make(map(np.pad, self, gaps))


class Tokens(NamedTuple):
    ids: Int32[Array, "batch tokens"]
    segments: Int32[Array, "batch tokens"] | None = None
    counts: Int32[Array, " batch"] | None = None  # without segments, a row's tokens past its count are padding
    embeddings: Float[Array, "batch tokens hidden"] | None = None
    turns: Int[Array, "*axes batch tokens"] | None = None  # RoPE's positions
    deepstack: Float32[Array, "layers batch tokens hidden"] | None = None
    overlay: Overlay | None = None  # which brings its own embeddings, turns and deepstack


def is_traced(arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(arrays))


def as_array(given: Any, what: str, of: str = "token ids") -> Any:
    """NumPy's unless it is traced, so that it can be checked, and takes no device."""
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


def _checked_turns(config: ModelConfig, given: Any, shape: tuple[int, ...]) -> Int[Array, "*axes batch tokens"]:
    positions, tokens = jnp.asarray(given), shape[-1]
    plain = list(dict.fromkeys([shape, (tokens,), (1, tokens)]))
    spatial = [(3, *each) for each in plain if len(each) > 1 or math.prod(shape) == tokens]
    if positions.shape in spatial and not config.rope_sections:
        raise MoejaxError("positions on three axes need a model with M-RoPE: this config has no rope_sections")
    require_shape("the array of positions", positions, *plain, *(spatial if config.rope_sections else ()))
    return positions.reshape(-1, tokens) if positions.shape in plain else positions.reshape(3, -1, tokens)


def checked_tokens(
    config: ModelConfig, ids: Any, segments: Any, embeddings: Any, positions: Any, deepstack: Any
) -> tuple[Tokens, tuple[int, ...]]:
    """And the shape in which they were given."""
    if ids is None and embeddings is None:
        raise MoejaxError("the model needs ids or embeddings")
    ids = np.full(embeddings.shape[:-1], NO_ID) if ids is None else as_array(ids, "the input")
    if not (shape := ids.shape) or not ids.size:
        raise MoejaxError(f"the model needs at least one token, in a list; it was given shape {shape}")
    if ids.dtype.kind not in "iu":
        raise MoejaxError(f"token ids are whole numbers, not {ids.dtype}")
    rows = math.prod(shape[:-1]), shape[-1]
    tokens = Tokens(ids.astype(np.int32).reshape(rows), None if segments is None else checked_segments(segments, shape))
    if embeddings is None and not is_traced((ids, tokens.segments)):
        real = True if tokens.segments is None else tokens.segments != 0  # padding may hold any id
        require_in_vocabulary(config, ids.reshape(rows) * real, "the input")
    if embeddings is not None:
        require_shape("the array of embeddings", embeddings, (*shape, config.hidden_size))
        tokens = tokens._replace(embeddings=embeddings.reshape(*rows, -1))
    if positions is not None:
        tokens = tokens._replace(turns=_checked_turns(config, positions, shape))
    if deepstack is not None:
        deepstack = jnp.asarray(deepstack, jnp.float32)
        require_shape("deepstack", deepstack, (min(len(deepstack), config.layer_count), *shape, config.hidden_size))
        tokens = tokens._replace(deepstack=deepstack.reshape(len(deepstack), *rows, config.hidden_size))
    return tokens, shape

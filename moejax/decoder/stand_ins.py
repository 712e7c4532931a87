"""Stand-ins for the heavy operations, with which a model's own code can be tried for what it passes between tokens.

The mixers pass values between tokens by design, and a kernel may round one token's numbers differently when its
neighbours choose other experts. A stand-in does neither: it gives arrays of the right shape, which depend on all of
each token's own operands and on nothing else.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels import AttentionOptions, DeltaInputs, ExpertChoice, Heads, IndexCache, Indexing
from moejax.parallel import CacheIndex, Partition


class StandInState(NamedTuple):
    """Takes the place of a mixer's state in the cache."""


def _blend(operands: Any, tokens: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Repeats or folds each token's numbers until they have this shape. All the arrays lead with the axes `tokens`."""
    columns = [array.reshape(*tokens, -1) for array in jax.tree.leaves(operands)]
    # A sine keeps ids and positions from drowning the activations.
    columns = [array if jnp.issubdtype(array.dtype, jnp.floating) else jnp.sin(array) for array in columns]
    numbers = jnp.concatenate(columns, axis=-1, dtype=jnp.float32)
    count, width = numbers.shape[-1], math.prod(shape[len(tokens) :])
    folds = math.ceil(count / width)
    repeated = numbers[..., jnp.arange(folds * width) % count]
    return (repeated.reshape(*tokens, folds, width).sum(axis=-2) / math.sqrt(folds)).reshape(shape)


def _mixed(operands: Any, index: CacheIndex, shape: tuple[int, ...]) -> Array:
    """The positions count too, since a real mixer would notice if it were given the tokens in another order."""
    positions = index.starts[:, None] + jnp.arange(shape[1])
    return _blend((operands, positions), shape[:2], shape)


@dataclass(frozen=True)
class StandInPartition:
    """It leaves all else to the real one. A mixer that goes round the cache stays real too, so that it is found out."""

    real: Partition

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def project(self, x: Array, weights: Any) -> dict[str, Array]:
        tokens = x.shape[:-1]
        return {role: _blend(x, tokens, (*tokens, weight.shape[0])) for role, weight in weights.items()}

    def project_by_expert(self, x: Array, weights: Any, ids: Array, expert_map: Any) -> dict[str, Array]:
        tokens = ids.shape[:-1]
        return {role: _blend((x, ids), tokens, (*ids.shape, weight.shape[1])) for role, weight in weights.items()}

    def feed_forward(self, x: Array, weights: Any, choice: ExpertChoice | None, *_: Any) -> Array:
        return _blend((x, choice), x.shape[:-1], x.shape)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        cache: Any,
        scale: float,
        index: CacheIndex,
        options: AttentionOptions,
    ) -> tuple[Array, Any]:
        if not isinstance(cache, StandInState):
            return self.real.attend(queries, keys, values, cache, scale, index, options)
        return _mixed((queries, keys, values), index, (*queries.shape[:-1], values.shape[-1])), cache

    def choose_blocks(
        self, indexing: Indexing, queries: Array, entries: Array, cache: IndexCache, index: CacheIndex
    ) -> tuple[Array, IndexCache]:
        return jnp.zeros((*queries.shape[:2], indexing.chosen), jnp.int32), cache

    def look_back(self, x: Array, distances: Sequence[int], *_: Any) -> tuple[list[Array], None]:
        return [x] * len(distances), None

    def recur(
        self, heads: Heads, inputs: DeltaInputs, filters: Array, state: Any, index: CacheIndex
    ) -> tuple[Array, Any]:
        if not isinstance(state, StandInState):
            return self.real.recur(heads, inputs, filters, state, index)
        rows, tokens, value_heads = inputs.strengths.shape
        return _mixed(inputs, index, (rows, tokens, value_heads * heads.value_size)), state

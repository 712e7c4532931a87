"""Keys and values of the tokens seen so far."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32

from moejax.kernels import KeysAndValues
from moejax.model.config import ModelConfig
from moejax.parallel import Partition, Splits


class KVCache(NamedTuple):
    layers: tuple[KeysAndValues, ...]
    lengths: Int32[Array, " batch"]  # lower these to forget the latest tokens

    @classmethod
    def empty(cls, config: ModelConfig, partition: Partition, batch: int, capacity: int, dtype: DTypeLike) -> "KVCache":
        shape = (batch, partition.splits.cached_heads(config.key_head_count), capacity, config.head_size)

        def zeros() -> Array:
            return jnp.zeros(shape, dtype, device=partition.cache_sharding(batch))

        layers = tuple(KeysAndValues(zeros(), zeros()) for _ in range(config.layer_count))
        return cls(layers, jnp.zeros(batch, jnp.int32, device=partition.replicated))

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]


def cache_dtype(backend: str, packed: bool, activations: DTypeLike) -> DTypeLike:
    """Where kernels round activations anyway, a wider cache would only cost bandwidth."""
    return jnp.dtype(jnp.bfloat16 if backend in ("gpu", "tpu") or (packed and backend == "cpu") else activations)


def cache_bytes(config: ModelConfig, splits: Splits, positions: int, dtype: DTypeLike) -> int:
    """On one device."""
    heads = splits.cached_heads(config.key_head_count) // (splits.devices if splits.heads else 1)
    return positions * 2 * config.layer_count * heads * config.head_size * jnp.dtype(dtype).itemsize

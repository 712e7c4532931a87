"""What each layer remembers of the tokens seen so far."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32

from moejax.kernels import KeysAndValues
from moejax.model.config import ModelConfig
from moejax.parallel import Partition, Splits

MixerState = KeysAndValues  # a pytree whose arrays lead with [sequences, heads]; nothing but its mixer looks further


class LayerState(NamedTuple):
    mixer: MixerState
    edits: tuple[Any, ...] = ()  # for each edit that keeps one, a pytree whose arrays lead with the sequences


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    layers: tuple[LayerState, ...]
    lengths: Int32[Array, " batch"]
    capacity: int = field(metadata={"static": True})


def cache_dtype(backend: str, packed: bool, activations: DTypeLike) -> DTypeLike:
    """Where kernels round activations anyway, a wider cache would only cost bandwidth."""
    return jnp.dtype(jnp.bfloat16 if backend in ("gpu", "tpu") or (packed and backend == "cpu") else activations)


def state_shapes(config: ModelConfig, splits: Splits, batch: int, capacity: int, dtype: DTypeLike) -> MixerState:
    """Of one layer, on all devices together."""
    shape = (batch, splits.cached_heads(config.key_head_count), capacity, config.head_size)
    half: Any = jax.ShapeDtypeStruct(shape, dtype)
    return KeysAndValues(half, half)


def empty_state(config: ModelConfig, partition: Partition, batch: int, capacity: int, dtype: DTypeLike) -> MixerState:
    shapes = state_shapes(config, partition.splits, batch, capacity, dtype)
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=partition.cache_sharding(batch)), shapes)


def cache_bytes(config: ModelConfig, splits: Splits, batch: int, capacity: int, dtype: DTypeLike) -> int:
    """On one device, which holds `batch` sequences."""
    arrays = jax.tree.leaves(state_shapes(config, splits, batch, capacity, dtype))
    each = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    return config.layer_count * each // (splits.devices if splits.heads else 1)

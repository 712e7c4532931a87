"""What each layer remembers of the tokens seen so far."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32

from moejax.kernels import DeltaState, KeysAndValues
from moejax.model.config import ModelConfig
from moejax.parallel import Partition, Splits

MixerState = KeysAndValues | DeltaState  # their arrays lead with [sequences, heads]


class LayerState(NamedTuple):
    mixer: MixerState
    edits: tuple[Any, ...] = ()  # for each edit that keeps one, a pytree whose arrays lead with the sequences

    @property
    def irreversible(self) -> "LayerState":
        """The part that cannot go back to an earlier token, as keys and values can by forgetting the later ones."""
        return self if isinstance(self.mixer, DeltaState) else self._replace(mixer=None)  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    layers: tuple[LayerState, ...]
    lengths: Int32[Array, " batch"]
    capacity: int = field(metadata={"static": True})


def cache_dtype(backend: str, packed: bool, activations: DTypeLike) -> DTypeLike:
    """Where kernels round activations anyway, a wider cache would only cost bandwidth."""
    return jnp.dtype(jnp.bfloat16 if backend in ("gpu", "tpu") or (packed and backend == "cpu") else activations)


def state_shapes(
    config: ModelConfig, recurrent: bool, splits: Splits, batch: int, capacity: int, dtype: DTypeLike
) -> MixerState:
    """Of one layer, on all devices together."""
    if recurrent and config.delta:
        return DeltaState.shapes(config._delta_heads, config.delta.taps, batch)
    shape = (batch, splits.cached_heads(config.key_head_count), capacity, config.head_size)
    return KeysAndValues._make([jax.ShapeDtypeStruct(shape, dtype)] * 2)


def empty_state(
    config: ModelConfig, recurrent: bool, partition: Partition, batch: int, capacity: int, dtype: DTypeLike
) -> MixerState:
    shapes = state_shapes(config, recurrent, partition.splits, batch, capacity, dtype)
    sharding = partition.cache_sharding(batch, recurrent)
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=sharding), shapes)


def _layer_bytes(
    config: ModelConfig, recurrent: bool, splits: Splits, batch: int, capacity: int, dtype: DTypeLike
) -> int:
    """On one device, which holds `batch` sequences."""
    arrays = state_shapes(config, recurrent, splits, batch, capacity, dtype)
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    return size // (splits.devices if splits.splits_state(recurrent) else 1)


def cache_bytes(config: ModelConfig, splits: Splits, batch: int, capacity: int, dtype: DTypeLike) -> int:
    kinds = (layer in config.recurrent_layers for layer in range(config.layer_count))
    return sum(_layer_bytes(config, recurrent, splits, batch, capacity, dtype) for recurrent in kinds)

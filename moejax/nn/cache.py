"""What each layer remembers of the tokens so far."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32

from moejax.kernels import DeltaState, KeysAndValues
from moejax.nn.block import Block
from moejax.nn.tree import named_modules
from moejax.parallel import Splits

MixerState = KeysAndValues | DeltaState  # their arrays lead with [sequences or pages, heads]


class Mixer(Block):
    """A block through which tokens see earlier ones, and which therefore keeps a state."""

    _recurrent: ClassVar[bool]

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> MixerState:
        """On all devices together."""
        raise NotImplementedError

    def _empty_state(self, sequences: int, capacity: int) -> MixerState:
        partition = self.runtime.partition
        shapes = self._state_shapes(partition.splits, sequences, capacity, self.runtime.cache_dtype)
        sharding = partition.cache_sharding(sequences, self._recurrent)
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=sharding), shapes)


def mixer_of(layer: nnx.Module) -> Mixer | None:
    """However it has been wrapped."""
    return next((module for _, module in named_modules(layer) if isinstance(module, Mixer)), None)


class LayerState(NamedTuple):
    mixer: MixerState | None
    edits: tuple[Any, ...] = ()  # for each edit that keeps one, a pytree whose arrays lead with the sequences

    @property
    def irreversible(self) -> "LayerState":
        """The part that cannot go back to an earlier token, as keys and values can by forgetting the later ones."""
        return self._replace(mixer=None) if isinstance(self.mixer, KeysAndValues) else self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    layers: tuple[LayerState, ...]
    lengths: Int32[Array, " batch"]
    capacity: int = field(metadata={"static": True})


def cache_dtype(backend: str, packed: bool, activations: DTypeLike) -> DTypeLike:
    """Where kernels round activations anyway, a wider cache would only cost bandwidth."""
    return jnp.dtype(jnp.bfloat16 if backend in ("gpu", "tpu") or (packed and backend == "cpu") else activations)


def cache_bytes(layers: Iterable[nnx.Module], splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> int:
    """On one device, which holds so many sequences."""
    total = 0
    for mixer in map(mixer_of, layers):
        if mixer is not None:
            arrays = mixer._state_shapes(splits, sequences, capacity, dtype)
            size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
            total += size // (splits.devices if splits.splits_state(mixer._recurrent) else 1)
    return total

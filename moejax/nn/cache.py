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

from moejax.kernels import DeltaState, IndexCache, KeysAndValues
from moejax.nn.block import Block
from moejax.nn.tree import named_modules
from moejax.parallel import Splits

MixerState = KeysAndValues | DeltaState  # their arrays lead with [sequences or pages, heads]


def is_paged(state: Any) -> bool:
    """Such a state has a place for each token, so it can go back to an earlier one by forgetting the later ones."""
    return isinstance(state, KeysAndValues | IndexCache)


class Stateful(Block):
    """A block through which tokens see earlier ones, and which therefore keeps a state."""

    _recurrent: ClassVar[bool]  # its state has one size for any number of tokens
    _by_head: ClassVar[bool] = True  # a mesh may split its state

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> Any:
        """The shapes of the state, on all devices together."""
        raise NotImplementedError

    def _empty_state(self, sequences: int, capacity: int) -> Any:
        runtime = self.runtime
        return self._zeros(self._state_shapes(runtime.partition.splits, sequences, capacity, runtime.cache_dtype))

    def _zeros(self, shapes: Any) -> Any:
        partition, sequences = self.runtime.partition, jax.tree.leaves(shapes)[0].shape[0]
        sharding = partition.cache_sharding(sequences, self._recurrent) if self._by_head else partition.replicated
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=sharding), shapes)


class Mixer(Stateful):
    """Attention or a recurrence. A layer has one."""


class Auxiliary(Stateful):
    """Any other block with a state. Its `name` tells it from the others in its layer."""

    name: str


def mixer_of(layer: nnx.Module) -> Mixer | None:
    """Finds the layer's mixer, however it has been wrapped."""
    return next((module for _, module in named_modules(layer) if isinstance(module, Mixer)), None)


def auxiliaries_of(layer: nnx.Module) -> dict[str, Auxiliary]:
    return {module.name: module for _, module in named_modules(layer) if isinstance(module, Auxiliary)}


class LayerState(NamedTuple):
    mixer: MixerState | None
    edits: tuple[Any, ...] = ()  # for each edit that keeps one, a pytree whose arrays lead with the sequences
    auxiliary: dict[str, Any] | None = None  # by name

    @property
    def irreversible(self) -> "LayerState":
        """The part that cannot go back to an earlier token."""
        return jax.tree.map(lambda state: None if is_paged(state) else state, self, is_leaf=is_paged)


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
    """The size of the cache on one device that holds this many sequences."""
    total = 0
    for layer in layers:
        for block in filter(None, [mixer_of(layer), *auxiliaries_of(layer).values()]):
            arrays = jax.tree.leaves(block._state_shapes(splits, sequences, capacity, dtype))
            size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
            total += size // (splits.devices if block._by_head and splits.splits_state(block._recurrent) else 1)
    return total

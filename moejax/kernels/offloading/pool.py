"""Places in host memory for the experts of those layers that have the same types and shapes."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Int

from moejax.kernels.memory import held_bytes
from moejax.kernels.native.weights import describe_all
from moejax.quant import CPU_TILES
from moejax.quant.packed import Shape, aligned_empty, weight_of

VACANT = -1


class Source(Protocol):
    """A stack of matrices in a file."""

    @property
    def type_name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    def fill_tiles(self, out: np.ndarray, leading: Int[np.ndarray, " count"]) -> None:
        """Fills `out` with these experts, in the CPU's layout."""


Sources = Mapping[str, Source]  # of one layer, by role


def expert_bytes(sources: Sources) -> int:
    return sum(held_bytes("cpu", source.type_name, (1, *source.shape[1:])) for source in sources.values())


class Pool:
    """The kernels see an ordinary stack, with places for experts. A place takes no memory until it is first filled."""

    def __init__(self, like: Sources, places: int) -> None:
        self.expert_bytes = expert_bytes(like)
        self.occupants = np.full(places, VACANT)  # by the store's numbers
        stacks = {
            role: weight_of(source.type_name, (places, *source.shape[1:]), CPU_TILES, aligned_empty)
            for role, source in like.items()
        }
        self.values = {role: jax.tree.leaves(stack)[0] for role, stack in stacks.items()}
        self._descriptions = {role: describe_all([stack]) for role, stack in stacks.items()}

    def operands(self, roles: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """The descriptions and the values of these stacks, as the kernels take them."""
        return np.concatenate([self._descriptions[role] for role in roles]), [self.values[role] for role in roles]

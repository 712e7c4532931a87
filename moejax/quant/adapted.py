"""A weight with a low-rank update, which is never added to it."""

from dataclasses import dataclass, field
from typing import TypeAlias

import jax
from jax import Array
from jaxtyping import Float32

from moejax.quant.packed import Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """Stands for `scale * b @ a`."""

    a: Float32[Array, "*experts rank columns"]
    b: Float32[Array, "*experts rows rank"]
    scale: float = field(metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AdaptedWeight:
    base: Weight
    update: LowRank

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim


AnyWeight: TypeAlias = Weight | AdaptedWeight


def base_of(weight: AnyWeight) -> Weight:
    return weight.base if isinstance(weight, AdaptedWeight) else weight

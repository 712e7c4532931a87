"""What trials are made of: random weights and operands, and a case to run."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from moejax.quant import AdaptedWeight, AnyWeight, LowRank
from moejax.quant.adapted import base_of
from moejax.quant.packed import type_name
from moejax.quant.synthetic import random_weight

# The most NMSE that is allowed. Fast kernels round their operands to 8 bits, which gives about 1e-5 to 1e-4.
# Most faults give 1e-2 or more. Those in unpacking may give less, so that has a trial of its own.
TOLERANCE = 5e-4


class Matrix(NamedTuple):
    """The type and shape of a matrix, a stack of matrices, or a norm's vector."""

    type_name: str
    shape: tuple[int, ...]
    rank: int = 0  # of its adapter

    @classmethod
    def of(cls, weight: AnyWeight) -> "Matrix":
        rank = weight.update.rank if isinstance(weight, AdaptedWeight) else 0
        return cls(type_name(base_of(weight)), weight.shape, rank)

    def __str__(self) -> str:
        adapter = f" with an adapter of rank {self.rank}" if self.rank else ""
        return f"{self.type_name} {self.shape[-2]} x {self.shape[-1]}{adapter}"


class Case(NamedTuple):
    """`function(kernels, turn, weights, *operands)` gives a list of arrays. Each turn takes other experts."""

    function: Callable[..., Sequence[Array]]
    weights: Any  # as a file has them
    operands: tuple[Any, ...]
    bytes: float = 0  # the least that it must move
    operations: float = 0
    turns: int = 1  # when it is timed, so that weights come from memory and not from a cache
    tolerance: float = TOLERANCE
    bounds: Any = None  # if given, the least and the most that each number of the first result may be


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@lru_cache(maxsize=3)
def weight_like(seed: int, matrix: Matrix, gain: float = 1) -> AnyWeight:
    if len(matrix.shape) == 1:
        return gain * (1 + normal(seed, *matrix.shape) / 4)  # type: ignore[return-value]
    *experts, rows, columns = matrix.shape
    base = random_weight(np.random.default_rng(seed), matrix.shape, matrix.type_name, gain * columns**-0.5)
    if not matrix.rank:
        return base
    factors: Any = normal(seed, *experts, matrix.rank, columns), normal(seed + 1, *experts, rows, matrix.rank) * gain
    return AdaptedWeight(base, LowRank(factors[0] * columns**-0.5, factors[1] * matrix.rank**-0.5, 0.5))


forget_weights = weight_like.cache_clear

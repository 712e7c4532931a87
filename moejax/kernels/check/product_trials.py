"""Trials of the operations that multiply by weights."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.errors import counted
from moejax.kernels import NO_EXPERT, ExpertChoice, Kernels
from moejax.kernels.check.cases import Case, Matrix, normal, weight_like
from moejax.kernels.tiles import Tiling

_DECODE_TURNS = 16


@dataclass(frozen=True)
class Products:
    """A trial of `matmul`, `experts`, `input_gradient` or `weight_gradient`."""

    operation: str
    matrices: tuple[Matrix, ...]
    tokens: int
    k: int  # 0 if they are dense
    dtype: str = "bfloat16"
    shared: bool = True  # a token has one input for all its experts
    gaps: bool = False  # an assignment has no expert
    tiling: Tiling | None = None

    def __str__(self) -> str:
        matrices = ", ".join(dict.fromkeys(map(str, self.matrices)))
        return f"{matrices}, for {counted(self.tokens, 'token')}"

    def _run(self, kernels: Kernels, turn: Array, weights: Any, x: Array, dy: Array, ids: Any, shares: Array) -> Any:
        experts = self.matrices[0].shape[0]
        if ids is not None:
            ids = jnp.where(ids == NO_EXPERT, ids, (ids + turn * self.k) % experts)
        operands = {
            "matmul": (x, weights, ids),
            "experts": (x, weights, None if ids is None else ExpertChoice(ids, shares)),
            "input_gradient": (dy, *weights, ids),
            "weight_gradient": (x, dy, ids, experts),
        }
        return jax.tree.leaves(kernels.run(self.operation, *operands[self.operation]))

    def case(self) -> Case:
        *experts, rows, columns = self.matrices[0].shape
        each, ids = (self.tokens, self.k) if self.k else (self.tokens,), None
        if self.k:
            order = np.argsort(normal(0, self.tokens, max(self.k, *experts)))
            ids = (order[:, : self.k] % experts).astype(np.int32)
            ids[-1, 1:2] = NO_EXPERT if self.gaps else ids[-1, 1:2]
        x = normal(1, *each[: 1 if self.shared else 2], columns).astype(self.dtype)
        operands = x, normal(2, *each, rows), ids, 1 + normal(3, *each) / 4
        weights = () if self.operation == "weight_gradient" else tuple(map(weight_like, range(9), self.matrices))
        moved = sum(plane.nbytes for plane in jax.tree.leaves(weights)) or 4 * experts[0] * rows * columns
        moved *= 1 if ids is None else len(np.unique(ids)) / experts[0]
        work = 2 * int(np.prod(each)) * sum(matrix.shape[-2] * matrix.shape[-1] for matrix in self.matrices)
        return Case(self._run, weights, operands, moved, work, _DECODE_TURNS if self.k and self.tokens == 1 else 1)

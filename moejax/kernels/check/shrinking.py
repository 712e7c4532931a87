"""From a call that a model makes to a trial of the same kernel: its widths and tiles, but few experts and rows."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from moejax.kernels.check.trials import Attention, DecodeLayer, Matrix, Products, Trial
from moejax.kernels.decode_layer import OPERATION
from moejax.kernels.dispatch import Target
from moejax.kernels.tile_sizes import dense_tiling, expert_tiling
from moejax.kernels.tiles import MOST_TOKENS_UNSORTED
from moejax.quant import FORMATS, Weight

_EXPERTS = 4
_MOST_WEIGHT_ROWS = 1 << 15  # of a vocabulary. They are enough to fill a card, as all would
_MOST_ATTENDING = 40  # tokens, which in groups of 8 heads make more than a block on any device
_MOST_KEYS = 1024
_MOST_DENSE_TOKENS = 512  # past which no table has another tiling


def _smaller(matrix: Matrix, experts: int = _EXPERTS) -> Matrix:
    if len(matrix.shape) == 3:
        return matrix._replace(shape=(experts, *matrix.shape[1:]))
    rows, *columns = matrix.shape
    return matrix._replace(shape=(min(rows, _MOST_WEIGHT_ROWS + rows % 1024), *columns))


def _products(target: Target, operation: str, x: Array, matrices: Sequence[Matrix], ids: Array | None) -> Products:
    among = all if operation == "matmul" and ids is None else any  # which takes dense floats apart from the packed
    floats = operation != "weight_gradient" and among(matrix.type_name not in FORMATS for matrix in matrices)
    smaller = tuple(map(_smaller, matrices))
    if ids is None:
        tiling = dense_tiling(target, len(x), floats)
        alike = [count for count in range(1, _MOST_DENSE_TOKENS) if dense_tiling(target, count, floats) == tiling]
        return Products(operation, smaller, min(alike, key=lambda n: abs(n - tiling.tokens - 3)), 0, x.dtype.name)
    tiling = expert_tiling(target, ids.size, matrices[0].shape[0], floats)
    # Sorted, some experts get a second tile.
    tokens, k = ids.shape if len(ids) <= MOST_TOKENS_UNSORTED else (2 * tiling.tokens + 3, 2)
    return Products(operation, smaller, tokens, k, x.dtype.name, x.ndim == 2, gaps=True, tiling=tiling)


def trial_of(target: Target, operation: str, operands: Sequence[Any]) -> Trial:
    x = operands[0]
    if operation == "attention":
        (rows, tokens, heads, head), (_, key_heads, capacity, _) = x.shape, operands[3].keys.shape
        rows, tokens, capacity = min(rows, 2), min(tokens, _MOST_ATTENDING), min(capacity, _MOST_KEYS)
        return Attention(rows, tokens, heads, key_heads, head, capacity, packed=operands[-1] is not None)
    if operation == OPERATION:
        _, weights, cache, _, settings = operands
        k, (*_, capacity, head) = settings.experts_per_token, cache.keys.shape
        matrices = tuple((role, _smaller(Matrix.of(weight), k)) for role, weight in sorted(weights.items()))
        tiling = expert_tiling(target, len(x) * k, weights["gate"].shape[0])
        return DecodeLayer(matrices, len(x), head, min(capacity, _MOST_KEYS), settings, tiling)
    if operation == "weight_gradient":
        _, dy, ids, experts = operands
        return _products(target, operation, x, [Matrix("F32", (experts, dy.shape[-1], x.shape[-1]))], ids)
    _, given, ids = operands
    stacks: Sequence[Weight] = [given] if operation == "input_gradient" else given
    return _products(target, operation, x, list(map(Matrix.of, stacks)), getattr(ids, "ids", ids))

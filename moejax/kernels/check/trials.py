"""From a call that a model makes to trials of the same kernel: its widths and tiles, but few experts and rows.

A trial describes one call of an operation, and makes random operands for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array

from moejax.kernels import Kernels
from moejax.kernels.attention import CACHE_BLOCK
from moejax.kernels.check.cases import Case, Matrix
from moejax.kernels.check.layer_trial import DecodeLayer
from moejax.kernels.check.mixer_trials import Attention, DeltaRule
from moejax.kernels.check.product_trials import Products
from moejax.kernels.check.unpacking_trial import Unpacking
from moejax.kernels.dispatch import Target
from moejax.kernels.matmul.pallas import FEWEST_TOKENS_TO_UNPACK, unpacks_whole
from moejax.kernels.tiles import MOST_TOKENS_UNSORTED, Tiling, dense_tiling, expert_tiling
from moejax.quant import FORMATS
from moejax.quant.layouts import SPAN

_EXPERTS = 4
_MOST_WEIGHT_ROWS = 1 << 15  # of a vocabulary. They are enough to fill a card, as all would
_MOST_ATTENDING = 40  # tokens, which in groups of 8 heads make more than a block on any device
_MOST_KEYS = 1024
_MOST_CHOSEN = 160  # keys of sparse attention, which make three blocks
_MOST_DENSE_TOKENS = 512  # past which no table has another tiling
_MOST_RECURRING = 140  # tokens, which make three chunks
_TWO_TILES = 131  # tokens, of which some experts then get over 64


@dataclass(frozen=True)
class Gradient:
    """A trial of the gradient of another trial's first result, with respect to all its float operands."""

    of: Products | Attention | DeltaRule

    @property
    def tiling(self) -> Tiling | None:
        return self.of.tiling

    def __str__(self) -> str:
        return str(self.of)

    def case(self) -> Case:
        forward = self.of.case()

        def run(kernels: Kernels, turn: Array, *operands: Any) -> list[Array]:
            result, take_back = jax.vjp(lambda *operands: forward.function(kernels, turn, *operands)[0], *operands)
            gradients = jax.tree.leaves(take_back(jax.random.normal(jax.random.key(0), result.shape, result.dtype)))
            return [gradient for gradient in gradients if gradient.dtype != jax.dtypes.float0]

        return forward._replace(function=run, bytes=2 * forward.bytes, operations=2 * forward.operations, turns=1)


Trial = Products | Attention | DeltaRule | DecodeLayer | Gradient | Unpacking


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


def _attention(operands: Sequence[Any]) -> Attention:
    (rows, tokens, heads, width), (_, key_heads, capacity, head) = operands[0].shape, operands[3].keys.shape
    capacity *= 1 if (pages := operands[6]) is None else pages.shape[1]
    rows, tokens, capacity = min(rows, 2), min(tokens, _MOST_ATTENDING), min(capacity, _MOST_KEYS)
    firsts, options = operands[-2:]
    trial = Attention(rows, tokens, heads, key_heads, head, capacity, packed=firsts is not None, latent=width - head)
    if options.blocks is not None:  # fewer than the trial's sequences have
        count = min(options.blocks.shape[-1], _MOST_CHOSEN // options.block_size + 1)
        trial = replace(trial, blocks=(count, options.block_size))
    return replace(trial, window=options.window, sinks=options.sinks is not None)


def _delta_rule(operands: Sequence[Any]) -> DeltaRule:
    heads, inputs, filters, *_, slots, _ = operands
    rows, tokens = inputs.channels.shape[:2]
    sizes = 1 if tokens == 1 else min(rows, 2), min(tokens, _MOST_RECURRING), replace(heads, count=min(heads.count, 2))
    return DeltaRule(*sizes, len(filters), slotted=slots is not None)


def _decode_layer(target: Target, operands: Sequence[Any]) -> DecodeLayer:
    x, weights, state, places, settings = operands
    k, (capacity, head) = settings.experts_per_token, (CACHE_BLOCK, 0) if settings.delta else state.keys.shape[2:]
    capacity *= 1 if settings.delta else places.pages.shape[1]
    matrices = tuple((role, _smaller(Matrix.of(weight), k)) for role, weight in sorted(weights.items()))
    tiling = expert_tiling(target, len(x) * k, weights["gate"].shape[0])
    return DecodeLayer(matrices, len(x), head, min(capacity, _MOST_KEYS), places.cos.shape[-1], settings, tiling)


def trial_of(target: Target, operation: str, operands: Sequence[Any]) -> Trial:
    match operation:
        case "attention":
            return _attention(operands)
        case "attention_gradient":
            trial = replace(_attention(operands), tokens=_MOST_ATTENDING, slotted=False)  # a lone token has no gradient
            return Gradient(replace(trial, capacity=max(trial.capacity, trial.tokens)))
        case "delta_rule":
            return _delta_rule(operands)
        case "delta_rule_gradient":
            return Gradient(_delta_rule(operands))
        case "decode_layer":
            return _decode_layer(target, operands)
        case "weight_gradient":
            x, dy, ids, experts = operands
            return _products(target, operation, x, [Matrix("F32", (experts, dy.shape[-1], x.shape[-1]))], ids)
    x, given, ids = operands
    weights, ids = [given] if operation == "input_gradient" else given, getattr(ids, "ids", ids)
    matrices = list(map(Matrix.of, weights))
    is_dense_product = ids is None and operation in ("matmul", "input_gradient")
    if is_dense_product and any(unpacks_whole(target, len(x), weight) for weight in weights):
        return Products(operation, tuple(map(_smaller, matrices)), FEWEST_TOKENS_TO_UNPACK, 0, x.dtype.name)
    if operation == "experts_gradient":  # which has one size of tile, and always sorts
        return Gradient(Products("experts", tuple(map(_smaller, matrices)), _TWO_TILES, 2, x.dtype.name, gaps=True))
    return _products(target, operation, x, matrices, ids)


def unpacking_trials(trial: Trial) -> list[Unpacking]:
    """One for each packed type that the trial has. They are few, since a type is unpacked alike in every tiling."""
    match trial:
        case Gradient(forward):
            return [replace(each, operation="input_gradient") for each in unpacking_trials(forward)]
        case DecodeLayer():
            kinds = [Unpacking("matmul", matrix.type_name) for _, matrix in trial.weights]
        case Products():
            operation = "input_gradient" if trial.operation == "input_gradient" else "matmul"
            tokens = FEWEST_TOKENS_TO_UNPACK if trial.tokens >= FEWEST_TOKENS_TO_UNPACK and not trial.k else SPAN
            kinds = [Unpacking(operation, matrix.type_name, tokens) for matrix in trial.matrices]
        case _:
            return []
    return [each for each in dict.fromkeys(kinds) if each.type_name in FORMATS]

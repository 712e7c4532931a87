"""Packing a matrix 32 columns at a time, each step making up for the errors of the steps before it.

With H the covariance of a matrix's inputs, errors E cost trace(E H Eᵀ) in its outputs. Write H = A S Aᵀ, with S
block-diagonal and A block-triangular with ones on its diagonal. The cost is then a sum over steps: how far each is
from its weights plus the earlier errors times A, as S measures it. So that sum is what the search is given to round.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32, UInt8

from moejax.jax_settings import numpy_rules
from moejax.quant.blocks import BlockFormat
from moejax.quant.encode import Encoded, pack
from moejax.quant.search import EFFORTS
from moejax.quant.search.fitting import fit_groups, units_for
from moejax.quant.search.grids import KEEPING, Weights, grid_of, kept
from moejax.quant.triangular import unit_lower_inverse

COMPENSATED_TYPES = frozenset(EFFORTS)  # Q8_0 errs no more than the rounding of the activations that it meets
# Columns. The steps of a span stay together, since they may share a block. With a fixed tile of rows, one program
# for each type serves matrices of every shape.
_STEP, _SPAN, _ROWS = 32, 256, 256
_STEPS = _SPAN // _STEP
_dot = partial(jnp.matmul, precision="highest")


class Feedback(NamedTuple):
    """Columns are padded to whole spans, and stand in the order of rising variance. The last are rounded first."""

    order: Int32[Array, "spans steps"]  # where each step lies in the matrix
    carry: Float32[Array, "spans spans span span"]  # Aᵀ: into a span's columns, from another's
    importance: Float32[Array, "spans span"]  # the diagonal of S
    variance: Float32[Array, "spans span"]  # the diagonal of H


@jax.jit
@numpy_rules()
def feedback_for(covariance: Float32[Array, "columns columns"]) -> Feedback:
    """`covariance` must be positive definite."""
    columns, spans = len(covariance), -(-len(covariance) // _SPAN)
    padding = jnp.arange(size := spans * _SPAN) >= columns
    covariance = jnp.pad(covariance, (0, size - columns)) + jnp.diag(padding)
    by_step = (jnp.diag(covariance) * ~padding).reshape(spans, _STEPS, _STEP).sum(axis=-1)
    order = (jnp.argsort(by_step, axis=1) + _STEPS * jnp.arange(spans)[:, None])[jnp.argsort(by_step.sum(axis=1))]
    steps, count = order.ravel().astype(jnp.int32), order.size
    covariance = covariance.reshape(count, _STEP, count, _STEP)[steps][:, :, steps].reshape(size, size)
    upper = lax.linalg.cholesky(covariance, symmetrize_input=False).T.reshape(count, _STEP, size)
    own = upper.reshape(count, _STEP, count, _STEP)[jnp.arange(count), :, jnp.arange(count)]
    diagonal = jnp.diagonal(own, axis1=1, axis2=2)[..., None]
    inverse = (unit_lower_inverse((own / diagonal).mT) / diagonal).mT
    carry = _dot(inverse, upper).reshape(spans, _SPAN, spans, _SPAN).swapaxes(1, 2)
    importance, variance = (each.reshape(spans, _SPAN) for each in (jnp.square(own).sum(axis=1), jnp.diag(covariance)))
    return Feedback(steps.reshape(order.shape), carry, importance, variance)


class _Span(NamedTuple):
    weights: Float32[Array, "steps step rows"]
    targets: Float32[Array, "steps step rows"]  # with the errors of the other spans
    carry: Float32[Array, "steps step span"]
    importance: Float32[Array, "steps step"]
    places: Int32[Array, " steps"]  # in the span


@jax.jit
@numpy_rules()
def _in_order(values: Float32[Array, "rows columns"], feedback: Feedback) -> tuple[Array, Array, Array]:
    """The weights by span, room for their errors, and the sum of their squares times their inputs' variance."""
    weights = values.T.reshape(-1, _STEP, _ROWS)[feedback.order].reshape(-1, _SPAN, _ROWS)
    return weights, jnp.zeros_like(weights), (jnp.square(weights) * feedback.variance[..., None]).sum()


@partial(jax.jit, donate_argnums=1)
@numpy_rules()
def _reach(weights: Array, errors: Array, latest: Array, feedback: Feedback, at: Array) -> tuple[Array, _Span]:
    """Records `latest`, the errors of the span after `at`, and prepares span `at` for encoding."""
    errors = lax.dynamic_update_index_in_dim(errors, latest, at + 1, 0)
    targets = lax.fori_loop(
        at + 1, len(weights), lambda done, sums: sums + _dot(feedback.carry[at, done], errors[done]), weights[at]
    )
    parts = weights[at], targets, feedback.carry[at, at], feedback.importance[at]
    weights, targets, carry, importance = (part.reshape(_STEPS, _STEP, *part.shape[1:]) for part in parts)
    return errors, _Span(weights, targets, carry, importance, feedback.order[at] % _STEPS)


@partial(jax.jit, static_argnums=0, compiler_options=KEEPING)
@numpy_rules()
def _encode_span(
    block_format: BlockFormat, span: _Span
) -> tuple[UInt8[Array, "rows bytes"], Float32[Array, "span rows"], Float32[Array, ""]]:
    """Returns the span's bytes, its errors, and the cost of those errors."""

    def grouped(targets: Array, importance: Array) -> tuple[Weights, Weights]:
        both = targets, jnp.broadcast_to(importance[..., None], targets.shape)
        shape = -1, *grid_of(block_format).group_shape, _ROWS
        return kept(tuple(each.reshape(shape).swapaxes(0, 2) for each in both))  # type: ignore[return-value]

    def step(errors: Array, at: Array) -> tuple[Array, Any]:
        targets = span.targets[at] + _dot(span.carry[at], errors.reshape(_SPAN, _ROWS))
        found = fit_groups(block_format, *grouped(targets, span.importance[at]), units)
        error = kept(span.weights[at] - kept(found.decoded).swapaxes(0, 2).reshape(_STEP, _ROWS))
        return lax.dynamic_update_index_in_dim(errors, error, at, 0), kept((found.bits, found.error))

    units = units_for(block_format, *grouped(span.targets, span.importance)) if block_format.sub_scales else None
    errors, (bits, costs) = lax.scan(step, jnp.zeros_like(span.weights), jnp.arange(_STEPS), reverse=True)
    blocks, back = _SPAN // block_format.block_size, jnp.argsort(span.places)

    def as_blocks(name: str) -> Array:
        by_block = bits[name][back].reshape(blocks, -1, _ROWS)[:, : block_format.fields[name].count]
        return kept(by_block.swapaxes(0, 1).reshape(-1, blocks * _ROWS))

    data = pack(block_format, {name: as_blocks(name) for name in bits}).reshape(blocks, _ROWS, -1)
    return data.swapaxes(0, 1).reshape(_ROWS, -1), errors.reshape(_SPAN, _ROWS), costs.sum()


def encode_compensated(
    values: Float[np.ndarray, "rows columns"], block_format: BlockFormat, feedback: Feedback
) -> Encoded:
    """Each row is searched alone, and always by the same program."""
    (rows, columns), spans = values.shape, len(feedback.order)
    places, tiles, costs, energies = np.asarray(feedback.order)[:, 0] // _STEPS, [], [], []
    for start in range(0, rows, _ROWS):
        tile, parts = np.zeros((_ROWS, spans * _SPAN), np.float32), {}
        tile[: rows - start, :columns] = values[start : start + _ROWS]
        (weights, errors, energy), latest = _in_order(tile, feedback), jnp.zeros((_SPAN, _ROWS), jnp.float32)
        for at in reversed(range(spans)):
            errors, span = _reach(weights, errors, latest, feedback, np.int32(at))
            parts[places[at]], latest, cost = _encode_span(block_format, span)
            costs.append(cost)
        tiles.append(np.hstack([parts[place] for place in range(spans)]))
        energies.append(energy)
    data = np.vstack(tiles)[:rows, : columns // block_format.block_size * block_format.block_bytes]
    return Encoded(data, sum(map(float, costs)), sum(map(float, energies)))

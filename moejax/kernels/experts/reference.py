"""Plain XLA, for any device: a tile of tokens at a time goes through its expert, and is added to the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.experts.gating import SWIGLU, Gating
from moejax.kernels.formulas import XLA, Formulas
from moejax.kernels.matmul import reference as matmul
from moejax.kernels.router import ExpertChoice
from moejax.quant import AdaptedWeight, AnyWeight


def unfused(
    multiply: Callable[..., list[Array]],
    formulas: Formulas,
    x: Array,
    weights: tuple[AnyWeight, ...],
    choice: ExpertChoice | None,
    gating: Gating = SWIGLU,
) -> Array:
    ids = None if choice is None else choice.ids
    gates, ups = multiply(x, weights[:2], ids)
    (outputs,) = multiply(gating.hidden(formulas, gates, ups, ids), weights[2:], ids)
    outputs = gating.outputs(outputs, ids)
    return outputs if choice is None else formulas.weighted_sum(outputs, choice.weights)


def run(x: Array, weights: tuple[Any, ...], choice: ExpertChoice | None) -> Array:
    if choice is None or any(isinstance(weight, AdaptedWeight) for weight in weights):
        return unfused(partial(matmul.with_updates, matmul.run), XLA, x, weights, choice)
    (gate, up, down), tiles = weights, matmul.small_tiles(choice.ids, weights[0].shape[0])
    assignments = jnp.where(tiles.assignments < 0, choice.ids.size, tiles.assignments)  # a spare slot's lies outside
    tokens, shares = assignments // choice.ids.shape[1], jnp.append(choice.weights, 0)[assignments]

    def through_expert(expert: Array, tokens: Array) -> Array:
        rows = jnp.asarray(x).at[tokens].get(mode="fill", fill_value=0)
        hidden = XLA.swiglu(matmul.times(rows, gate, expert), matmul.times(rows, up, expert))
        return matmul.times(hidden, down, expert)

    @jax.checkpoint  # or a gradient would keep every decoded expert
    def add_tile(total: Array, tile: tuple[Array, ...]) -> tuple[Array, None]:
        live, expert, tokens, shares = tile
        outputs = lax.cond(live, through_expert, lambda *_: jnp.zeros((len(tokens), x.shape[1]), "f"), expert, tokens)
        return total.at[tokens].add(shares[:, None] * outputs, mode="drop"), None

    return lax.scan(add_tile, jnp.zeros(x.shape, jnp.float32), (tiles.live, tiles.experts, tokens, shares))[0]

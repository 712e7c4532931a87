"""How much each type would add to the KL divergence, tensor by tensor.

With labels drawn from the model's own predictions, the squared gradient G² of their loss estimates the curvature of
the divergence. An error E in the weights then costs the sum of (G E)² / 2, for each token.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32
from tqdm.auto import tqdm

from moejax.compress.queue import convert
from moejax.compress.walk import INTO_MIXER, OUT_OF_MIXER, Walk, through_layer
from moejax.jax_settings import numpy_rules
from moejax.kernels.native.library import thread_count
from moejax.model.decoder import begin
from moejax.model.ends import Ends
from moejax.model.inputs import Tokens
from moejax.model.parts import Hidden, Setup, Weights
from moejax.model.trip import Trip
from moejax.model.weights import WeightName
from moejax.quant import FORMATS
from moejax.quant.compensate import COMPENSATED_TYPES

Costs = dict[WeightName, dict[str, float]]
_CHUNKS, _TOKENS = 16, 256  # the most that go through the backward pass
_SAMPLED_WEIGHTS = 96 * 256  # of each tensor
# What compensation leaves of the error, measured on held-out text.
_LEFT = dict.fromkeys((*INTO_MIXER, *OUT_OF_MIXER), 0.45) | {"down": 0.8, "shared_down": 0.8, "embedding": 0.8}
_USUALLY_LEFT = 0.55


@partial(jax.jit, static_argnums=0)
@numpy_rules()
def _forward(setup: Setup, weights: Weights, x: Hidden, trip: Trip) -> Hidden:
    return through_layer(setup, weights, x.astype(jnp.float32), trip).x


@partial(jax.jit, static_argnums=0)
@numpy_rules()
def _backward(setup: Setup, weights: Weights, x: Hidden, trip: Trip, from_above: Hidden) -> tuple[Weights, Hidden]:
    return jax.vjp(partial(_forward, setup, trip=trip), weights, x.astype(jnp.float32))[1](from_above)


@partial(jax.jit, static_argnums=0)
@numpy_rules()
def _from_sampled_labels(setup: Setup, weights: Weights, x: Hidden) -> tuple[Weights, Hidden]:
    def add_chunk(total: Weights, chunk: tuple[Array, Array]) -> tuple[Weights, Array]:
        logits, pull = jax.vjp(lambda used, x: Ends(setup, {**weights, **used}).logits(x), used, chunk[0])
        labels = jax.nn.one_hot(jax.random.categorical(chunk[1], logits), logits.shape[-1], dtype=logits.dtype)
        own, below = pull(jax.nn.softmax(logits) - labels)
        return jax.tree.map(jnp.add, total, own), below

    used = {role: weights[role] for role in weights if role != "embedding" or setup.config.tied_embeddings}
    return lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, used), (x, jax.random.split(jax.random.key(0), len(x))))


@partial(jax.jit, static_argnums=0)
@numpy_rules()
def _with_look_up(setup: Setup, weights: Weights, tokens: Tokens, from_above: Hidden, of_head: Weights) -> Weights:
    (of_table,) = jax.vjp(lambda weights: begin(Ends(setup, weights), tokens)[0], weights)[1](from_above)
    return {role: gradient + of_head.get(role, 0) for role, gradient in of_table.items()}


def _gradients(walk: Walk) -> Iterator[tuple[int | None, Mapping[str, Any], Any, int]]:
    """From the last layer to the first, and then the rest: weights, their gradients, and the number of tokens."""
    chosen = np.unique(np.linspace(0, len(walk.chunks) - 1, _CHUNKS).round().astype(int))
    ids, setup, count = walk.chunks[chosen, :_TOKENS], walk.setup, walk.setup.config.layer_count
    tokens = Tokens(ids)  # type: ignore[arg-type]
    x, trip, _ = begin(Ends(setup, walk.placed(walk.read(None, "BF16"))), tokens)
    inputs = []
    with tqdm(
        desc="Measuring", total=4 * count, bar_format="{l_bar}{bar}| {remaining}", leave=False, disable=None
    ) as bar:
        for layer in range(count):
            inputs.append(x.astype(jnp.bfloat16))
            x = _forward(setup, walk.placed(walk.read(layer, "BF16")), x, trip)
            walk.require_finite(x, layer)
            bar.update()
        of_head, x = jax.device_get(_from_sampled_labels(setup, walk.placed(walk.read(None, "BF16")), x))
        for layer in reversed(range(count)):
            floats = walk.read(layer, "BF16")
            gradients, x = _backward(setup, walk.placed(floats), inputs.pop(), trip, x)
            yield layer, floats, gradients, ids.size
            del floats, gradients  # before the next are read
            bar.update(3)
    floats = walk.read(None, "BF16")
    yield None, floats, _with_look_up(setup, walk.placed(floats), tokens, x, of_head), ids.size


@partial(jax.jit, static_argnums=2)
@numpy_rules()
def _stakes(
    weights: Float[Array, "*experts rows columns"], gradients: Float[Array, "*experts rows columns"], block: int
) -> tuple[Float32[Array, "matrices rows blocks"], Float32[Array, "matrices blocks block"]]:
    """What is at stake in each block if its errors are in proportion to its weights, and the curvature by column."""

    def of_matrix(both: tuple[Array, Array]) -> tuple[Array, Array]:
        squares, curvature = (jnp.square(each.astype(jnp.float32)) for each in both)
        return squares.mean(axis=-1) * curvature.sum(axis=-1), curvature.sum(axis=0)

    shape = -1, weights.shape[-2], weights.shape[-1] // block, block
    return lax.map(of_matrix, (weights.reshape(shape), gradients.reshape(shape)))


def _activation_error(values: np.ndarray, importance: np.ndarray, block: int) -> float:
    """Kernels round a block of activations to 8 bits of its greatest, so one outlier blurs all the others."""
    values, importance = values.reshape(-1, block), importance.reshape(-1, block)
    greatest = importance.max(axis=1) + 8 * importance.mean(axis=1)
    return float(greatest @ np.square(values).sum(axis=1)) / (12 * 127**2)


def _costs_of(role: str, weights: Any, gradients: Array, types: Sequence[str], tokens: int) -> dict[str, float]:
    """From a sample of blocks, each drawn in proportion to its stake and really encoded."""
    block = max(FORMATS[name].block_size for name in types)
    stakes, by_column = (np.asarray(each, float) for each in _stakes(weights, gradients, block))
    running = stakes.cumsum()
    if not (total := running[-1]) > 0:  # a NaN is passed on, for the caller to refuse
        return dict.fromkeys(types, float(total))
    count = _SAMPLED_WEIGHTS // block
    drawn = np.searchsorted(running, (np.arange(count) + 0.5) * total / count)
    matrix, _, place = np.unravel_index(drawn, stakes.shape)
    values, importance = weights.reshape(-1, block)[drawn].astype(np.float32), by_column[matrix, place]
    importance /= importance.sum(axis=1, keepdims=True) * np.square(values, dtype=float).mean(axis=1, keepdims=True)

    def cost(name: str) -> float:
        error = convert(values.reshape(1, -1), name, importance.ravel()).squared_error
        error *= _LEFT.get(role, _USUALLY_LEFT) if name in COMPENSATED_TYPES else 1
        return (error + _activation_error(values, importance, FORMATS[name].block_size)) * total / (2 * tokens * count)

    with ThreadPoolExecutor(thread_count()) as pool:
        return dict(zip(types, pool.map(cost, types), strict=True))


def measure_costs(walk: Walk, options: Mapping[WeightName, Sequence[str]]) -> Costs:
    """Of each option, in nats for each token. Where there is no choice, nothing is measured."""
    costs = {name: dict.fromkeys(types, 0.0) for name, types in options.items()}
    for layer, floats, gradients, tokens in _gradients(walk):
        for role in floats:
            if len(types := options[layer, role]) > 1:
                costs[layer, role] = _costs_of(role, floats[role], gradients[role], types, tokens)
                walk.require_finite(np.array([*costs[layer, role].values()]), layer)
        del floats, gradients
    return costs

"""How much each type would add to the KL divergence, tensor by tensor.

With labels drawn from the model's own predictions, the squared gradient G² of their loss estimates the curvature of
the divergence. An error E in the weights then costs the sum of (G E)² / 2, for each token.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32

from moejax.compress.calibration import CalibrationPass
from moejax.compress.queue import convert
from moejax.decoder import Decoder
from moejax.decoder.backward import Backpropagation, Carry, Parameters, add, with_parameters
from moejax.decoder.programs import call_program
from moejax.jax_settings import numpy_rules
from moejax.kernels.native.library import thread_count
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden
from moejax.progress import progress
from moejax.quant import FORMATS
from moejax.quant.compensate import COMPENSATED_TYPES
from moejax.roles import MIXER_INPUTS, MIXER_OUTPUTS, WeightName

Costs = dict[WeightName, dict[str, float]]
_CHUNKS, _TOKENS = 16, 256  # the most that go through the backward pass
_SAMPLED_WEIGHTS = 96 * 256  # of each tensor
# What compensation leaves of the error, measured on held-out text.
_LEFT = dict.fromkeys((*MIXER_INPUTS, *MIXER_OUTPUTS), 0.45) | {"down": 0.8, "shared_down": 0.8, "embedding": 0.8}
_USUALLY_LEFT = 0.55


def _from_sampled_labels(head: Decoder, weights: Parameters, x: Hidden) -> tuple[Parameters, Hidden]:
    """The head's gradients for labels sampled from its own predictions. Chunks go one at a time, to save memory."""
    used = {role: weights[role] for role in weights if role != "embedding" or head.config.tied_embeddings}

    def add_chunk(total: Parameters, chunk: tuple[Array, Array]) -> tuple[Parameters, Array]:
        hidden, key = chunk
        logits, pull_back = jax.vjp(lambda used, x: with_parameters(head, used).logits(x), used, hidden)
        labels = jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1], dtype=logits.dtype)
        of_weights, of_hidden = pull_back(jax.nn.softmax(logits) - labels)
        return add(total, of_weights), of_hidden

    keys = jax.random.split(jax.random.key(0), len(x))
    of_used, of_x = lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, used), (x, keys))
    return jax.tree.map(jnp.zeros_like, weights) | of_used, of_x


def _gradients(text_pass: CalibrationPass) -> Iterator[tuple[int | None, Mapping[str, Any], Any, int]]:
    """Yields each layer's number, weights, gradients and token count, from the last layer back, and then the rest."""
    chosen = np.unique(np.linspace(0, len(text_pass.chunks) - 1, _CHUNKS).round().astype(int))
    ids, count = text_pass.chunks[chosen, :_TOKENS], text_pass.model.config.layer_count
    floats: dict[str, Any] = {}  # of the part that is in memory
    numbers = itertools.count()

    def read_part(layer: int | None) -> tuple[Any, Parameters]:
        floats.clear()
        floats.update(text_pass.read(layer, "BF16"))
        bar.update(layer is not None)
        return text_pass.part(layer, floats)

    def kept_as(carry: Carry) -> Carry:
        layer = next(numbers)
        text_pass.require_finite(carry.x, layer - 1 if layer else None)
        return carry._replace(x=carry.x.astype(jnp.bfloat16))

    def of_loss(carry: Carry) -> tuple[Parameters, Carry]:
        text_pass.require_finite(carry.x, count - 1)
        of_head, of_x = jax.device_get(call_program(_from_sampled_labels, *read_part(None), carry.x))
        return of_head, Carry(of_x, None)

    backpropagation, form = Backpropagation(text_pass.model.runtime, read_part), "{l_bar}{bar}| {remaining}"
    with progress(desc="Measuring", total=4 * count, bar_format=form) as bar:
        for layer, gradients in backpropagation.gradients(Batch.of(ids), of_loss, kept_as):
            yield layer, floats, gradients, ids.size
            del gradients  # before the next are made
            bar.update(0 if layer is None else 2)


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
    """Estimates each type's cost by encoding a sample of blocks, drawn in proportion to their stakes."""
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


def measure_costs(text_pass: CalibrationPass, options: Mapping[WeightName, Sequence[str]]) -> Costs:
    """Each option's cost, in nats per token. A tensor with only one option is not measured."""
    costs = {name: dict.fromkeys(types, 0.0) for name, types in options.items()}
    for layer, floats, gradients, tokens in _gradients(text_pass):
        for role in floats:
            if len(types := options[layer, role]) > 1:
                costs[layer, role] = _costs_of(role, floats[role], gradients[role], types, tokens)
                text_pass.require_finite(np.array([*costs[layer, role].values()]), layer)
        del floats, gradients
    return costs

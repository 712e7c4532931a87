"""What the TPU's products cost at the real sizes, counted in their jaxprs. No kernel runs."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shaped
from jax.extend.core import Literal, jaxprs_in_params

from moejax.checkpoints.presets import PRESETS
from moejax.kernels import NO_EXPERT, ExpertChoice, experts, matmul
from moejax.kernels.input_gradient import input_gradient
from moejax.quant import FORMATS, TPU_TILES, AdaptedWeight, LowRank, PackedWeight
from moejax.quant.layouts import plane_shapes
from tests.support.tpu_rules import absent_kernels

TOKENS = 2048


def packed_stack(count, rows, columns):
    planes = plane_shapes(FORMATS["Q4_K"], TPU_TILES, rows, columns)
    planes = tuple(Shaped((count, *plane), jnp.uint32) for plane in planes)
    return PackedWeight(planes, FORMATS["Q4_K"], rows, columns, TPU_TILES)


def count_flops(jaxpr, known=()):
    """Of all products. Whatever follows from the `known` values is worked out, to learn the sizes of grids."""
    values, total = dict(known), 0
    for equation in jaxpr.eqns:
        inputs = [v.val if isinstance(v, Literal) else values.get(v) for v in equation.invars]
        name, params = equation.primitive.name, equation.params
        inner = list(jaxprs_in_params(params))
        assert name != "while"
        if name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            total += 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[a] for a in summed)
        elif name == "pallas_call":
            dynamic = iter(inputs)
            steps = [size if isinstance(size, int) else int(next(dynamic)) for size in params["grid_mapping"].grid]
            total += math.prod(steps) * count_flops(params["jaxpr"])
        elif name in ("jit", "custom_vjp_call"):
            total += count_flops(inner[0], zip(inner[0].invars, inputs, strict=True))
        else:
            total += params.get("length", 1) * sum(map(count_flops, inner))
        if known and name != "pallas_call" and all(value is not None for value in inputs):
            results = equation.primitive.bind(*inputs, **params)
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
    return total


def routing(rng, config, even):
    count, k = config.expert_count, config.experts_per_token
    if even:
        return np.arange(TOKENS * k, dtype=np.int32).reshape(TOKENS, k) % count
    return rng.random((TOKENS, count)).argsort(axis=1)[:, :k].astype(np.int32)


def spent_over_useful(chip, config, ids, devices):
    """On the first device, for the layer and for the gradients of its gate's and its down's inputs."""
    kernels, own = absent_kernels(chip, devices), config.expert_count // devices
    hidden, width, ids = config.hidden_size, config.expert_width, np.where(ids < own, ids, NO_EXPERT)
    gate, down = packed_stack(own, width, hidden), packed_stack(own, hidden, width)
    useful = 2 * int((ids != NO_EXPERT).sum()) * hidden * width

    def flops(function, *operands):
        closed = jax.make_jaxpr(function)(ids, *operands)
        known = [(closed.jaxpr.invars[0], ids), *zip(closed.jaxpr.constvars, closed.consts, strict=True)]
        return count_flops(closed.jaxpr, known)

    def layer(ids, x, shares, *weights):
        return experts(kernels, x, *weights, ExpertChoice(ids, shares))

    def backward(ids, dy, weight):
        return input_gradient(kernels, dy, weight, ids)

    floats = partial(Shaped, dtype=jnp.float32)
    return (
        flops(layer, Shaped((TOKENS, hidden), jnp.bfloat16), floats(ids.shape), gate, gate, down) / (3 * useful),
        flops(backward, floats((*ids.shape, width)), gate) / useful,
        flops(backward, floats((*ids.shape, hidden)), down) / useful,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("model", "devices"), [("30b", 1), ("30b", 4), ("235b", 16)])
def test_experts_spend_flops_only_on_their_live_tiles(rng, model, devices):
    config = PRESETS[model]
    assert spent_over_useful("v5e", config, routing(rng, config, even=True), devices) == (1, 1, 1)
    ids = routing(rng, config, even=False)
    loads = np.bincount(ids.ravel())[: config.expert_count // devices]
    padded = np.ceil(loads / 128).sum() * 128 / loads.sum()
    np.testing.assert_allclose(spent_over_useful("v5e", config, ids, devices), padded)


def equations_outside_kernels(jaxpr):
    for equation in jaxpr.eqns:
        inner = [] if equation.primitive.name == "pallas_call" else list(jaxprs_in_params(equation.params))
        yield from (found for each in inner for found in equations_outside_kernels(each))
        if not inner:
            yield equation


@pytest.mark.parametrize(("tokens", "rank"), [(1, 16), pytest.param(TOKENS, 3, marks=pytest.mark.slow)])
def test_an_adapters_factors_are_neither_padded_nor_copied(tokens, rank):
    kernels, count, rows, columns = absent_kernels("v5e"), 120, 768, 2048  # no other array has an axis of 120

    def loss(x, a, b, base, ids):
        return matmul(kernels, x, [AdaptedWeight(base, LowRank(a, b, 2.0))], ids)[0].var()

    floats = [Shaped(s, jnp.float32) for s in [(tokens, columns), (count, rank, columns), (count, rows, rank)]]
    operands = *floats, packed_stack(count, rows, columns), Shaped((tokens, 8), jnp.int32)
    stacks = {
        (equation.primitive.name, result.aval.shape)
        for equation in equations_outside_kernels(jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(*operands).jaxpr)
        for result in equation.outvars
        if result.aval.ndim == 3 and result.aval.shape[0] == count
    }
    # The kernels give the two gradients. Swapping b's axes only names the layout that XLA has given it.
    gradients = {("pallas_call", (count, rank, columns)), ("pallas_call", (count, rank, rows))}
    assert stacks == gradients | {("transpose", (count, rank, rows)), ("transpose", (count, rows, rank))}

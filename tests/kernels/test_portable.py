"""The reference is also the path for devices without kernels, so its memory and work are held at the real size."""

import math

import jax
import jax.extend
import pytest

from moejax.kernels import Kernels
from moejax.parallel import Partition
from tests.support.full_size import operation, outline_of

MB = 10**6


def on_the_reference(name, tokens, layers=2, layout="reference"):
    """`layout` is the backend that the weights were loaded for."""
    outline = outline_of("30b", "Q4_K_M", layers)
    return operation(Partition(Kernels("reference")), outline, name, tokens, layout)


def temporary_bytes(function, operands, donated=()):
    return jax.jit(function, donate_argnums=donated).lower(*operands).compile().memory_analysis().temp_size_in_bytes


def product_flops(jaxpr):
    """XLA's own count takes a loop's body once."""
    total = 0
    for equation in jaxpr.eqns:
        assert equation.primitive.name != "while"
        if equation.primitive.name == "dot_general":
            summed = (equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        inner = map(product_flops, jax.extend.core.jaxprs_in_params(equation.params))
        total += equation.params.get("length", 1) * max(inner, default=0)
    return total


@pytest.mark.parametrize("tokens", [1, 2, 17, 128, 2047, 2048])
@pytest.mark.parametrize(("name", "matrices"), [("experts", 3), ("product", 1)])
def test_work_follows_the_routed_tokens(name, matrices, tokens):
    function, operands, _ = on_the_reference(name, tokens)
    routed = 2 * tokens * 8 * matrices * 2048 * 768
    print(ratio := product_flops(jax.make_jaxpr(function)(*operands).jaxpr) / routed)
    assert 1 <= ratio <= 2


@pytest.mark.parametrize("layout", ["reference", "gpu", "tpu"])
def test_an_expert_layers_gradient_holds_few_decoded_experts(layout):
    layer, (x, *weights, choice), _ = on_the_reference("experts", 2048, layout=layout)

    def loss(x, shares, weights, ids):
        return layer(x, *weights, choice._make([ids, shares])).var()

    print(size := temporary_bytes(jax.grad(loss, (0, 1)), (x, choice.weights, weights, choice.ids)))
    assert size < 256 * MB  # decoded, the layer has 2,416


@pytest.mark.exhaustive
def test_decoding_48_layers_in_one_program_holds_few_decoded_matrices():
    print(size := temporary_bytes(*on_the_reference("step", 1, layers=48)))
    assert size < 256 * MB

"""On every instruction set, a token's bits do not depend on how many others a kernel takes with it."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from moejax.kernels import ExpertChoice, Kernels, KeysAndValues, attention, experts, matmul
from moejax.kernels.native import FORMULAS
from moejax.kernels.native.library import instruction_sets, library
from tests.support.weights import KINDS, every_type, ragged_columns, random_weight, with_random_update

pytestmark = pytest.mark.parametrize("kernels", instruction_sets(library()), indirect=True)
EDGES = [0, 1, 3, 7, 30, 100]  # loops differ for one token, a few, a batch and several batches


def in_pieces(function, *by_token):
    return np.concatenate([function(*(array[start:stop] for array in by_token)) for start, stop in pairwise(EDGES)])


@pytest.mark.parametrize("name", every_type([*KINDS, "F32", "BF16"]))
def test_products(rng, kernels, name):
    weight = kernels.place(random_weight(rng, (40, 512 + ragged_columns(name)), name)[0])
    x = rng.standard_normal((EDGES[-1], weight.shape[1]), np.float32)
    run = jax.jit(lambda weight, x: matmul(kernels, x, [weight])[0])
    assert_array_equal(in_pieces(partial(run, weight), x), run(weight, x))


@pytest.mark.parametrize("rank", [0, 5])
def test_experts_fused_or_not(rng, kernels, rank):
    shapes = {"Q4_K": (3, 96, 256), "Q6_K": (3, 96, 256), "Q8_0": (3, 256, 96)}
    weights = [kernels.place(random_weight(rng, shape, name)[0]) for name, shape in shapes.items()]
    weights = [with_random_update(rng, weight, rank) if rank else weight for weight in weights]
    x, shares = rng.standard_normal((EDGES[-1], 256), np.float32), rng.random((EDGES[-1], 2), np.float32)
    ids = np.argsort(rng.random((EDGES[-1], 3)))[:, :2].astype(np.int32)

    def run(kernels, x, ids, shares):
        return jax.jit(partial(experts, kernels))(x, *weights, ExpertChoice(ids, shares))

    whole = run(kernels, x, ids, shares)
    assert_array_equal(in_pieces(partial(run, kernels), x, ids, shares), whole)
    assert_array_equal(run(Kernels("cpu", fused=False), x, ids, shares), whole)


@pytest.mark.parametrize(("size", "dtype"), [(64, jnp.bfloat16), (72, jnp.float32)])
def test_attention_in_chunks_and_token_by_token(rng, kernels, size, dtype):
    queries, keys, values = (rng.standard_normal((1, 530, heads, size), np.float32) for heads in (3, 1, 1))
    empty = KeysAndValues(*[jnp.zeros((1, 1, 640, size), dtype)] * 2)

    def run(cache, start, stop):
        own = (array[:, start:stop] for array in (queries, keys, values))
        return attention(kernels, *own, cache, np.int32([start]), np.int32([stop]), 0.2)

    whole, cache = run(empty, 0, 530)[0], empty
    for start, stop in pairwise([0, 1, 255, 256, 257, 511, 512, 513, 530]):  # across two stretches' ends
        piece, cache = run(cache, start, stop)
        assert_array_equal(piece, whole[:, start:stop])


def _rotated(x, cos, sin):
    turned = (x[..., :17] + 1j * x[..., 17:34]) * (cos + 1j * sin)
    return np.concatenate([turned.real, turned.imag, x[..., 34:]], axis=-1)


# The shape of each operand for one token, and the definition.
DEFINITIONS = {
    "rms_norm": ([(37,)], lambda x: x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * np.arange(37)),
    "rotate": ([(3, 37), (1, 17), (1, 17)], _rotated),
    "swiglu": ([(37,), (37,)], lambda gates, ups: gates / (1 + np.exp(-gates)) * ups),
    "weighted_sum": ([(3, 37), (3,)], partial(np.einsum, "tkc,tk->tc")),
    "softmax": ([(37,)], lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    "logsumexp": ([(1001,)], lambda x: np.log(np.exp(x).sum(-1))),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_light_operations_follow_their_definitions(rng, kernels, name):
    shapes, definition = DEFINITIONS[name]
    operands = [3 * rng.standard_normal((EDGES[-1], *shape), np.float32) for shape in shapes]
    settings = {"scale": np.arange(37, dtype=np.float32), "epsilon": 0.1} if name == "rms_norm" else {}
    run = jax.jit(partial(getattr(FORMULAS, name), **settings))
    assert f"moejax_{name}" in run.lower(*operands).as_text()
    assert_allclose(whole := run(*operands), definition(*map(np.float64, operands)), rtol=2e-5, atol=1e-5)
    assert_array_equal(in_pieces(run, *operands), whole)


def test_a_rounded_product_is_not_fused_into_a_sum(rng, kernels):
    a, b, c = rng.standard_normal((3, 1000), np.float32)
    assert_array_equal(jax.jit(lambda a, b, c: FORMULAS.rounded(a * b) + c)(a, b, c), a * b + c)

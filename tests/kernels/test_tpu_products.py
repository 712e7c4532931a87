"""The paths of the TPU's products that the tests shared by all backends do not reach. Kernels are interpreted."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from moejax.kernels import NO_EXPERT, ExpertChoice, Kernels, experts, matmul
from moejax.kernels.input_gradient import input_gradient
from moejax.kernels.mosaic_tpu.chips import CHIPS
from tests.support.tpu_rules import AbsentTpu
from tests.support.weights import nmse, random_weight

pytestmark = pytest.mark.parametrize("kernels", ["tpu"], indirect=True)


def as_v4(kernels):
    return Kernels("tpu", replace(kernels.target, device=AbsentTpu("TPU v4"), interpret=True))


@pytest.mark.parametrize(
    "kind", ["IQ4_NL", *(pytest.param(kind, marks=pytest.mark.rare) for kind in ("MXFP4", "IQ1_S", "IQ2_XS", "IQ3_S"))]
)
def test_a_v4_selects_from_tables_without_gathering(rng, kernels, kind):
    (weight, values), x = random_weight(rng, (40, 256), kind), rng.standard_normal((3, 256), np.float32)
    got = jax.jit(lambda x, weight: matmul(as_v4(kernels), x, [weight])[0])(x, kernels.place(weight))
    assert nmse(got, x @ values.T) < 1e-4


def test_a_gate_and_an_up_too_large_for_vmem_go_one_by_one(rng, kernels, monkeypatch):
    monkeypatch.setitem(CHIPS, "TPU v4", replace(CHIPS["TPU v4"], vmem_bytes=1 << 16))
    made = [random_weight(rng, shape, "F32") for shape in [(2, 48, 256), (2, 48, 256), (2, 256, 48)]]
    x, ids = rng.standard_normal((5, 256), np.float32), rng.integers(0, 2, (5, 1), np.int32)
    choice = ExpertChoice(ids, np.ones((5, 1), np.float32))
    layer = jax.jit(lambda x, *weights: experts(as_v4(kernels), x, *weights, choice))
    gate, up = (np.einsum("tc,trc->tr", x, values[ids[:, 0]]) for _, values in made[:2])
    want = np.einsum("tr,tcr->tc", gate / (1 + np.exp(-gate)) * up, made[2][1][ids[:, 0]])
    operands = x, *(weight for weight, _ in made)
    assert str(jax.make_jaxpr(layer)(*operands)).count("pallas_call") == 3
    assert nmse(layer(*operands), want) < 1e-4


@pytest.mark.parametrize(("rows", "columns"), [(1, 300), (300, 1), (200, 520), (1100, 5), (520, 200)])
def test_float_stacks_of_any_shape(rng, kernels, rows, columns):
    (weight, values), ids = random_weight(rng, (2, rows, columns), "F32"), np.int32([[1], [0], [1], [1], [0]])
    x, dy = rng.standard_normal((5, columns), np.float32), rng.standard_normal((5, 1, rows), np.float32)

    @jax.jit
    def run(x, weight):
        y, back = jax.vjp(lambda x, weight: matmul(kernels, x, [weight], ids)[0], x, weight)
        return y, *back(dy)

    want = np.einsum("tc,tkrc->tkr", x, values[ids]), np.einsum("tkr,tkrc->tc", dy, values[ids])
    want += (np.einsum("te,tkr,tc->erc", ids == np.arange(2), dy, np.float64(x)),)
    assert max(map(nmse, run(x, weight), want)) < 1e-4


def test_a_gradient_over_several_blocks_each_way(rng, kernels):
    (weight, values), ids = random_weight(rng, (2, 512, 1024), "Q8_0"), np.int32([[NO_EXPERT, 1], [0, NO_EXPERT]])
    dy = rng.standard_normal((2, 2, 512), np.float32)
    got = jax.jit(lambda dy, weight: input_gradient(kernels, dy, weight, ids))(dy, kernels.place(weight))
    assert nmse(got, np.einsum("tk,tkr,tkrc->tkc", ids != NO_EXPERT, dy, values[ids])) < 1e-4


def test_a_device_that_no_token_chose(rng, kernels):
    (weight, _), ids = random_weight(rng, (2, 40, 256), "Q8_0"), np.full((6, 2), NO_EXPERT, np.int32)

    @jax.jit
    def run(x, weight):
        y, back = jax.vjp(lambda x: matmul(kernels, x, [weight], ids)[0], x)
        return y, *back(y + 1)

    assert not any(np.any(array) for array in run(np.ones((6, 256), np.float32), kernels.place(weight)))

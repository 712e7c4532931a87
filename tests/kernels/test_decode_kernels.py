"""The kernels of the GPU's fused decoding layer, against its reference."""

from dataclasses import replace

import pytest

from moejax.kernels.check.comparing import compare
from moejax.kernels.check.suite import Shape, decode_layer_trial, hybrid_layer_trial, with_adapters
from tests.support.accelerators import GPUS

pytestmark = pytest.mark.parametrize("kernels", GPUS, indirect=True)
SHAPE = Shape(5, 2, 256, 256, 0, 256, 1)
rare = pytest.mark.rare


def assert_matches(kernels, trial, most=3e-4):
    settings = replace(trial.settings, residual_scale=0.7, router_scale=1.5)
    outcome = compare(kernels.target, replace(trial, settings=settings).case())
    assert (outcome.fault, outcome.nmse < most) == (None, True), outcome


@pytest.mark.parametrize("rows", [pytest.param(1, marks=rare), 3, pytest.param(6, marks=rare)])
def test_attention_and_experts(kernels, rows):
    assert_matches(kernels, replace(decode_layer_trial(SHAPE, "Q4_K", rows), capacity=512))  # of two pages


@pytest.mark.parametrize(("rows", "rank"), [(1, 8), pytest.param(11, 3, marks=rare), pytest.param(2, 160, marks=rare)])
def test_with_adapters(kernels, rows, rank):
    assert_matches(kernels, with_adapters(decode_layer_trial(SHAPE, "Q4_K", rows), rank))


@pytest.mark.parametrize("recurrent", [False, True], ids=["gated attention", "delta rule"])
def test_a_hybrid_layer(kernels, recurrent):
    assert_matches(kernels, hybrid_layer_trial(SHAPE, "Q4_K", 3, recurrent))


@rare
def test_one_matrix_for_strengths_and_steps_with_adapters(kernels):
    trial = hybrid_layer_trial(SHAPE, "Q4_K", 1, recurrent=True)
    weights = dict(trial.weights)
    count, hidden = weights.pop("delta_step").shape
    weights["delta_strength_step"] = weights.pop("delta_strength")._replace(shape=(2 * count, hidden))
    settings = replace(trial.settings, delta=replace(trial.settings.delta, alternate=False))
    assert_matches(kernels, with_adapters(replace(trial, weights=tuple(weights.items()), settings=settings)))

from dataclasses import replace

import jax
import numpy as np
import pytest

from moejax.kernels import NO_EXPERT, ExpertChoice, Kernels, expert_path, experts
from tests.support.weights import nmse, random_weight

HIDDEN, WIDTH = 256, 96


def make_layer(rng, leading, types=("Q4_K", "Q6_K", "Q8_0")):
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    made = [random_weight(rng, (*leading, *shape), name) for shape, name in zip(shapes, types, strict=True)]
    return zip(*made, strict=True)


def swiglu(x, gate, up, down):
    gated = gate @ x
    return down @ (gated * (1 + np.tanh(gated / 2)) / 2 * (up @ x))


def routed(rng, tokens, expert_count, k):
    ids = np.argsort(rng.random((tokens, expert_count)))[:, :k].astype(np.int32)
    return ExpertChoice(ids, rng.uniform(0.2, 1, (tokens, k)).astype(np.float32))


def by_loop(x, values, choice):
    return np.array([
        sum(share * swiglu(row, *(stack[e] for stack in values)) for e, share in zip(ids, shares, strict=True))
        for row, ids, shares in zip(x.astype(np.float64), *choice, strict=True)
    ])  # fmt: skip


def run(kernels, x, weights, choice):
    return jax.jit(lambda *operands: experts(kernels, *operands))(x, *map(kernels.place, weights), choice)


# Either side of the accelerators' switch from indexing to sorting; 300 makes activations near 1e5.
@pytest.mark.parametrize(("tokens", "size"), [(1, 1), (1, 300), (4, 300), (5, 300), (35, 1), (35, 300)])
def test_matches_a_loop(rng, kernels, tolerance, tokens, size):
    weights, values = make_layer(rng, (3,))
    x = size * rng.standard_normal((tokens, HIDDEN), np.float32)
    choice = routed(rng, tokens, 3, 2)
    assert nmse(run(kernels, x, weights, choice), by_loop(x, values, choice)) < 5 * tolerance


@pytest.mark.parametrize(("tokens", "kept"), [(2, [1, 3]), (2, []), (9, [3, 4, 5, 16]), (9, [])])
def test_assignments_with_no_expert_add_nothing(rng, kernels, tolerance, tokens, kept):
    weights, values = make_layer(rng, (3,))
    x, (ids, shares) = rng.standard_normal((tokens, HIDDEN), np.float32), routed(rng, tokens, 3, 2)
    here = np.isin(np.arange(ids.size), kept).reshape(ids.shape)
    want = by_loop(x, values, (ids, shares * here))
    x[~here.any(axis=1)] = np.nan
    got = np.asarray(run(kernels, x, weights, ExpertChoice(np.where(here, ids, NO_EXPERT), shares)))
    assert np.square(got - want).sum() <= 5 * tolerance * np.square(want).sum()
    assert not got[~here.any(axis=1)].any()


@pytest.mark.parametrize("types", [("Q4_K", "Q4_K", "Q8_0"), ("BF16", "Q4_K", "F32")])
def test_a_dense_layer(rng, kernels, tolerance, types):
    weights, values = make_layer(rng, (), types)
    x = rng.standard_normal((11, HIDDEN), np.float32)
    assert nmse(run(kernels, x, weights, None), [swiglu(row, *values) for row in x]) < 5 * tolerance


@pytest.mark.parametrize("tokens", [1, pytest.param(5, marks=pytest.mark.exhaustive)])
def test_ten_of_512_experts(rng, kernels, tolerance, tokens):
    made = [random_weight(rng, (512, *shape), "Q8_0") for shape in [(32, 64), (32, 64), (64, 32)]]
    weights, values = zip(*made, strict=True)
    x, choice = rng.standard_normal((tokens, 64), np.float32), routed(rng, tokens, 512, 10)
    choice.ids[0, :3] = 255, 256, 511
    assert nmse(run(kernels, x, weights, choice), by_loop(x, values, choice)) < 5 * tolerance


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_many_tokens_and_an_odd_number_of_experts(rng, backend):
    weights, values = make_layer(rng, (103,))
    x = rng.standard_normal((8193, HIDDEN), np.float32)
    choice = routed(rng, len(x), 103, 8)
    got, some = np.asarray(run(Kernels(backend), x, weights, choice)), slice(None, None, 64)
    want = by_loop(x[some], values, jax.tree.map(lambda array: array[some], choice))
    assert nmse(got[some], want, axis=-1).max() < 1e-3


@pytest.mark.parametrize("tokens", [4097, 5001, 8191, 8192, 8193])
def test_lengths_around_a_grid_limit_equal_short_calls_in_every_row(rng, tokens):
    weights, _ = make_layer(rng, (9,))
    x, choice, kernels = rng.standard_normal((tokens, HIDDEN), np.float32), routed(rng, tokens, 9, 8), Kernels()
    layer, placed = jax.jit(lambda *operands: experts(kernels, *operands)), [kernels.place(w) for w in weights]
    pieces = [slice(start, start + 1000) for start in range(0, tokens, 1000)]
    want = [layer(x[piece], *placed, ExpertChoice(*(array[piece] for array in choice))) for piece in pieces]
    assert nmse(layer(x, *placed, choice), np.concatenate(want), axis=-1).max() < 1e-4


def variant(kernels, **fusing):
    return Kernels(kernels.backend, kernels.target, **fusing)


@pytest.mark.parametrize(
    ("fusing", "reason"), [({"fused": False}, "turned off"), ({"fused_max_width": WIDTH - 1}, "the width, 96, is past")]
)
def test_fused_and_unfused_agree_and_each_really_runs(rng, kernels, fusing, reason):
    weights, _ = make_layer(rng, (3,))
    x, choice = rng.standard_normal((1, HIDDEN), np.float32), routed(rng, 1, 3, 2)
    fused, unfused = variant(kernels, fused_max_width=WIDTH), variant(kernels, **fusing)
    assert nmse(run(fused, x, weights, choice), run(unfused, x, weights, choice)) < 1e-4
    assert expert_path(fused, list(map(kernels.place, weights))) == "fused"
    assert expert_path(unfused, weights).startswith(f"unfused: {reason}")
    assert (list(fused.used), list(unfused.used)) == (["experts"], ["matmul"])


def test_a_scale_for_each_expert_is_applied_by_the_unfused_path(rng, kernels, tolerance):
    made = [random_weight(rng, shape, "NVFP4") for shape in [(3, 64, HIDDEN), (3, 64, HIDDEN), (3, HIDDEN, 64)]]
    scales = rng.uniform(0.2, 3, (3, 3)).astype(np.float32)
    weights = [replace(weight, multipliers=scale) for (weight, _), scale in zip(made, scales, strict=True)]
    values = [stack * scale[:, None, None] for (_, stack), scale in zip(made, scales, strict=True)]
    x, choice = rng.standard_normal((2, HIDDEN), np.float32), routed(rng, 2, 3, 2)
    assert nmse(run(kernels, x, weights, choice), by_loop(x, values, choice)) < 5 * tolerance
    assert "lack NVFP4" in expert_path(kernels, weights)


@pytest.mark.parametrize("name", ["INT4_G32_F16"])
def test_each_expert_has_its_own_order_of_columns(rng, kernels, tolerance, name):
    packed, stacks = make_layer(rng, (3,), [name] * 3)
    orders = [np.argsort(rng.random((3, stack.shape[-1]))).astype(np.int32) for stack in stacks]
    weights = [replace(weight, column_order=order) for weight, order in zip(packed, orders, strict=True)]
    values = [np.empty_like(stack) for stack in stacks]
    for matrices, stack, order in zip(values, stacks, orders, strict=True):
        np.put_along_axis(matrices, order[:, None], stack, axis=-1)
    x, choice = rng.standard_normal((2, HIDDEN), np.float32), routed(rng, 2, 3, 2)
    got, backward = jax.vjp(lambda x: run(kernels, x, weights, choice), x)
    want = by_loop(x, values, choice)
    assert nmse(got, want) < 5 * tolerance
    # With this cotangent and direction, the derivative is a sum of squares, far from zero.
    (gradient,) = map(np.float64, backward(np.float32(want)))
    slope = (want * (by_loop(x + 1e-6 * gradient, values, choice) - want)).sum() / 1e-6
    assert slope == pytest.approx(np.square(gradient).sum(), rel=0.02)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels import NO_EXPERT, ExpertChoice, Kernels, experts, matmul
from moejax.kernels.weight_gradient import weight_gradient
from tests.support.weights import FLOAT_TYPES, KINDS, every_type, nmse, ragged_columns, random_weight

SKEWED = np.repeat(np.arange(5, dtype=np.int32), [0, 5, 0, 77, 0])


def pull_back(function, dy, *operands):
    return jax.jit(lambda dy, *operands: jax.vjp(function, *operands)[1](dy))(dy, *operands)


@pytest.mark.parametrize("name", every_type([*KINDS, *FLOAT_TYPES]))
def test_every_type_gives_the_gradient_for_its_input(rng, kernels, tolerance, name):
    weight, values = random_weight(rng, (3, 70, ragged_columns(name)), name)
    x, ids = rng.standard_normal((9, values.shape[-1]), np.float32), rng.integers(0, 3, (9, 2), np.int32)
    dy, placed = rng.standard_normal((9, 2, 70), np.float32), kernels.place(weight)
    (got,) = pull_back(lambda x: matmul(kernels, x, [placed], ids)[0], dy, x)
    assert nmse(got, np.einsum("tkr,tkrc->tc", dy, values[ids]), axis=-1).max() < 3 * tolerance


def test_dense_packed_and_float_weights_together(rng, kernels, tolerance):
    (packed, a), (floats, b) = random_weight(rng, (140, 256), "Q6_K"), random_weight(rng, (8, 256), "F32")
    x, placed = rng.standard_normal((35, 256), np.float32), kernels.place(packed)
    dy = [rng.standard_normal((35, len(matrix)), np.float32) for matrix in (a, b)]
    to_x, to_floats = pull_back(lambda x, floats: matmul(kernels, x, [placed, floats]), dy, x, floats)
    assert nmse(to_x, dy[0] @ a + dy[1] @ b) < tolerance
    assert nmse(to_floats, dy[1].T @ np.float64(x)) < 1e-11


# The narrow shapes are those of a LoRA's two factors.
@pytest.mark.parametrize(("rows", "columns", "shared"), [(70, 267, True), (8, 256, True), (130, 8, False)])
def test_float_experts_with_skewed_and_empty_groups(rng, kernels, tolerance, rows, columns, shared):
    ids = rng.permutation(SKEWED).reshape(-1, 2)
    x = rng.standard_normal((41, columns) if shared else (41, 2, columns), np.float32)
    dy, (weight, values) = rng.standard_normal((41, 2, rows), np.float32), random_weight(rng, (5, rows, columns), "F32")
    to_x, got = pull_back(lambda x, weight: matmul(kernels, x, [weight], ids)[0], dy, x, weight)
    each = np.broadcast_to(np.float64(x).reshape(41, -1, columns), (41, 2, columns))
    assert nmse(got, [dy[ids == expert].T @ each[ids == expert] for expert in range(5)]) < tolerance
    assert not np.asarray(got)[[0, 2, 4]].any()
    assert nmse(to_x, np.einsum("tkr,tkrc->" + ("tc" if shared else "tkc"), dy, values[ids])) < tolerance


@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    "wide", [192, pytest.param(384, marks=pytest.mark.rare), pytest.param(96, marks=pytest.mark.rare)]
)
@pytest.mark.parametrize("rank", [7, *(pytest.param(rank, marks=pytest.mark.rare) for rank in (1, 2, 12, 30, 63, 100))])
def test_factors_of_any_rank(rng, kernels, tolerance, wide, rank):
    for rows, columns in [(rank, wide), (wide, rank)]:
        x, dy = rng.standard_normal((5, columns), np.float32), rng.standard_normal((5, 1, rows), np.float32)
        ids, (weight, values) = rng.integers(0, 2, (5, 1), np.int32), random_weight(rng, (2, rows, columns), "F32")
        got, backward = jax.vjp(jax.jit(lambda x, weight, ids=ids: matmul(kernels, x, [weight], ids)[0]), x, weight)
        want = np.einsum("tc,tkrc->tkr", x, values[ids]), np.einsum("tkr,tkrc->tc", dy, values[ids])
        want += (np.einsum("tkr,tc,tke->erc", dy, x, np.eye(2)[ids]),)
        assert max(map(nmse, (got, *backward(dy)), want)) < tolerance


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [1, 5])
def test_ten_of_512_experts(rng, kernels, tolerance, tokens):
    ids = rng.permutation(512)[: 10 * tokens].reshape(tokens, 10).astype(np.int32)
    x, (weight, values) = rng.standard_normal((tokens, 16), np.float32), random_weight(rng, (512, 8, 16), "F32")
    dy = rng.standard_normal((tokens, 10, 8), np.float32)
    to_x, got = pull_back(lambda x, weight: matmul(kernels, x, [weight], ids)[0], dy, x, weight)
    assert nmse(to_x, np.einsum("tkr,tkrc->tc", dy, values[ids])) < tolerance
    assert nmse(got, np.einsum("tke,tkr,tc->erc", ids[..., None] == np.arange(512), dy, np.float64(x))) < tolerance


@pytest.mark.parametrize("tokens", [2, 9])
def test_assignments_with_no_expert_have_no_gradient(rng, kernels, tolerance, tokens):
    ids = np.resize(np.int32([NO_EXPERT, 2, NO_EXPERT, NO_EXPERT, 0]), (tokens, 2))
    x, (weight, values) = rng.standard_normal((tokens, 256), np.float32), random_weight(rng, (3, 16, 256), "F32")
    dy = np.where(ids[..., None] < 0, np.nan, rng.standard_normal((tokens, 2, 16), np.float32))
    to_x, got = pull_back(lambda x, weight: matmul(kernels, x, [weight], ids)[0], dy, x, weight)
    assert nmse(to_x, np.einsum("tkr,tkrc->tc", np.nan_to_num(dy), values[ids])) < tolerance
    assert nmse(got, [dy[ids == expert].T @ x[np.nonzero(ids == expert)[0]] for expert in range(3)]) < tolerance


def test_a_nan_reaches_only_its_own_experts_gradient(rng, kernels):
    x, dy = rng.standard_normal((2, 6, 1, 16), np.float32)
    x[0] = dy[0] = np.nan
    got = np.asarray(weight_gradient(kernels, x, dy, np.int32([[1], [0], [0], [2], [2], [0]]), 3))
    assert [np.isfinite(matrix).all() for matrix in got] == [True, False, True]


def test_a_whole_layer_equals_autodiff_of_dense_floats(rng, kernels, tolerance):
    made = [random_weight(rng, *arguments) for arguments in [((3, 64, 256), "Q4_K")] * 2 + [((3, 256, 64), "Q8_0")]]
    placed, ids = [kernels.place(weight) for weight, _ in made], rng.integers(0, 3, (6, 2), np.int32)
    x, dy = rng.standard_normal((2, 6, 256), np.float32)
    shares = rng.uniform(0.2, 1, (6, 2)).astype(np.float32)

    def dense(x, shares):
        gate, up, down = (np.float32(values)[ids] for _, values in made)
        hidden = jax.nn.silu(jnp.einsum("tc,tkrc->tkr", x, gate)) * jnp.einsum("tc,tkrc->tkr", x, up)
        return jnp.einsum("tkr,tkcr,tk->tc", hidden, down, shares)

    with jax.default_matmul_precision("highest"):
        want = pull_back(dense, dy, x, shares)
    got = pull_back(lambda x, shares: experts(kernels, x, *placed, ExpertChoice(ids, shares)), dy, x, shares)
    assert max(map(nmse, got, want)) < 5 * tolerance


def test_the_reference_has_forward_mode_and_second_derivatives(rng):
    weight, values = random_weight(rng, (2, 8, 32), "Q8_0")
    x, ids = rng.standard_normal((1, 32), np.float32), np.int32([[1]])
    hessian = jax.hessian(
        lambda x: jnp.square(matmul(Kernels("reference"), x, [jax.device_put(weight)], ids)[0]).sum()
    )(x)
    assert nmse(hessian[0, :, 0], 2 * values[1].T @ values[1]) < 1e-11

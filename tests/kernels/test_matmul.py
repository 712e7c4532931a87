import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.tpu import force_tpu_interpret_mode

from moejax.kernels import Kernels, matmul
from moejax.quant import FORMATS
from tests.support.weights import FLOAT_TYPES, KINDS, decode, every_type, nmse, ragged_columns, random_weight


def multiply(kernels, x, weights, ids=None):
    placed = [kernels.place(weight) for weight in weights]
    return jax.jit(lambda *operands: matmul(kernels, *operands))(x, placed, ids)


@pytest.mark.parametrize("name", every_type([*KINDS, *FLOAT_TYPES]))
@pytest.mark.parametrize("tokens", [1, 21])
def test_every_type_by_expert(rng, kernels, tolerance, name, tokens):
    columns = ragged_columns(name)
    weight, values = random_weight(rng, (2, 70, columns), name)
    x = rng.standard_normal((tokens, columns), np.float32)
    ids = rng.integers(0, 2, (tokens, 1), np.int32) | np.int32(tokens == 1)
    (got,) = multiply(kernels, x, [weight], ids)
    assert nmse(got, np.einsum("tc,tkrc->tkr", x, values[ids]), axis=-1).max() < 3 * tolerance


@pytest.mark.parametrize("tokens", [1, 8, 9, 67])
def test_dense_weights_of_mixed_types_and_heights(rng, kernels, tolerance, tokens):
    made = [random_weight(rng, (rows, 256), name) for rows, name in [(128, "Q4_K"), (40, "Q6_K"), (64, "Q8_0")]]
    x = rng.standard_normal((1, tokens, 256), np.float32)
    for got, (_, values) in zip(multiply(kernels, x, [weight for weight, _ in made]), made, strict=True):
        assert nmse(got, x @ values.T) < tolerance


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.exhaustive), 40])
def test_matrices_of_a_few_rows_beside_a_taller_one(rng, kernels, tolerance, tokens):
    shapes = [(1, "Q8_0"), (32, "BF16"), (256, "Q4_K"), (1, "F32"), (32, "Q8_0")]
    made = [random_weight(rng, (rows, 256), name) for rows, name in shapes]
    x = rng.standard_normal((tokens, 256), np.float32)
    results = multiply(kernels, x, [weight for weight, _ in made])
    for got, (_, values), (_, name) in zip(results, made, shapes, strict=True):
        assert got.shape == (tokens, len(values))
        # Against the usual size of a result, since a single one may be near zero.
        error = np.square(got - x @ values.T).sum() / (tokens * np.square(values).sum())
        assert error < (1e-11 if name in FLOAT_TYPES else 3 * tolerance)


@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_dense_floats_are_not_rounded(rng, kernels, name):
    weight, values = random_weight(rng, (37, 100), name)
    x = rng.standard_normal((6, 100), np.float32)
    assert nmse(multiply(kernels, x, [weight])[0], x @ values.T) < 1e-11


@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
def test_for_many_tokens_a_gpu_unpacks_a_dense_weight_once(rng, kernels, tolerance):
    weight, values = random_weight(rng, (70, 288), "Q8_0")
    x, dy, placed = rng.standard_normal((512, 288), np.float32), rng.standard_normal((512, 70)), kernels.place(weight)
    got, backward = jax.vjp(jax.jit(lambda x: matmul(kernels, x, [placed])[0]), x)
    assert max(nmse(got, x @ values.T), nmse(backward(np.float32(dy))[0], dy @ values)) < tolerance


def test_skewed_and_empty_experts_with_a_row_for_each_assignment(rng, kernels, tolerance):
    weight, values = random_weight(rng, (5, 64, 256), "Q4_K")
    ids = rng.permutation(np.repeat(np.arange(5, dtype=np.int32), [0, 5, 0, 135, 0])).reshape(70, 2)
    x = rng.standard_normal((70, 2, 256), np.float32)
    (got,) = multiply(kernels, x, [weight], ids)
    assert nmse(got, np.einsum("tkc,tkrc->tkr", x, values[ids]), axis=-1).max() < 3 * tolerance


@pytest.mark.parametrize("name", ["FP8_BLOCK", "FP8_BLOCK16"])
@pytest.mark.parametrize(("tokens", "size"), [(1, 1e-9), (3, 1e9), (4, 1)])
def test_float8_takes_tiny_and_huge_activations(rng, kernels, tolerance, name, tokens, size):
    weight, values = random_weight(rng, (40, 384), name)
    x = np.float32(size) * rng.standard_normal((tokens, 384), np.float32)
    assert nmse(multiply(kernels, x, [weight])[0], x @ values.T) < tolerance


def test_nan_stays_in_its_row_and_zero_rows_give_zero(rng, kernels, tolerance):
    weight, values = random_weight(rng, (64, 256), "Q4_K")
    x = rng.standard_normal((5, 256), np.float32)
    x[0, 7], x[1] = np.nan, 0
    got = np.asarray(multiply(kernels, x, [weight])[0])
    assert np.isnan(got[0]).all()
    assert not got[1].any()
    assert nmse(got[2:], x[2:] @ values.T) < tolerance


def test_subnormal_float16_scales_are_kept(rng, kernels, tolerance):
    weight, values = random_weight(rng, (64, 256), "Q6_K", deviation=0.005)
    assert np.abs(weight.planes[0][:, 208:].view(np.float16)).max() < np.finfo(np.float16).smallest_normal
    x = rng.standard_normal((2, 256), np.float32)
    assert nmse(multiply(kernels, x, [weight])[0], x @ values.T) < tolerance


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "Q5_K", "Q4_K"])
def test_extreme_codes_and_activations_do_not_overflow(rng, kernels, name):
    weight, _ = random_weight(rng, (64, 256), name)
    blocks = weight.planes[0].reshape(-1, FORMATS[name].block_bytes)
    blocks[:, FORMATS[name].codes.positions.ravel() // 8] = 0x7F if name == "Q8_0" else 0xFF
    x = np.ones((1, 256), np.float32)
    assert nmse(multiply(kernels, x, [weight])[0], x @ decode(weight.planes[0], name).T) < 1e-4


@pytest.mark.parametrize("layout_of", ["reference", "cpu"])
def test_the_reference_takes_a_tall_matrix_in_bands(rng, layout_of):
    weight, values = random_weight(rng, (17000, 256), "Q4_K")
    x = rng.standard_normal((2, 256), np.float32)
    (got,) = matmul(Kernels("reference"), jnp.asarray(x), [Kernels(layout_of).place(weight)])
    assert nmse(got, x @ values.T) < 1e-11


@pytest.mark.parametrize("by_expert", [False, True])
def test_vmap_over_activations(rng, kernels, tolerance, by_expert):
    weight, values = random_weight(rng, (2, 32, 256) if by_expert else (32, 256), "Q4_K")
    x, placed = rng.standard_normal((3, 2, 256), np.float32), kernels.place(weight)
    ids = rng.integers(0, 2, (3, 2, 1), np.int32) if by_expert else None
    with force_tpu_interpret_mode(None):  # the interpreter that finds races cannot follow vmap
        got = jax.jit(jax.vmap(lambda rows, ids: matmul(kernels, rows, [placed], ids)[0]))(x, ids)
    assert nmse(got, np.einsum("btc,btkrc->btkr", x, values[ids]) if by_expert else x @ values.T) < tolerance


def test_several_tiles_of_rows_and_nine_spans(rng, kernels, tolerance):
    weight, values = random_weight(rng, (7, 200, 2304), "Q5_0")
    x, ids = rng.standard_normal((6, 2304), np.float32), rng.integers(0, 7, (6, 1), np.int32)
    assert nmse(multiply(kernels, x, [weight], ids)[0], np.einsum("tc,tkrc->tkr", x, values[ids])) < tolerance

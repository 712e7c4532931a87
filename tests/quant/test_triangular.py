import jax
import numpy as np
import pytest

from moejax.quant.triangular import unit_lower_inverse


def exact(values):
    return np.linalg.inv(np.tril(values, -1) + np.eye(values.shape[-1]))


@pytest.mark.parametrize("size", [1, 2, 5, 64])
def test_the_inverse_and_its_derivative_are_numpys(rng, size):
    values, change = rng.normal(0, 0.2, (2, 3, size, size))
    got, slope = jax.jvp(jax.jit(unit_lower_inverse), [np.float32(values)], [np.float32(change)])
    np.testing.assert_allclose(got, exact(values), atol=1e-5)
    np.testing.assert_allclose(slope, (exact(values + 1e-6 * change) - exact(values - 1e-6 * change)) / 2e-6, atol=1e-4)


def test_equal_rows_stay_exact_where_a_series_would_diverge():
    np.testing.assert_array_equal(jax.jit(unit_lower_inverse)(np.ones((64, 64), np.float32)), exact(np.ones((64, 64))))

"""Compensated rounding, as gguf-py decodes its bytes."""

import numpy as np
import pytest

from moejax.quant import FORMATS
from moejax.quant.compensate import COMPENSATED_TYPES, encode_compensated, feedback_for
from moejax.quant.encode import encode
from tests.support.weights import decode

every_type = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "IQ4_NL" else pytest.mark.exhaustive)
        for name in sorted(COMPENSATED_TYPES)
    ],
)


def problem(rng, name, rows=300):
    """Inputs with a few strong directions and uneven sizes. Where it can be, the width is no whole number of spans."""
    columns = 768 if FORMATS[name].block_size == 256 else 544
    mixing = (
        rng.normal(size=(columns, columns)) / np.arange(1, columns + 1) ** 0.7 * rng.lognormal(0, 0.5, (columns, 1))
    )
    covariance = mixing @ mixing.T
    return np.float32(rng.normal(0, 0.02, (rows, columns))), np.float32(covariance / np.diag(covariance).mean())


def output_error(data, name, values, covariance):
    misses = decode(data, name) - values
    return np.sum(misses @ covariance * misses)


@every_type
def test_outputs_err_less_than_with_importance_alone(rng, name):
    values, covariance = problem(rng, name)
    plain = encode(values, FORMATS[name], np.diag(covariance)).data
    found = encode_compensated(
        values, FORMATS[name], feedback_for(covariance + 0.01 * np.eye(len(covariance), dtype="f4"))
    )
    ours, theirs = (output_error(data, name, values, covariance) for data in (found.data, plain))
    assert found.data.shape == plain.shape
    assert ours < 0.5 * theirs
    assert found.squared_weights == pytest.approx(np.sum(values**2 * (np.diag(covariance) + 0.01)), rel=1e-3)


@every_type
def test_independent_inputs_lose_little_and_their_error_is_as_reported(rng, name):
    values, covariance = problem(rng, name)
    covariance = np.diag(np.diag(covariance))
    found = encode_compensated(values, FORMATS[name], feedback_for(covariance))
    ours = output_error(found.data, name, values, covariance)
    assert found.squared_error == pytest.approx(ours, rel=1e-3)
    assert ours < 1.1 * output_error(encode(values, FORMATS[name], np.diag(covariance)).data, name, values, covariance)


@every_type
def test_a_rows_bytes_do_not_depend_on_its_place_and_zeros_stay_zero(rng, name):
    values, covariance = problem(rng, name)
    values[100] = 0
    feedback = feedback_for(covariance + 0.1 * np.eye(len(covariance), dtype="f4"))
    whole, end = (encode_compensated(part, FORMATS[name], feedback).data for part in (values, values[77:]))
    np.testing.assert_array_equal(end, whole[77:])
    assert not decode(whole, name)[100].any()

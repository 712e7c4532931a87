"""The search for each type, as gguf-py decodes its bytes."""

import numpy as np
import pytest

from moejax.quant import FORMATS
from moejax.quant.encode import ENCODED_TYPES, encode
from tests.support.weights import decode, weighted_error

# ggml's relative RMS error on Gaussian weights, with all importance equal.
GGML = {
    "Q8_0": 0.0054, "Q4_0": 0.082, "Q4_1": 0.070, "Q5_0": 0.041, "Q5_1": 0.034, "Q2_K": 0.268, "Q3_K": 0.145,
    "Q4_K": 0.071, "Q5_K": 0.036, "Q6_K": 0.0175, "IQ4_NL": 0.075, "IQ4_XS": 0.076, "IQ3_XXS": 0.182, "IQ3_S": 0.137,
    "IQ2_XXS": 0.345, "IQ2_XS": 0.301, "IQ2_S": 0.250, "IQ1_S": 0.487, "IQ1_M": 0.454, "MXFP4": 0.114,
}  # fmt: skip
USUAL = ("Q8_0", "Q4_K", "Q6_K", "IQ2_XXS")
pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.exhaustive) for name in ENCODED_TYPES]
)


def test_the_error_is_as_low_as_ggmls_and_as_reported(rng, name):
    values = rng.normal(0, 0.02, (200, 768)).astype(np.float32)
    data, error, energy = encode(values, FORMATS[name])
    assert weighted_error(data, name, values) ** 0.5 < 1.02 * GGML[name]
    assert error / energy == pytest.approx(weighted_error(data, name, values), rel=1e-3)


def test_important_columns_get_less_error(rng, name):
    values, importance = rng.normal(0, 0.02, (64, 512)).astype(np.float32), np.where(rng.random(512) < 0.15, 100.0, 1)
    guided, blind = (encode(values, FORMATS[name], given).data for given in (importance, None))
    gain = weighted_error(guided, name, values, importance) / weighted_error(blind, name, values, importance)
    assert gain == 1 if name in ("Q8_0", "MXFP4") else gain < 0.95  # ggml too rounds those without importance


def test_a_rows_bytes_do_not_depend_on_its_place(rng, name):
    values, importance = rng.normal(0, 0.02, (97, 768)).astype(np.float32), rng.random(768)
    whole = encode(values, FORMATS[name], importance).data
    for first in (1, 7, 50):
        np.testing.assert_array_equal(encode(values[first:], FORMATS[name], importance).data, whole[first:])


@pytest.mark.parametrize("importance", [1, 0, 1e-30, 1e20])
def test_degenerate_blocks(rng, name, importance):
    spike = np.eye(1, 256)[0]
    values = np.float32(
        [0 * spike, 1e-11 * rng.normal(size=256), 1e-30 * spike, *np.outer([0.37, -0.37], 0 * spike + 1), spike]
    )
    data, *sums = encode(values, FORMATS[name], np.full(256, importance))
    decoded = decode(data, name)
    assert np.isfinite([*decoded.ravel(), *sums]).all()
    assert not decoded[0].any()
    assert np.abs(decoded[1:3]).max() < 1e-9
    # Some codebooks have no entry that is large throughout, and MXFP4's nearest number is 0.375.
    bound = 0.5 if FORMATS[name].codebook else 0.014 if name == "MXFP4" else 0.01
    assert weighted_error(data[3:5], name, values[3:5]) ** 0.5 < bound


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e12])
def test_what_cannot_be_stored_shows_in_the_error(rng, name, value):
    values = rng.normal(0, 0.02, (3, 256)).astype(np.float32)
    values[1, 77] = value
    is_in_range = (name, value) == ("MXFP4", 1e12)  # its scales have float32's exponents
    assert np.isfinite(encode(values, FORMATS[name])[1:]).all() == is_in_range

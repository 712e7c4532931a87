import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax import MoejaxError, rounded
from moejax.kernels import Kernels
from moejax.quant import CPU_TILES, FORMATS, GGUF_FORMATS, GPU_TILES, TPU_TILES, converting, dequantize, take_rows
from moejax.quant.converting import file_bytes, to_layout
from moejax.quant.encode import encode
from moejax.quant.layouts import plane_shapes
from tests.support.weights import (
    DISTINCT,
    GGUF_PY_TYPES,
    KINDS,
    NEWEST_TYPES,
    as_weight,
    assert_decodes_bit_for_bit,
    every_type,
    ragged_columns,
    random_weight,
)

LAYOUTS = pytest.mark.parametrize(
    "layout",
    [CPU_TILES, *(pytest.param(each, marks=pytest.mark.slow) for each in (GPU_TILES, TPU_TILES))],
    ids=lambda layout: layout.name,
)


def test_every_type_that_gguf_py_decodes_is_here():
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} | set(NEWEST_TYPES) == set(GGUF_FORMATS)


@pytest.mark.parametrize("name", GGUF_PY_TYPES)
def test_random_bytes_decode_bit_for_bit(rng, name):
    assert_decodes_bit_for_bit(rng.integers(0, 256, (4096, FORMATS[name].block_bytes), np.uint8), name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in DISTINCT))
        for name in FORMATS
        if name not in GGUF_PY_TYPES
    ],
)
def test_other_formats_decode_as_numpy_does(rng, name):
    weight, values = random_weight(rng, (5, 384), name)
    np.testing.assert_allclose(dequantize(weight), values, rtol=0, atol=3e-8)


@pytest.mark.parametrize("name", every_type([*KINDS, *NEWEST_TYPES], floats=False))
@LAYOUTS
def test_every_layout_holds_the_files_values_and_bytes(rng, name, layout):
    weight, values = random_weight(rng, (3, 70, ragged_columns(name)), name)
    moved = to_layout(weight, layout)
    assert moved.shape == values.shape
    np.testing.assert_allclose(dequantize(moved), values, rtol=0, atol=3e-8)
    np.testing.assert_array_equal(file_bytes(moved), weight.planes[0])
    rows = jnp.array([69, 0, 33, 33])
    one_expert = jax.tree.map(lambda plane: plane[2], moved)
    np.testing.assert_allclose(jax.jit(take_rows)(one_expert, rows), values[2, rows], rtol=0, atol=3e-8)


@pytest.mark.parametrize("name", ["Q4_K", "TQ1_0", "IQ1_S"])  # the last two have no plane of codes
def test_a_weight_too_large_to_repack_at_once(rng, monkeypatch, name):
    weight, values = random_weight(rng, (7, 2 * GPU_TILES.tile_rows, 256), name)
    monkeypatch.setattr(converting, "_REPACKED_BYTES", 3 * weight.planes[0].size // 14)
    np.testing.assert_allclose(dequantize(to_layout(weight, GPU_TILES)), values, rtol=0, atol=3e-8)


@pytest.mark.parametrize("name", every_type([*GGUF_PY_TYPES, *NEWEST_TYPES], floats=False))
def test_native_repacking_equals_the_jax_one(rng, name):
    data = rng.integers(0, 256, (3, 70, ragged_columns(name) // FORMATS[name].block_size * FORMATS[name].block_bytes))
    weight = as_weight(data.astype(np.uint8), name)
    jax.tree.map(np.testing.assert_array_equal, Kernels("cpu").place(weight), to_layout(weight, CPU_TILES))


@LAYOUTS
def test_no_layout_adds_fifteen_percent(layout):
    for block_format in FORMATS.values():
        size = sum(4 * np.prod(shape) for shape in plane_shapes(block_format, layout, 2048, 768))
        assert size <= 1.15 * 2048 * 768 // block_format.block_size * block_format.block_bytes, block_format


def test_q8_0_bytes_equal_ggufs(rng):
    values = rng.standard_normal((3, 700, 512), np.float32)
    values[0, 0], values[0, 1], values[0, 2] = 0, 1e-11, 7
    want = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(encode(values, FORMATS["Q8_0"]).data, want)


@pytest.mark.parametrize("array", [None, "weights", [[1.0, 2.0], [3.0]]])
def test_rounding_refuses_what_is_not_an_array_of_numbers(array):
    with pytest.raises(MoejaxError, match="only an array of numbers"):
        rounded(array, "Q8_0")


def test_rounding_hides_no_value_that_is_not_finite():
    values = np.r_[np.nan, np.inf, np.ones(30)]
    assert np.isnan(rounded(values, "MXFP4")[:2]).all()

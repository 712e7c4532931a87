"""Random weights, decoded by gguf-py or by NumPy, which share no code with moejax."""

import re

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.quant import FORMATS, AdaptedWeight, LowRank, PackedWeight, dequantize
from moejax.quant.synthetic import random_packed

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}

# The GGUF types that gguf-py decodes, and by their numbers those that it does not.
GGUF_PY_TYPES = [name for name in FORMATS if name in {kind.name for kind in gguf.quants._type_traits}]
NEWEST_TYPES = {"Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43}

# A format for each way of decoding.
KINDS = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_XS", "IQ1_M", "TQ1_0", "MXFP8", "AFFINE3_G64", "INT4_G32_F16"]
# All but the formats that differ from another only in their scales' type, or for integers in their groups' size.
DISTINCT = [name for name in FORMATS if not re.search("_F16$|_F32$|^INT.*G(32|128)", name)]
DISTINCT += ["AFFINE4_G32_F16", "AFFINE8_G128_F32", "INT4_G32_F16", "INT8_G128_F32"]


def _decode_float8(data, size, scale_type):
    blocks = data.reshape(-1, size + np.dtype(scale_type).itemsize)
    return np.float32(blocks[:, :size].view(jnp.float8_e4m3fn)) * np.float32(blocks[:, size:].view(scale_type))


def _codes(stream, bits):
    return np.unpackbits(stream, axis=1, bitorder="little").reshape(len(stream), -1, bits) @ (1 << np.arange(bits))


def _decode_affine(data, bits, group, scale_type):
    blocks = data.reshape(-1, bits * group // 8 + 2 * np.dtype(scale_type).itemsize)
    stream, floats = np.hsplit(blocks, [bits * group // 8])
    scale, bias = np.hsplit(np.float64(floats.view(scale_type)), 2)
    return _codes(stream, bits) * scale + bias


def _decode_integers(data, bits, group, scale_type):
    stream, scale, zero = np.hsplit(
        data.reshape(-1, bits * group // 8 + np.dtype(scale_type).itemsize + 1), [bits * group // 8, -1]
    )
    return (_codes(stream, bits) - zero) * np.float64(scale.view(scale_type))


def decode_scale_first(data, bits, levels, size):
    """A float16, and then the codes of `size` weights, lowest bits first."""
    scale, stream = np.hsplit(data.reshape(-1, 2 + bits * size // 8), [2])
    return np.take(levels, _codes(stream, bits)) * np.float64(scale.view(np.float16))


def decode(data, type_name):
    if parts := re.fullmatch(r"(AFFINE|INT)(\d)_G(\d+)_?(.*)", type_name):
        decoder = _decode_affine if parts[1] == "AFFINE" else _decode_integers
        values = decoder(data, int(parts[2]), int(parts[3]), FLOAT_TYPES[parts[4] or "BF16"])
    elif type_name == "Q1_0":
        values = decode_scale_first(data, 1, [-1, 1], 128)
    elif type_name == "Q2_0":
        values = decode_scale_first(data, 2, [-1, 0, 1, 2], 64)
    elif type_name == "F8_E4M3":
        values = data.view(jnp.float8_e4m3fn)
    elif type_name == "MXFP8":
        values = _decode_float8(data, 32, jnp.float8_e8m0fnu)
    elif type_name.startswith("FP8_BLOCK"):
        values = _decode_float8(data, int(type_name.removeprefix("FP8_BLOCK") or 128), np.float32)
    else:
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
    return values.reshape(*data.shape[:-1], -1).astype(np.float64)


def random_bytes(rng, shape, type_name, deviation=0.05):
    if type_name in FLOAT_TYPES:
        return rng.normal(0, deviation, shape).astype(FLOAT_TYPES[type_name]).view(np.uint8)
    return random_packed(rng, shape, FORMATS[type_name], deviation).planes[0]


def as_weight(data, type_name):
    if type_name in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[type_name])
    return PackedWeight.from_bytes(data, FORMATS[type_name])


def random_weight(rng, shape, type_name, deviation=0.05):
    """A weight in host memory, and its values."""
    data = random_bytes(rng, shape, type_name, deviation)
    return as_weight(data, type_name), decode(data, type_name)


def with_random_update(rng, weight, rank):
    *experts, rows, columns = weight.shape
    a, b = rng.normal(0, columns**-0.5, (*experts, rank, columns)), rng.normal(0, 0.1, (*experts, rows, rank))
    return AdaptedWeight(weight, LowRank(np.float32(a), np.float32(b), 1.5))


def nmse(got, want, axis=None):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    assert np.isfinite(got).all()
    return np.square(got - want).sum(axis) / np.square(want).sum(axis)


def every_type(usual, floats=True):
    """All of them, with the rest marked as exhaustive."""
    names = [*DISTINCT, *(FLOAT_TYPES if floats else ())]
    return [pytest.param(name, marks=() if name in usual else pytest.mark.exhaustive) for name in names]


def ragged_columns(type_name):
    """More than a span, and where the blocks allow it, no whole number of them."""
    return 256 + (FORMATS[type_name].block_size if type_name in FORMATS else 11)


def assert_decodes_bit_for_bit(data, type_name):
    """In every block whose scales are finite."""
    with np.errstate(all="ignore"):
        want = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
    finite = np.isfinite(want).all(axis=-1)
    assert finite.mean() > 0.5
    got = np.asarray(dequantize(as_weight(data, type_name)))
    np.testing.assert_array_equal(got[finite].view(np.uint32), want[finite].view(np.uint32))


def weighted_error(data, type_name, values, importance=1):
    """The squared error of packed values, relative to their squares."""
    values = np.float64(values)
    return (importance * np.square(decode(data, type_name) - values)).sum() / (importance * np.square(values)).sum()

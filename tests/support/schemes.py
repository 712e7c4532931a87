"""Plain NumPy quantizers that write the planes of packed checkpoints, and say what values they stand for."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Scheme(NamedTuple):
    config: dict
    pack: Callable  # (name, values) -> (planes by name, the values that they hold)

    @property
    def as_floats(self):
        return Scheme({}, lambda name, values: ({name: np.float32(self.pack(name, values)[1])}, None))


FLOATS = Scheme({}, lambda name, values: ({name: np.float32(values)}, values))


def _words(codes, bits):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (32 // np.gcd(bits, 32)))])
    stream = codes.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    return np.ascontiguousarray(np.packbits(stream.reshape(*codes.shape[:-1], -1), -1, "little")).view(np.uint32)


def mlx(bits=4, group=32, dtype=jnp.bfloat16):
    """With a router of 8 bits in groups of 64."""

    def pack(name, values):
        stem = name.removesuffix(".weight")
        width, size = (8, 64) if stem.endswith((".gate", "router.layer")) else (bits, group)
        if (width, size) != (bits, group):
            settings[stem] = {"bits": width, "group_size": size}
        groups = values.reshape(*values.shape[:-1], -1, size)
        biases = groups.max(-1).astype(dtype)
        scales = (-np.ptp(groups, axis=-1) / (2**width - 1)).astype(dtype)
        scale, bias = (np.float64(plane)[..., None] for plane in (scales, biases))
        codes = np.round((groups - bias) / scale).clip(0, 2**width - 1)
        planes = {name: _words(codes.reshape(values.shape), width), f"{stem}.scales": scales, f"{stem}.biases": biases}
        return planes, (codes * scale + bias).reshape(values.shape)

    settings = {"bits": bits, "group_size": group}
    return Scheme({"quantization": settings}, pack)


def _linear_layers_only(pack, head=False):
    def packed(name, values):
        is_linear = "_proj" in name or "_linear" in name or (head and "lm_head" in name)
        return (pack if is_linear else FLOATS.pack)(name, values)

    return packed


def _spread(grid, tile, shape):
    return np.float64(grid).repeat(tile[0], -2).repeat(tile[1], -1)[..., : shape[-2], : shape[-1]]


def fp8(dtype=np.float32, block=(128, 128)):
    """With no block, a matrix has one scale, as vLLM's files have it."""

    def pack(name, values):
        tile = block or values.shape[-2:]
        grid = (*values.shape[:-2], *(-(-size // side) for size, side in zip(values.shape[-2:], tile, strict=True)))
        scales = (np.random.default_rng(0).uniform(1, 4, grid) * np.abs(values).max() / 440).astype(dtype)
        codes = (values / (spread := _spread(scales, tile, values.shape))).astype(jnp.float8_e4m3fn)
        planes = {f"{name}_scale_inv": scales} if block else {f"{name}_scale": scales.reshape(())}
        return {name: codes} | planes, np.float64(codes) * spread

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return Scheme({"quantization_config": settings}, _linear_layers_only(pack))


class _Integers(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray  # [groups, rows], as are the zero points
    zeros: np.ndarray
    group_of: np.ndarray
    values: np.ndarray


def _integers(name, values, bits, group, symmetric, reordered):
    """Every matrix gets its own zero points and order."""
    (rows, columns), rng = values.shape, np.random.default_rng(zlib.crc32(name.encode()))
    group_of = np.int32((rng.permutation if reordered else np.arange)(columns) // (columns if group < 0 else group))
    shape = group_of.max() + 1, rows
    scales = np.float16(rng.uniform(1, 2, shape) * np.abs(values).max() / 2**bits)
    zeros = np.full(shape, 2 ** (bits - 1)) + (0 if symmetric else rng.integers(-1, 2, shape))
    scale, zero = np.float64(scales)[group_of].T, zeros[group_of].T
    codes = (np.round(values / scale) + zero).clip(0, 2**bits - 1)
    return _Integers(codes, scales, zeros, group_of, scale * (codes - zero))


def _named(name, **planes):
    return {name.removesuffix("weight") + plane: array for plane, array in planes.items() if array is not None}


def _signed_words(codes, bits):
    return _words(codes, bits).view(np.int32)


def gptq(bits=4, group=128, sym=True, version="gptq", desc_act=False, head=False):
    def pack(name, values):
        found = _integers(name, values, bits, group, sym, desc_act)
        codes, zeros = _signed_words(found.codes, bits).T, _signed_words(found.zeros - (version == "gptq"), bits)
        return _named(name, qweight=codes, qzeros=zeros, scales=found.scales, g_idx=found.group_of), found.values

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return Scheme({"quantization_config": settings | {"checkpoint_format": version}}, _linear_layers_only(pack, head))


def awq(group=128):
    def by_eights(codes):
        return _signed_words(codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.shape), 4)

    def pack(name, values):
        found = _integers(name, values, 4, group, symmetric=False, reordered=False)
        return _named(
            name, qweight=by_eights(found.codes.T), qzeros=by_eights(found.zeros), scales=found.scales
        ), found.values

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    return Scheme({"quantization_config": settings}, _linear_layers_only(pack))


def compressed(bits=4, group=128, symmetric=True, actorder=None):
    """Integers in words."""

    def pack(name, values):
        found = _integers(name, values, bits, group, symmetric, actorder == "group")
        return _named(
            name,
            weight_packed=_signed_words(found.codes, bits),
            weight_scale=found.scales.T,
            weight_shape=np.array(values.shape),
            weight_zero_point=None if symmetric else _signed_words(found.zeros, bits).T,
            weight_g_idx=found.group_of if actorder == "group" else None,
        ), found.values

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group, "actorder": actorder}
    settings = {"format": "pack-quantized", "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    return Scheme(
        {"quantization_config": {"quant_method": "compressed-tensors", **settings}}, _linear_layers_only(pack)
    )


def nvfp4():
    """ModelOpt's."""

    def pack(name, values):
        whole = np.float32(np.abs(values).max() / (6 * 448))
        scales = (np.abs(values).reshape(len(values), -1, 16).max(-1) / (6 * whole)).astype(jnp.float8_e4m3fn)
        spread = _spread(scales, (1, 16), values.shape) * whole
        codes = (values / spread).clip(-6, 6).astype(jnp.float4_e2m1fn)
        stream = _words(codes.view(np.uint8), 4).view(np.uint8)
        return _named(name, weight=stream, weight_scale=scales, weight_scale_2=np.array(whole)), np.float64(
            codes
        ) * spread

    return Scheme(
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}, _linear_layers_only(pack)
    )

"""Plain NumPy quantizers that write the planes of MLX, FP8 and GPTQ checkpoints, and say what values they stand for."""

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


def _linear_layers_only(pack):
    def packed(name, values):
        return (pack if "_proj" in name or "_linear" in name else FLOATS.pack)(name, values)

    return packed


def fp8(dtype=np.float32):
    def pack(name, values):
        grid = (*values.shape[:-2], *(-(-size // 128) for size in values.shape[-2:]))
        scales = (np.random.default_rng(0).uniform(1, 4, grid) * np.abs(values).max() / 440).astype(dtype)
        spread = np.float64(scales).repeat(128, -2).repeat(128, -1)[..., : values.shape[-2], : values.shape[-1]]
        codes = (values / spread).astype(jnp.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales}, np.float64(codes) * spread

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return Scheme({"quantization_config": settings}, _linear_layers_only(pack))


def gptq(bits=4, group=128, sym=True, version="gptq"):
    def pack(name, values):
        (rows, columns), stem = values.shape, name.removesuffix("weight")
        group_of = np.arange(columns) // (columns if group < 0 else group)
        shape, rng = (group_of[-1] + 1, rows), np.random.default_rng(0)
        scales = np.float16(rng.uniform(1, 2, shape) * np.abs(values).max() / 2**bits)
        zeros = np.full(shape, 2 ** (bits - 1)) + (0 if sym else rng.integers(-1, 2, shape))
        scale, zero = np.float64(scales)[group_of].T, zeros[group_of].T
        codes = (np.round(values / scale) + zero).clip(0, 2**bits - 1)
        planes = {
            "qweight": _words(codes, bits).view(np.int32).T,
            "qzeros": _words(zeros - (version == "gptq"), bits).view(np.int32),
            "scales": scales,
            "g_idx": np.int32(group_of),
        }
        return {stem + plane: array for plane, array in planes.items()}, scale * (codes - zero)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": False}
    return Scheme({"quantization_config": settings | {"checkpoint_format": version}}, _linear_layers_only(pack))

"""Random weights in any format, for checking and timing kernels without a checkpoint."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Real, UInt8
from numpy.typing import DTypeLike

from moejax.quant.blocks import BlockFormat, Coding, Field, Number
from moejax.quant.converting import dequantize
from moejax.quant.formats import FORMATS
from moejax.quant.packed import FLOAT_TYPES, PackedWeight, Weight

_DISTINCT_BLOCKS = 1 << 10
_DISTINCT_ROWS = 1 << 12
_DTYPES = {
    Number.INTEGER: np.uint8,
    Number.F16: np.float16,
    Number.BF16: jnp.bfloat16,
    Number.F32: np.float32,
    Number.E8M0: jnp.float8_e8m0fnu,
    Number.UE4M3: jnp.float8_e4m3fn,
}


def _write(blocks: UInt8[np.ndarray, "blocks bytes"], field: Field, values: Real[np.ndarray, "blocks 1"]) -> None:
    bits = np.unpackbits(blocks, axis=1, bitorder="little")
    stored = np.broadcast_to(values / field.step, (len(blocks), field.count)).astype(_DTYPES[field.number], order="C")
    bits[:, field.positions.ravel()] = np.unpackbits(stored.view(np.uint8), axis=1, bitorder="little")
    blocks[:] = np.packbits(bits, axis=1, bitorder="little")


def _random_floats(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, deviation: float) -> Any:
    rows = rng.standard_normal((min(_DISTINCT_ROWS, math.prod(shape[:-1])), shape[-1]), np.float32)
    chosen = rng.permutation(math.prod(shape[:-1])).reshape(shape[:-1]) % len(rows)
    return (deviation * rows).astype(dtype)[chosen]


def random_packed(
    rng: np.random.Generator, shape: tuple[int, ...], block_format: BlockFormat, deviation: float
) -> PackedWeight:
    """Any bits are valid codes. The scales centre the weights on 0, with about this deviation."""
    if block_format.scales.is_constant:  # the codes themselves are the weights
        codes = _random_floats(rng, shape, jnp.float8_e4m3fn, deviation).view(np.uint8)
        return PackedWeight.from_bytes(codes, block_format)
    blocks = rng.integers(0, 256, (_DISTINCT_BLOCKS, block_format.block_bytes), np.uint8)
    offsets = block_format.offsets
    if offsets and offsets.has_bits_of(block_format.scales):
        offsets = None  # they follow from the scales

    if block_format.coding == Coding.FLOAT8:
        blocks[blocks & 0x7F == 0x7F] = 0  # E4M3's NaN
    if block_format.zero_points:
        middle = 2 ** (block_format.code_bits - 1)
        _write(blocks, block_format.zero_points, rng.integers(middle // 2, middle + middle // 2 + 1, (len(blocks), 1)))

    def scaled(scale: np.ndarray | float, offset: np.ndarray | float) -> np.ndarray:
        for field, value in [(block_format.scales, scale), (offsets, offset)]:
            if field:
                _write(blocks, field, np.asarray(value))
        return np.asarray(dequantize(PackedWeight.from_bytes(blocks, block_format)))  # type: ignore[arg-type]

    centring = -scaled(1, 0).mean() / scaled(0, 1).mean() if offsets else 0
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * deviation / scaled(1, centring).std()
    if block_format.scales.number not in (Number.E8M0, Number.UE4M3):
        scales *= rng.choice([-1, 1], scales.shape)
    scaled(scales, scales * centring)
    chosen = rng.integers(0, len(blocks), (*shape[:-1], -(-shape[-1] // block_format.block_size)), np.int32)
    data: Any = blocks.take(chosen, axis=0).reshape(*shape[:-1], -1)
    return PackedWeight((data,), block_format, shape[-2], shape[-1])


def random_weight(rng: np.random.Generator, shape: tuple[int, ...], type_name: str, deviation: float) -> Weight:
    """A random weight of any type, in host memory."""
    if type_name in FORMATS:
        return random_packed(rng, shape, FORMATS[type_name], deviation)
    return _random_floats(rng, shape, FLOAT_TYPES[type_name], deviation)

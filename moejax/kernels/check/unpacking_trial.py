"""A trial that sees each unpacked weight alone, by multiplying with an identity matrix.

One wrong bit in unpacking can cost a product less than rounding does, so no tolerance on the whole would find it. Here
each weight must be a number that rounding could have given.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.kernels import Kernels
from moejax.kernels.check.cases import Case
from moejax.quant import FORMATS, BlockFormat, PackedWeight
from moejax.quant.decode import decode_terms
from moejax.quant.layouts import SPAN

_WEIGHTS = 1 << 18  # enough to take nearly every entry of the largest codebook
_LARGEST = 2.0**60  # of a scale or an offset
_DRAWS = 6  # for each block, since only one in 4.5 with two 8-bit exponents is usable
_FLOAT32_SLACK = 2.0**-22  # relative to the largest terms, for a few roundings in whatever order
_UNDERFLOW = 2.0**-100  # more than any weight whose scale is subnormal, which one device keeps and another reads as 0


def _rounded(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(jnp.bfloat16).astype(np.float64)


def _terms(block_format: BlockFormat, blocks: np.ndarray) -> Any:
    return jax.device_get(jax.jit(decode_terms, static_argnums=0)(block_format, blocks))


def _any_bits(block_format: BlockFormat, rows: int, columns: int) -> PackedWeight:
    """Unlike real weights, these use every bit of a scale's exponent. Blocks that could overflow are left out."""
    count = rows * columns // block_format.block_size
    blocks: Any = np.random.default_rng(0).integers(0, 256, (_DRAWS * count, block_format.block_bytes), np.uint8)
    sizes = np.abs(np.concatenate(_terms(block_format, blocks)[1:], axis=-1))
    usable = ((sizes == 0) | (sizes > 1 / _LARGEST) & (sizes < _LARGEST)).all(axis=(1, 2))
    return PackedWeight.from_bytes(blocks[usable][:count].reshape(rows, -1), block_format)


def honest_range(weight: PackedWeight) -> tuple[np.ndarray, np.ndarray]:
    """The bounds on `value * scale + offset`, if the scale, offset, product or sum may be rounded to bfloat16."""
    blocks = np.reshape(weight.planes[0], (-1, weight.format.block_bytes))
    values, scales, offsets = (term.astype(np.float64) for term in _terms(weight.format, blocks))
    products = [values * scales, values * _rounded(scales)]
    sums = [a + b for a, b in product([*products, *map(_rounded, products)], [offsets, _rounded(offsets)])]
    slack = _FLOAT32_SLACK * (np.abs(values).max() * np.abs(scales) + np.abs(offsets)) + _UNDERFLOW
    least, most = np.min(sums, axis=0) - slack, np.max(sums, axis=0) + slack
    least, most = np.minimum(least, _rounded(least)), np.maximum(most, _rounded(most))
    return least.reshape(weight.shape), most.reshape(weight.shape)


@dataclass(frozen=True)
class Unpacking:
    operation: str  # "matmul" or "input_gradient"
    type_name: str
    tokens: int = SPAN
    tiling: None = None

    def __str__(self) -> str:
        return f"single weights of {self.type_name}"

    def _run(self, kernels: Kernels, _: Array, weight: Any) -> list[Array]:
        identity = jnp.eye(self.tokens, dtype=jnp.float32)
        if self.operation == "matmul":
            return [kernels.run("matmul", identity, (weight,), None)[0].T]
        return [kernels.run("input_gradient", identity, weight, None)]

    def case(self) -> Case:
        other = _WEIGHTS // self.tokens
        shape = (other, self.tokens) if self.operation == "matmul" else (self.tokens, other)
        weight = _any_bits(FORMATS[self.type_name], *shape)
        return Case(
            self._run, weight, (), weight.planes[0].nbytes, 2 * self.tokens * _WEIGHTS, bounds=honest_range(weight)
        )

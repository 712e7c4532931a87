"""Reading a span's fields inside a Pallas kernel, on a GPU or a TPU.

A row is shared by 8 "slots" (registers of 4 threads, or sublanes), each at work on different weights.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int, Int32

from moejax.quant.blocks import TRIT_BYTES, TRIT_POWERS, BlockFormat, Field
from moejax.quant.decode import read_number
from moejax.quant.layouts import SPAN, spacing

Weights = Int[np.ndarray, " slots"]  # which of the span's weights each slot is at


def shift_right(words: Array, bits: int) -> Array:
    return words >> bits if bits > 0 else words << -bits if bits else words


class SpanFields:
    """What every slot would read alike is read once, as `load_word` gives it; `widen` copies that to all slots."""

    def __init__(
        self,
        span: BlockFormat,
        load_word: Callable[[int], Int32[Array, "*rows"]],
        slots: Int32[Array, "*slots"],
        widen: Callable[[Array], Array] = lambda words: words,
        has_float16: bool = True,
    ) -> None:
        self._span, self._slots, self._widen, self._has_float16 = span, slots, widen, has_float16
        self._word = cache(load_word)
        self._pick, self._number = cache(self._pick_anew), cache(self._number_anew)

    def _pick_anew(self, keys: tuple[Hashable, ...], value: Callable[[Any], Any], bit: int = 0) -> Any:
        if len(set(keys)) == 1:
            return value(keys[0])
        even, odd = (self._pick(keys[first::2], value, bit + 1) for first in (0, 1))
        return even if keys[::2] == keys[1::2] else jnp.where(self._slots & 1 << bit != 0, odd, even)

    def per_slot(self, values: Int[np.ndarray, " slots"]) -> Any:
        """Kernels cannot hold constant arrays, so this selects by the bits of the slot's number."""
        return self._pick(tuple(values.tolist()), _itself)

    def _wide_word(self, index: int) -> Array:
        return self._widen(self._word(index))

    def _bits(self, field: Field, indices: np.ndarray, wide: bool) -> Array:
        first, stride = spacing(self._span, field)
        words, shifts = np.divmod(first + indices * stride, 32)
        picked = self._pick(tuple(words.tolist()), self._wide_word if wide else self._word)
        return picked >> self.per_slot(shifts) if shifts.any() else picked

    def integers(self, field: Field, weights: Weights) -> Int32[Array, "*slots"]:
        return self._bits(field, weights * field.count // SPAN, wide=True) & 2**field.width - 1

    def _number_anew(self, field: Field, indices: tuple[int, ...]) -> Array:
        return read_number(field, self._bits(field, np.array(indices), len(set(indices)) > 1), self._has_float16)

    def factor(self, floats: Field, multipliers: Field | None, weights: Weights) -> Float32[Array, "*rows"]:
        """A scale, or an offset."""
        value, *rest = (
            self._number(f, tuple((weights * f.count // SPAN).tolist())) for f in (floats, multipliers) if f
        )
        return value * rest[0] if rest else value

    def codebook_indices(self, weights: Weights) -> Int32[Array, "*slots"]:
        low, high = self._span.indices, self._span.high_indices
        assert low
        return self.integers(low, weights) | self.integers(high, weights) << 8 if high else self.integers(low, weights)

    def trit_bytes(self, weights: Weights) -> tuple[Int32[Array, "*slots"], Any]:
        """Each weight's byte, with the following ones above it, and the power of three that brings its digit up."""
        assert self._span.trits
        return self._bits(self._span.trits, TRIT_BYTES[weights], wide=True), self.per_slot(TRIT_POWERS[weights])


def _itself(value: Any) -> Any:
    return value

"""Each block format, described once in the terms of `blocks.py`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import gguf
import numpy as np
from jaxtyping import Int

from moejax.quant.blocks import PARITY, UNSTORED, BlockFormat, Codebook, Field, Number, Positions

_FLOAT_BITS = {Number.F16: 16, Number.BF16: 16, Number.F32: 32}


def _bits(first_bits: Int[np.ndarray, " count"], width: int) -> Positions:
    return first_bits[:, None] + np.arange(width)


def _run(start: int, *, width: int, count: int) -> Positions:
    """One value after another."""
    return _bits(8 * start + width * np.arange(count), width)


def _records(start: int, *, size: int, first_bits: range, width: int, count: int) -> Positions:
    """Values at the same bits of each of `count` records of `size` bytes."""
    return _bits((8 * (start + size * np.arange(count))[:, None] + first_bits).ravel(), width)


def _plane(start: int, *, width: int, stride: int, count: int = 256) -> Positions:
    """ggml's packing: `stride` bytes give their lowest bits first, then their next bits, and so on."""
    index = np.arange(count)
    run, slot = np.divmod(index // stride, 8 // width)
    return _bits(8 * (start + run * stride + index % stride) + slot * width, width)


def _integers(*planes: Positions, zero_point: int = 0) -> Field:
    return Field(np.concatenate(planes, axis=1), zero_point=zero_point)


def _odd(positions: Positions) -> Field:
    return Field(positions, step=2, zero_point=-1)


def _signed_bytes(start: int, count: int) -> Field:
    return Field(_run(start, width=8, count=count), zero_point=128, flip=0x80)


def _floats(start: int, number: Number, count: int = 1, step: float = 1) -> Field:
    return Field(_run(start, width=_FLOAT_BITS.get(number, 8), count=count), number, step=step)


def _half(start: int, step: float = 1) -> Field:
    return _floats(start, Number.F16, step=step)


def _negated(half: Field) -> Field:
    return replace(half, flip=0x8000)


def _six_bit_k(whole_at: int, nibble_shift: int) -> Field:
    """Q4_K and Q5_K: four values fill most of a byte each, and four more are made of the leftovers."""
    whole = 8 * (whole_at + np.arange(4))
    nibbles = 8 * (12 + np.arange(4)) + nibble_shift
    return Field(np.vstack([_bits(whole, 6), np.hstack([_bits(nibbles, 4), _bits(whole + 6, 2)])]))


def _nibbles(start: int, count: int = 32) -> Positions:
    return _plane(start, width=4, stride=16, count=count)


def _seven_signs(sevens: Positions) -> Field:
    return Field(np.pad(sevens, ((0, 0), (0, 1)), constant_values=PARITY).reshape(-1, 1))


_Q4_K = BlockFormat(
    "Q4_K", 256, 144,
    codes=_integers(_plane(16, width=4, stride=32)),
    scales=_half(0), sub_scales=_six_bit_k(4, 0),
    offsets=_negated(_half(2)), sub_offsets=_six_bit_k(8, 4),
)  # fmt: skip

_LINEAR = (
    BlockFormat("Q4_0", 32, 18, _integers(_nibbles(2), zero_point=8), _half(0)),
    BlockFormat("Q4_1", 32, 20, _integers(_nibbles(4)), _half(0), offsets=_half(2)),
    BlockFormat("Q5_0", 32, 22, _integers(_nibbles(6), _run(2, width=1, count=32), zero_point=16), _half(0)),
    BlockFormat("Q5_1", 32, 24, _integers(_nibbles(8), _run(4, width=1, count=32)), _half(0), offsets=_half(2)),
    BlockFormat("Q8_0", 32, 34, _signed_bytes(2, 32), _half(0)),
    BlockFormat(
        "Q2_K", 256, 84,
        codes=_integers(_plane(16, width=2, stride=32)),
        scales=_half(80), sub_scales=_integers(_bits(8 * np.arange(16), 4)),
        offsets=_negated(_half(82)), sub_offsets=_integers(_bits(8 * np.arange(16) + 4, 4)),
    ),
    BlockFormat(
        "Q3_K", 256, 110,
        codes=_integers(_plane(32, width=2, stride=32), _plane(0, width=1, stride=32), zero_point=4),
        scales=_half(108),
        sub_scales=_integers(
            _plane(96, width=4, stride=8, count=16), _plane(104, width=2, stride=4, count=16), zero_point=32
        ),
    ),
    _Q4_K,
    replace(
        _Q4_K, name="Q5_K", block_bytes=176,
        codes=_integers(_plane(48, width=4, stride=32), _plane(16, width=1, stride=32)),
    ),
    BlockFormat(
        "Q6_K", 256, 210,
        codes=_integers(_plane(0, width=4, stride=64), _plane(128, width=2, stride=32), zero_point=32),
        scales=_half(208), sub_scales=_signed_bytes(192, 16),
    ),
)  # fmt: skip

_TERNARY = (
    BlockFormat("TQ1_0", 256, 54, None, _half(52), trits=Field(_run(0, width=8, count=52))),
    BlockFormat("TQ2_0", 256, 66, _integers(_plane(0, width=2, stride=32), zero_point=1), _half(64)),
)

# Newer than gguf-py 0.19, which decodes none of them.
_NEWEST = (
    BlockFormat("Q1_0", 128, 18, _integers(_run(2, width=1, count=128)), _half(0, step=2), offsets=_half(0, step=-1)),
    BlockFormat("Q2_0", 64, 18, _integers(_run(2, width=2, count=64), zero_point=1), _half(0)),
    BlockFormat("F8_E4M3", 1, 1, _floats(0, Number.E4M3), Field(np.full((1, 8), UNSTORED), flip=1)),
)
GGML_TYPE_IDS = {kind.name: kind.value for kind in gguf.GGMLQuantizationType} | {"Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43}

_IQ4, _DOUBLED_E2M1 = gguf.quants.IQ4_NL.kvalues, gguf.quants.MXFP4.kvalues
_TABLES = (
    BlockFormat("IQ4_NL", 32, 18, _integers(_nibbles(2)), _half(0), table=_IQ4),
    BlockFormat(
        "IQ4_XS", 256, 136, _integers(_nibbles(8, 256)), _half(0), table=_IQ4,
        sub_scales=_integers(_run(4, width=4, count=8), _run(2, width=2, count=8), zero_point=32),
    ),
    BlockFormat("MXFP4", 32, 17, _integers(_nibbles(1)), _floats(0, Number.E8M0, step=0.5), table=_DOUBLED_E2M1),
    BlockFormat(
        "NVFP4", 64, 36, _integers(_plane(4, width=4, stride=8, count=64)),
        _floats(0, Number.UE4M3, count=4, step=0.5), table=_DOUBLED_E2M1,
    ),
)  # fmt: skip

_IQ1_BOOK = Codebook("IQ1_S", gain=8)
_CODEBOOKS = (
    BlockFormat(
        "IQ1_S", 256, 50, None, _half(0, step=1 / 8), codebook=_IQ1_BOOK,
        sub_scales=_odd(_bits(8 * 34 + 12 + 16 * np.arange(8), 3)),
        indices=Field(_run(2, width=8, count=32)),
        high_indices=Field(_records(34, size=2, first_bits=range(0, 12, 3), width=3, count=8)),
        nudges=Field(_bits(8 * 34 + 15 + 16 * np.arange(8), 1)),
    ),
    BlockFormat(
        "IQ1_M", 256, 56, None, codebook=_IQ1_BOOK,
        scales=Field(_bits(8 * 48 + 12 + 16 * np.arange(4), 4).reshape(1, 16), Number.F16, step=1 / 8),
        sub_scales=_odd(_records(48, size=2, first_bits=range(0, 12, 3), width=3, count=4)),
        indices=Field(_run(0, width=8, count=32)),
        high_indices=Field(_bits(8 * 32 + 4 * np.arange(32), 3)),
        nudges=Field(_bits(8 * 32 + 3 + 4 * np.arange(32), 1)),
    ),
    BlockFormat(
        "IQ2_XXS", 256, 66, _seven_signs(_records(6, size=8, first_bits=range(0, 28, 7), width=7, count=8)),
        _half(0, step=1 / 8), _odd(_bits(8 * 6 + 28 + 64 * np.arange(8), 4)), codebook=Codebook("IQ2_XXS"),
        indices=Field(_records(2, size=8, first_bits=range(0, 32, 8), width=8, count=8)),
    ),
    BlockFormat(
        "IQ2_XS", 256, 74, _seven_signs(_bits(8 * 2 + 9 + 16 * np.arange(32), 7)),
        _half(0, step=1 / 8), _odd(_run(66, width=4, count=16)), codebook=Codebook("IQ2_XS"),
        indices=Field(_bits(8 * 2 + 16 * np.arange(32), 8)), high_indices=Field(_bits(8 * 3 + 16 * np.arange(32), 1)),
    ),
    BlockFormat(
        "IQ2_S", 256, 82, Field(_run(34, width=1, count=256)),
        _half(0, step=1 / 8), _odd(_run(74, width=4, count=16)), codebook=Codebook("IQ2_S"),
        indices=Field(_run(2, width=8, count=32)), high_indices=Field(_run(66, width=2, count=32)),
    ),
    BlockFormat(
        "IQ3_XXS", 256, 98, _seven_signs(_records(66, size=4, first_bits=range(0, 28, 7), width=7, count=8)),
        _half(0, step=1 / 4), _odd(_bits(8 * 66 + 28 + 32 * np.arange(8), 4)), codebook=Codebook("IQ3_XXS"),
        indices=Field(_run(2, width=8, count=64)),
    ),
    BlockFormat(
        "IQ3_S", 256, 110, Field(_run(74, width=1, count=256)),
        _half(0), _odd(_run(106, width=4, count=8)), codebook=Codebook("IQ3_S"),
        indices=Field(_run(2, width=8, count=64)), high_indices=Field(_run(66, width=1, count=64)),
    ),
)  # fmt: skip

# Formats from outside GGUF keep scales in tensors of their own. Here a block is its codes, then its other fields.
# A scale that is shared more widely is repeated in each block, and a row's last block of FP8 may be part padding.
_MXFP8 = BlockFormat("MXFP8", 32, 33, _floats(0, Number.E4M3, count=32), _floats(32, Number.E8M0))
FLOAT8_NAMES = {128: "FP8_BLOCK", 64: "FP8_BLOCK64", 32: "FP8_BLOCK32", 16: "FP8_BLOCK16"}
_FLOAT8 = [
    BlockFormat(name, size, size + 4, _floats(0, Number.E4M3, count=size), _floats(size, Number.F32))
    for size, name in FLOAT8_NAMES.items()
]

AFFINE_BITS, INTEGER_BITS, GROUPS = (1, 2, 3, 4, 5, 6, 8), (2, 3, 4, 8), (32, 64, 128)


def grouped_name(family: str, bits: int, group: int, number: Number) -> str:
    """The family "AFFINE" has a float offset beside each scale, and "INT" a zero point."""
    return f"{family}{bits}_G{group}" + ("" if number == Number.BF16 else f"_{number.name}")


def _grouped(family: str, widths: tuple[int, ...]) -> Iterator[BlockFormat]:
    for bits, group, number in product(widths, GROUPS, _FLOAT_BITS):
        code_bytes, float_bytes = bits * group // 8, _FLOAT_BITS[number] // 8
        end, codes = code_bytes + float_bytes, _integers(_run(0, width=bits, count=group))
        scaled = BlockFormat(grouped_name(family, bits, group, number), group, end, codes, _floats(code_bytes, number))
        if family == "INT":
            yield replace(scaled, block_bytes=end + 1, zero_points=Field(_run(end, width=8, count=1)))
        else:
            yield replace(scaled, block_bytes=end + float_bytes, offsets=_floats(end, number))


GGUF_FORMATS = {each.name: each for each in (*_LINEAR, *_TERNARY, *_TABLES, *_CODEBOOKS, *_NEWEST)}
_OTHERS = (_MXFP8, *_FLOAT8, *_grouped("AFFINE", AFFINE_BITS), *_grouped("INT", INTEGER_BITS))
FORMATS = GGUF_FORMATS | {block_format.name: block_format for block_format in _OTHERS}

"""The terms in which a block format is described: where its bits lie, and what they stand for.

    weight = scale * sub_scale * (value(code) - zero_point) + offset * sub_offset

Decoding, repacking and the kernels of every backend are all driven by such descriptions.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import gguf
import numpy as np
from jaxtyping import Int, Int32, UInt32


@dataclass(frozen=True, eq=False)
class Codebook:
    """The codebook of an IQ format, taken from gguf-py."""

    gguf_name: str
    gain: int = 1  # makes the smallest difference between values a whole number

    @cached_property
    def entries(self) -> Int32[np.ndarray, "entries width"]:
        source = getattr(gguf.quants, self.gguf_name)
        source.init_grid()
        return (source.grid[0, 0] * self.gain).astype(np.int32)

    @property
    def width(self) -> int:
        return self.entries.shape[1]

    @cached_property
    def levels(self) -> Int32[np.ndarray, " levels"]:
        """The distinct values: 3 where entries are 8 wide, and 8 where they are 4 wide."""
        return np.unique(self.entries)

    @property
    def level_bits(self) -> int:
        return 16 // self.width

    def level_position(self, weight: int) -> int:
        """The first bit of a weight's level in its entry's word. Four consecutive weights lie in four bytes."""
        return 8 * (weight % 4) + weight // 4 * self.level_bits

    @cached_property
    def words(self) -> UInt32[np.ndarray, " entries"]:
        """Each entry's levels, in the low nibbles of a word."""
        positions = [self.level_position(weight) for weight in range(self.width)]
        return (np.searchsorted(self.levels, self.entries) << positions).sum(axis=1).astype(np.uint32)


Positions = Int[np.ndarray, "count width"]
PARITY = -1  # the position of a sign that is not stored, but makes the number of negatives among its 8 even
UNSTORED = -2  # the position of a bit that no block holds. It reads as 0, so the field's `flip` is its value


class Number(IntEnum):
    """How a field's bits are read. Mirrored in native/loops.h."""

    INTEGER = 0
    F16 = 1
    BF16 = 2
    F32 = 3
    E8M0 = 4
    E4M3 = 5
    UE4M3 = 6


class Coding(IntEnum):
    """What value(code) is. A kernel needs one decoder for each, not for each format. Mirrored in native/loops.h."""

    LINEAR = 0  # the code less its zero point
    TABLE = 1  # one of 16 integers
    FLOAT8 = 2
    CODEBOOK = 3  # an index picks 4 or 8 values; then each takes its sign from `codes`, or all are nudged by 1
    TRITS = 4  # five values from -1 to 1 share a byte


@dataclass(frozen=True, eq=False)
class Field:
    """Numbers that each cover an equal share of a block's weights: read(bits ^ flip) * step - zero_point."""

    positions: Positions  # of every bit in the block, least significant first
    number: Number = Number.INTEGER
    zero_point: int = 0
    step: float = 1  # a power of two, or its negative
    flip: int = 0  # makes two's complement unsigned, or negates a float

    @property
    def count(self) -> int:
        return self.positions.shape[0]

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    @property
    def is_constant(self) -> bool:
        return bool((self.positions == UNSTORED).all())

    def has_bits_of(self, other: "Field") -> bool:
        return np.array_equal(self.positions, other.positions)


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat:
    name: str
    block_size: int  # weights
    block_bytes: int
    codes: Field | None  # one for each weight
    scales: Field
    sub_scales: Field | None = None
    offsets: Field | None = None
    sub_offsets: Field | None = None
    table: tuple[int, ...] = ()
    codebook: Codebook | None = None
    indices: Field | None = None  # the low 8 bits of each
    high_indices: Field | None = None
    nudges: Field | None = None  # 0 adds 1, and 1 subtracts it
    trits: Field | None = None
    zero_points: Field | None = None  # a byte for each group, in a linear format with no offsets

    @property
    def fields(self) -> dict[str, Field]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Field)}

    @property
    def coding(self) -> Coding:
        if self.codebook:
            return Coding.CODEBOOK
        if self.codes is None:
            return Coding.TRITS
        if self.table:
            return Coding.TABLE
        return Coding.FLOAT8 if self.codes.number == Number.E4M3 else Coding.LINEAR

    @property
    def code_bits(self) -> int:
        return self.codes.width if self.codes else 0

    @property
    def group_size(self) -> int:
        """How many weights in a row share one scale."""
        return self.block_size // (self.sub_scales or self.scales).count

    def __repr__(self) -> str:
        return self.name


def _trit_places() -> tuple[Int[np.ndarray, " 256"], Int[np.ndarray, " 256"]]:
    runs = [(0, 32, 5), (32, 16, 5), (48, 4, 4)]  # first byte, bytes, digits
    places = [(first + byte, 3**digit) for first, size, digits in runs for digit, byte in np.ndindex(digits, size)]
    byte, power = np.transpose(places)
    return byte, power


# Weight i of a block of trits is (byte TRIT_BYTES[i] * TRIT_POWERS[i] % 256) * 3 // 256 - 1.
TRIT_BYTES, TRIT_POWERS = _trit_places()

"""The codebooks of the IQ formats, taken from gguf-py."""

from dataclasses import dataclass
from functools import cached_property

import gguf
import numpy as np
from jaxtyping import Int32, UInt32


@dataclass(frozen=True, eq=False)
class Codebook:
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
        """Of a weight's level in its entry: four consecutive weights lie in four bytes."""
        return 8 * (weight % 4) + weight // 4 * self.level_bits

    @cached_property
    def words(self) -> UInt32[np.ndarray, " entries"]:
        """Each entry's levels, in the low nibbles of a word."""
        positions = [self.level_position(weight) for weight in range(self.width)]
        return (np.searchsorted(self.levels, self.entries) << positions).sum(axis=1).astype(np.uint32)

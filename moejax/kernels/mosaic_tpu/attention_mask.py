"""Which keys a row of queries sees: by whole blocks outside a kernel, and one by one inside it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int32

_BLOCK_ROWS = 256
_BLOCK_KEYS = 512
_PACKED_SUBLANES = 16  # of bfloat16


class Ranges(NamedTuple):
    """For each block of one axis, the first and last block of the other that it meets.

    A range is never empty, so it is safe to index with. Both arrays are flat, since scalar memory pads a last axis.
    """

    first: Int32[Array, " batch*blocks"]
    last: Int32[Array, " batch*blocks"]

    def block(self, index: Any, step: Any) -> Array:
        """A step past the end stays on the last block, which is then not fetched again."""
        return jnp.minimum(self.first[index] + step, self.last[index])

    def covers(self, index: Any, step: Any) -> Array:
        return self.first[index] + step <= self.last[index]


@dataclass(frozen=True)
class BlockedMask:
    """Row r is token r // group. It sees the keys from its `firsts` to its own position, and none from `stops` on."""

    rows: int
    keys: int  # in a page
    group: int
    pages: int = 1

    @property
    def height(self) -> int:
        """The rows in a block."""
        return min(_BLOCK_ROWS, self.rows + -self.rows % _PACKED_SUBLANES)

    @property
    def length(self) -> int:
        """The keys in a block."""
        return min(_BLOCK_KEYS, self.keys)

    @property
    def row_blocks(self) -> int:
        return -(-self.rows // self.height)

    @property
    def key_blocks(self) -> int:
        return self.pages * -(-self.keys // self.length)

    def keys_of_rows(self, starts: Array, stops: Array, firsts: Int32[Array, "batch rows"] | None) -> Ranges:
        last_tokens = ((jnp.arange(self.row_blocks) + 1) * self.height - 1) // self.group
        last_keys = jnp.minimum(starts[:, None] + last_tokens, stops[:, None] - 1)
        last = jnp.clip(last_keys // self.length, 0, self.key_blocks - 1)
        first = jnp.zeros_like(last) if firsts is None else firsts[:, :: self.height] // self.length
        return Ranges(jnp.clip(first, 0, last).ravel(), last.ravel())

    def rows_of_keys(self, keys_of_rows: Ranges) -> Ranges:
        first_keys, last_keys = (edge.reshape(-1, 1, self.row_blocks) for edge in keys_of_rows)
        key_blocks = jnp.arange(self.key_blocks)[:, None]
        first = jnp.minimum((last_keys < key_blocks).sum(axis=-1), self.row_blocks - 1)
        last = jnp.where(first_keys <= key_blocks, jnp.arange(self.row_blocks), 0).max(axis=-1)
        return Ranges(first.ravel(), jnp.maximum(first, last).ravel())

    def apply(
        self, scores: Array, row_block: Any, key_block: Any, start: Any, stop: Any, firsts: Any, row_axis: int
    ) -> Array:
        """Masks one block of scores. `firsts` is None, or a reference to the block's, which lie along `row_axis`."""
        row = row_block * self.height + lax.broadcasted_iota(jnp.int32, scores.shape, row_axis)
        key = key_block * self.length + lax.broadcasted_iota(jnp.int32, scores.shape, 1 - row_axis)
        seen = ((key - start) * self.group <= row) & (key < stop)
        if firsts is not None:
            seen &= key >= firsts[...]
        return jnp.where(seen, scores, -jnp.inf)

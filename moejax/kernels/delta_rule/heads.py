"""Where each head of the delta rule lies among a token's numbers."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


@dataclass(frozen=True)
class Heads:
    """A token's channels are all its queries, all its keys, and then all its values."""

    count: int  # of key heads
    group: int  # value heads for each
    key_size: int
    value_size: int
    alternate: bool  # value heads take the key heads in turn, and not in runs

    @property
    def channels(self) -> int:
        return self.count * (2 * self.key_size + self.group * self.value_size)

    def parted(self, x: Float[Array, "*tokens values"], parts: int) -> Float[Array, "*tokens parts share"]:
        """Splits an array of value heads into parts that follow the key heads. Each part keeps the whole's order."""
        runs = x.reshape(*x.shape[:-1], self.group if self.alternate else 1, parts, -1)
        return lax.collapse(runs.swapaxes(-2, -3), -2)

    def joined(self, x: Float[Array, "*tokens parts share"]) -> Float[Array, "*tokens values"]:
        """Undoes `parted`."""
        runs = x.reshape(*x.shape[:-1], self.group if self.alternate else 1, -1)
        return lax.collapse(runs.swapaxes(-2, -3), -3)

    def parted_channels(self, x: Float[Array, "*tokens channels"], parts: int) -> Float[Array, "*tokens parts share"]:
        *cues, values = jnp.split(x, [self.count * self.key_size, 2 * self.count * self.key_size], axis=-1)
        return jnp.concatenate(
            [*(cue.reshape(*x.shape[:-1], parts, -1) for cue in cues), self.parted(values, parts)], -1
        )

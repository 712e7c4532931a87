"""The one description of some rows of tokens, for generating, scoring, calibrating and training alike."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32, Real, Shaped

from moejax.nn.rope import Rotation
from moejax.parallel import CacheIndex

MODALITIES = ("text", "image", "video", "audio")


def at_columns(x: Shaped[Array, "batch tokens *rest"], columns: Int32[Array, "batch tokens"] | None) -> Array:
    if columns is None:
        return x
    return jnp.take_along_axis(x, jnp.expand_dims(columns, range(2, x.ndim)), axis=1, mode="promise_in_bounds")


class Packing(NamedTuple):
    """For rows with padding anywhere, and perhaps several sequences. Kernels take them with their padding last.

    Sequences that begin alike may hold those tokens once. `order` then names them for each, and is longer than the row.
    """

    mask: Bool[Array, "batch tokens"]
    order: Int32[Array, "batch places"] | None  # the columns, with those of padding last; None if they lie so
    ranks: Int32[Array, "batch tokens"] | None  # each column's place in that order
    firsts: Int32[Array, "batch places"] | None  # in that order, where each token's sequence begins


class Batch(NamedTuple):
    """A row's tokens stand from `start` to `stop` in its sequence. The rest of it is padding, and changes no state."""

    ids: Int32[Array, "batch tokens"]
    starts: Int32[Array, " batch"]
    stops: Int32[Array, " batch"]
    slots: Int32[Array, " batch"] | None = None  # each row's sequence in the cache, if it is not the row's number
    pages: Int32[Array, "batch pages"] | None = None  # with those, where its keys and values lie
    top_k: Int32[Array, " batch"] | None = None  # each row's experts per token, or 0 for the model's
    modalities: Int32[Array, "batch tokens"] | None = None  # indices into `MODALITIES`, unless all is text
    deepstack: Float32[Array, "layers batch tokens hidden"] | None = None  # added to the first layers' outputs

    # `Decoder.start` uses these up, before the first layer...
    segments: Int32[Array, "batch tokens"] | None = None  # 0 is padding, and a new number a new sequence
    embeddings: Float[Array, "batch tokens hidden"] | None = None  # of the tokens that are not text, or else of all
    position_ids: Real[Array, "*axes batch tokens"] | None = None  # RoPE's, if they are not the `positions`

    # ...and works these out, once for all the layers.
    packing: Packing | None = None
    rotation: Rotation | None = None

    @classmethod
    def of(cls, ids: Any, lengths: Any = None, **fields: Any) -> "Batch":
        """Makes a batch of sequences that start at position 0. Unless `lengths` are given, they fill their rows."""
        starts: Any = np.zeros(len(ids), np.int32)
        return cls(ids, starts, starts + ids.shape[1] if lengths is None else lengths, **fields)

    def with_packing(self, one_sequence_in_a_row: bool = False) -> "Batch":
        """Replaces the batch's `segments` with a `Packing`."""
        if self.segments is None:
            return self
        mask = self.segments != 0
        order = jnp.argsort(~mask, axis=1, stable=True).astype(jnp.int32)
        firsts = None
        if not one_sequence_in_a_row:
            ordered = at_columns(self.segments, order)
            begins = ordered != jnp.roll(ordered, 1, axis=1)
            firsts = lax.cummax(jnp.where(begins, self._columns, 0), axis=1)
        return self._replace(
            ids=jnp.where(mask, self.ids, 0),
            stops=self.starts + mask.sum(axis=1, dtype=jnp.int32),
            segments=None,
            packing=Packing(mask, order, jnp.argsort(order, axis=1).astype(jnp.int32), firsts),
        )

    @property
    def ordered_shape(self) -> tuple[int, ...]:
        """The shape that `padding_last` returns."""
        return self.ids.shape if self.packing is None or self.packing.order is None else self.packing.order.shape

    @property
    def _columns(self) -> Int32[Array, "batch places"]:
        return jnp.broadcast_to(jnp.arange(self.ordered_shape[1], dtype=jnp.int32), self.ordered_shape)

    @property
    def ordered_mask(self) -> Bool[Array, "batch places"]:
        """False on the padding of what `padding_last` gives."""
        return self.starts[:, None] + self._columns < self.stops[:, None]

    @property
    def cache_index(self) -> CacheIndex:
        return CacheIndex(
            self.starts, self.stops, self.slots, self.packing.firsts if self.packing else None, self.pages
        )

    @property
    def positions(self) -> Int32[Array, "batch tokens"]:
        """Each token's position, counted from the start of its sequence."""
        positions, firsts = self.starts[:, None] + self._columns, self.cache_index.firsts
        return self.as_given(positions if firsts is None else positions - firsts)

    @property
    def positions_in_row(self) -> Int32[Array, "batch tokens"]:
        """How many tokens come before each, in the cache and in all the sequences of its row."""
        return self.as_given(self.starts[:, None] + self._columns)

    @property
    def mask(self) -> Bool[Array, "batch tokens"]:
        """False on padding."""
        return self.packing.mask if self.packing else self.ordered_mask

    @property
    def modality(self) -> Int32[Array, "batch tokens"]:
        return jnp.zeros_like(self.ids) if self.modalities is None else self.modalities

    def padding_last(self, x: Shaped[Array, "batch tokens *rest"]) -> Shaped[Array, "batch tokens *rest"]:
        return at_columns(x, self.packing.order) if self.packing else x

    def as_given(self, x: Shaped[Array, "batch tokens *rest"]) -> Shaped[Array, "batch tokens *rest"]:
        """Undoes `padding_last`."""
        return at_columns(x, self.packing.ranks) if self.packing else x

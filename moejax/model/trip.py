"""What all the layers share while some tokens go through them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, Real, Shaped

from moejax.model.config import ModelConfig
from moejax.model.inputs import Overlay
from moejax.model.rope import Rotation
from moejax.parallel import Places


def at_columns(x: Shaped[Array, "batch tokens *rest"], columns: Int32[Array, "batch tokens"]) -> Array:
    return jnp.take_along_axis(x, jnp.expand_dims(columns, range(2, x.ndim)), axis=1, mode="promise_in_bounds")


class Segments(NamedTuple):
    """Rows with padding anywhere, and perhaps several sequences. A mixer takes them with their padding last."""

    real: Bool[Array, "batch tokens"]
    order: Int32[Array, "batch tokens"]  # the columns, with those of padding last
    ranks: Int32[Array, "batch tokens"]  # each column's place in that order
    firsts: Int32[Array, "batch tokens"] | None  # in that order, where each token's sequence begins

    @classmethod
    def of(cls, numbers: Int32[Array, "batch tokens"], packed: bool) -> "Segments":
        real = numbers != 0
        order = jnp.argsort(~real, axis=1, stable=True).astype(jnp.int32)
        ordered, places = at_columns(numbers, order), jnp.arange(numbers.shape[1], dtype=jnp.int32)
        firsts = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1, axis=1), places, 0), axis=1) if packed else None
        return cls(real, order, jnp.argsort(order, axis=1).astype(jnp.int32), firsts)


class Trip(NamedTuple):
    """A row's real tokens stand from `start` to `stop` in its sequence. Padding changes no state."""

    ids: Int32[Array, "batch tokens"]
    starts: Int32[Array, " batch"]
    stops: Int32[Array, " batch"]
    rotation: Rotation
    segments: Segments | None = None  # without them, padding comes last
    slots: Int32[Array, " batch"] | None = None  # each row's sequence in the cache, unless it has its own
    experts_per_token: Int32[Array, " batch"] | None = None  # each row's own, or 0 for the routing's
    deepstack: Float32[Array, "layers batch tokens hidden"] | None = None  # added to the first layers' outputs
    modalities: Int32[Array, "batch tokens"] | None = None  # unless all is text

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        ids: Int32[Array, "batch tokens"],
        starts: Int32[Array, " batch"],
        stops: Int32[Array, " batch"],
        segments: Segments | None = None,
        turns: Real[Array, "*axes batch tokens"] | None = None,
        overlay: Overlay | None = None,
    ) -> "Trip":
        """`turns` are RoPE's positions, if they are not the tokens' own."""
        trip = cls(ids, starts, stops, Rotation(ids, ids), segments)  # whose rotation only holds the place
        if overlay:
            trip, turns = trip._replace(deepstack=overlay.features[1:], modalities=overlay.modality), overlay.turns
        return trip._replace(rotation=Rotation.at(config, trip.positions if turns is None else turns))

    @property
    def _columns(self) -> Int32[Array, "batch tokens"]:
        return jnp.broadcast_to(jnp.arange(self.ids.shape[1], dtype=jnp.int32), self.ids.shape)

    @property
    def firsts(self) -> Int32[Array, "batch tokens"] | None:
        return self.segments.firsts if self.segments else None

    @property
    def places(self) -> Places:
        return Places(self.starts, self.stops, self.slots, self.firsts)

    @property
    def positions(self) -> Int32[Array, "batch tokens"]:
        """From the start of each token's sequence."""
        places = self.starts[:, None] + self._columns
        return self.as_given(places if self.firsts is None else places - self.firsts)

    @property
    def places_in_row(self) -> Int32[Array, "batch tokens"]:
        """How many real tokens come before each, in the cache and in all the sequences of its row."""
        return self.as_given(self.starts[:, None] + self._columns)

    @property
    def real(self) -> Bool[Array, "batch tokens"]:
        return self.segments.real if self.segments else self.positions < self.stops[:, None]

    @property
    def modality(self) -> Int32[Array, "batch tokens"]:
        return jnp.zeros_like(self.ids) if self.modalities is None else self.modalities

    def padding_last(self, x: Shaped[Array, "batch tokens *rest"]) -> Shaped[Array, "batch tokens *rest"]:
        return at_columns(x, self.segments.order) if self.segments else x

    def as_given(self, x: Shaped[Array, "batch tokens *rest"]) -> Shaped[Array, "batch tokens *rest"]:
        """Undoes `padding_last`."""
        return at_columns(x, self.segments.ranks) if self.segments else x

"""Recorded routing, and which token each of its places belongs to.

A trace knows where its padding is. Bare ids do not: a place with no expert in any layer may be padding, or a token that
took none. Such a gap is settled by the padding of the tokens that it is replayed on, or else refused.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from moejax.decoder.inputs import as_array, is_traced
from moejax.errors import MoejaxError, require_integer
from moejax.jax_settings import numpy_rules
from moejax.kernels import NO_EXPERT
from moejax.nn.batch import Batch
from moejax.nn.config import ModelConfig

UNSETTLED_GAPS = (
    "the replayed ids have places with no expert, which may be padding or tokens that took none; replay the trace "
    "itself, or give `logits`, `trace` or `lm.model` the same padding as the ids have, and no cache"
)
_FEWEST_PLACES = 512  # recordings are padded to a power of two from here, so that few lengths are compiled


class Replayed(NamedTuple):
    """For one layer's tokens."""

    ids: Int32[Array, "batch tokens k"]
    live: Bool[Array, "batch tokens"]  # past the end of the recording


class Recording(NamedTuple):
    """Once it has no gaps, place i of a row belongs to its i-th real token."""

    ids: Int32[Array, "layers batch places k"]
    lengths: Int32[Array, " batch"]
    gaps: Bool[Array, "batch places"]
    given_places: Int32[Array, ""]  # before they were padded

    @property
    def has_known_gaps(self) -> bool:
        return not is_traced(self.gaps) and bool(np.asarray(self.gaps).any())

    def require_rows(self, count: int) -> None:
        if len(self.lengths) not in (1, count):
            raise MoejaxError(f"{len(self.lengths)} sequences were recorded, and {count} are given")

    def of_layer(self, index: Int32[Array, ""], batch: Batch) -> Replayed:
        self.require_rows(len(batch.ids))
        rows, places = jnp.arange(len(self.lengths))[:, None], batch.positions_in_row
        return Replayed(self.ids[index][rows, places], places >= self.lengths[:, None])


def _without(ids: Any, dropped: Any) -> Any:
    """The dropped places move to the end of their rows."""
    numpy = jnp if is_traced((ids, dropped)) else np
    return numpy.take_along_axis(ids, numpy.argsort(dropped, axis=1, stable=True)[None, :, :, None], axis=2)


@jax.jit
@numpy_rules()
def settled(
    recording: Recording, real: Bool[Array, "batch tokens"], tokens: Int32[Array, ""]
) -> tuple[Recording, Bool[Array, " batch"]]:
    """For whole rows, of which the first `tokens` columns were given. Also says which rows it does not fit."""
    recording.require_rows(len(real))
    columns = jnp.arange(recording.gaps.shape[1])
    compared = (columns < tokens) & (columns < recording.lengths[:, None])
    padding = compared & ~real.at[:, columns].get(mode="fill", fill_value=True)
    gaps = compared & recording.gaps
    same_padding = (gaps == padding).all(axis=1)
    same_columns = (recording.given_places == tokens) & (gaps | ~padding).all(axis=1)
    misfits = gaps.any(axis=1) & ~same_padding & ~same_columns
    dropped = gaps & padding
    ids, lengths = _without(recording.ids, dropped), recording.lengths - dropped.sum(axis=1, dtype=jnp.int32)
    return Recording(ids, lengths, jnp.zeros_like(dropped), recording.given_places), misfits


def _checked_ids(config: ModelConfig, given: Any) -> Any:
    ids, layers = as_array(given, "replay", "experts"), config.sparse_layers
    if ids.ndim not in (3, 4) or len(ids) != len(layers) or ids.dtype.kind not in "iu" or not ids.size:
        raise MoejaxError(
            f"replay takes a trace, or ids of shape [{len(layers)} sparse layers, *batch, tokens, k], "
            f"not {ids.dtype} of shape {ids.shape}"
        )
    for layer, row in () if is_traced(ids) else zip(layers, ids, strict=True):
        for edge in (row.min(), row.max()):
            require_integer(f"in layer {layer}, a replayed expert", int(edge), NO_EXPERT, config._experts_in(layer) - 1)
    return ids.astype(np.int32).reshape(len(layers), -1, *ids.shape[-2:])


def recording_of(config: ModelConfig, given: Any, real: Any = None) -> Recording:
    """`real` says which of the places are tokens, where that is known."""
    ids = _checked_ids(config, given)
    numpy, places = jnp if is_traced((ids, real)) else np, ids.shape[2]
    if real is None:
        empty = (ids == NO_EXPERT).all(axis=(0, 3))
        lengths = numpy.where(empty, 0, np.arange(1, places + 1)).max(axis=1)
        gaps = empty & (np.arange(places) < lengths[:, None])
    else:
        real = real.reshape(-1, places)
        ids, lengths, gaps = _without(ids, ~real), real.sum(axis=1), np.zeros(real.shape, bool)
    if numpy is np:
        spare = max(_FEWEST_PLACES, 1 << (places - 1).bit_length()) - places
        ids = np.pad(ids, ((0, 0), (0, 0), (0, spare), (0, 0)), constant_values=NO_EXPERT)
        gaps = np.pad(gaps, ((0, 0), (0, spare)))
    return Recording._make([ids, lengths.astype(np.int32), gaps, np.int32(places)])

"""Changes to a model's routing, as data that enters the compiled step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float32, Int32

from moejax.decoder.inputs import as_array, is_traced
from moejax.errors import MoejaxError, require_integer, require_number
from moejax.jax_settings import numpy_rules
from moejax.kernels import NO_EXPERT
from moejax.nn.batch import Batch
from moejax.nn.config import ModelConfig
from moejax.nn.points import ROUTING

# Recorded routing, and which token each of its places belongs to.
#
# A trace knows where its padding is. Bare ids do not: a place with no expert in any layer may be padding, or a token
# that took none. Such a gap is settled by the padding of the tokens that it is replayed on, or else refused.

UNSETTLED_GAPS = (
    "the replayed ids have places with no expert, which may be padding or tokens that took none; replay the trace "
    "itself, or give `logits`, `trace` or `lm.model` the same padding as the ids have, and no cache"
)
_FEWEST_PLACES = 512  # recordings are padded to a power of two from here, so that few lengths are compiled


class Replayed(NamedTuple):
    """The recorded experts for one layer's tokens."""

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
    """Drops the gaps that match the padding in the rows' first `tokens` columns, and flags rows that do not fit."""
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


class Steering(NamedTuple):
    bias: Float32[Array, "*layers experts"]  # added to the logits, so it moves the weights too
    mask: Bool[Array, "*layers experts"]  # never chosen, as if pruned
    zero: Bool[Array, "*layers experts"]  # chosen as before, but with weight 0
    top_p: Float32[Array, "*layers"]  # keep the fewest of the chosen that carry this share of their weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Routing:
    """Changes to the model's own routing, as `lm.route` makes them.

    Counts are static, so that fewer experts really cost less. New values for the rest compile nothing.
    """

    experts_per_token: int | tuple[int, ...] | None = field(default=None, metadata={"static": True})
    steering: Steering | None = None  # whose arrays lead with the sparse layers
    replay: Recording | None = None

    @property
    def is_one_count(self) -> bool:
        """Whether it changes no more than how many experts every token takes."""
        return self.steering is None and self.replay is None and not isinstance(self.experts_per_token, tuple)

    @property
    def points(self) -> list[str]:
        """The points at which these changes act."""
        if self.steering is not None:
            return list(ROUTING)
        return [] if self.replay is None and self.experts_per_token is None else ["expert_ids"]

    def counts(self, config: ModelConfig) -> tuple[int, ...]:
        """The number of experts per token in each sparse layer."""
        given = config.experts_per_token if self.experts_per_token is None else self.experts_per_token
        counts = given if isinstance(given, tuple) else (given,) * len(config.sparse_layers)
        if self.experts_per_token is not None and not config.sparse_layers:
            config._check_experts_per_token(1)
        if len(counts) != len(config.sparse_layers):
            raise MoejaxError(f"experts per token has {len(counts)} entries, for {len(config.sparse_layers)} layers")
        for layer, count in zip(config.sparse_layers, counts, strict=True):
            config._check_experts_per_token(count, layer)
        return counts

    def of_layer(self, index: Int32[Array, ""], experts: int, batch: Batch) -> tuple[Steering | None, Replayed | None]:
        """The steering and recording of the sparse layer with this index."""
        steering = jax.tree.map(lambda array: array[index][:experts] if array.ndim > 1 else array[index], self.steering)
        return steering, None if self.replay is None else self.replay.of_layer(index, batch)

    def replaying(self, config: ModelConfig, ids: Any, real: Any) -> "Routing":
        """`real` is None for bare ids, which do not say where their padding is."""
        recording = recording_of(config, ids, real)
        if self.experts_per_token is None and (k := recording.ids.shape[-1]) > config.experts_per_token:
            raise MoejaxError(
                f"the recording has {k} experts for a token, and the model {config.experts_per_token}; "
                "set experts_per_token to say how many count"
            )
        return replace(self, replay=recording)

    def changed(self, config: ModelConfig, experts_per_token: Any, replay: Any, **steering: Any) -> "Routing":
        """Counts, cuts and recordings replace the earlier ones. Biases, masks and zeros add to them."""
        steering = {name: value for name, value in steering.items() if value is not None}
        if not config.sparse_layers and (steering or replay is not None):
            raise MoejaxError("routing cannot be changed: this model has no experts")
        routing = self
        if experts_per_token is not None:
            routing = replace(routing, experts_per_token=_counts(config, self.counts(config), experts_per_token))
        if steering:
            routing = replace(routing, steering=_steered(config, self.steering, **steering))
        if replay is not None:
            ids, real = (replay.expert_ids, replay.mask) if hasattr(replay, "expert_ids") else (replay, None)
            routing = routing.replaying(config, ids, real)
        routing.require_enough_experts(config)
        return routing

    def require_enough_experts(self, config: ModelConfig) -> None:
        mask = self.steering.mask if self.steering and not is_traced(self.steering) else None
        for index, (layer, count) in enumerate(zip(config.sparse_layers, self.counts(config), strict=True)):
            masked = 0 if mask is None else mask[index].sum()
            if (left := config._experts_in(layer) - masked) < count:
                raise MoejaxError(f"the mask leaves layer {layer} {left} experts, and each token takes {count}")


def _counts(config: ModelConfig, before: tuple[int, ...], given: Any) -> int | tuple[int, ...]:
    if isinstance(given, Mapping):
        changes = {_sparse_index(config, layer): count for layer, count in given.items()}
        given = [changes.get(index, count) for index, count in enumerate(before)]
    listed = isinstance(given, list | tuple) or np.ndim(given) == 1
    counts = tuple(map(int, Routing(tuple(given) if listed else given).counts(config)))
    return counts[0] if len(set(counts)) == 1 else counts


def _sparse_index(config: ModelConfig, layer: Any) -> int:
    require_integer("a layer", layer, 0, config.layer_count - 1)
    if layer not in config.sparse_layers:
        raise MoejaxError(f"layer {layer} is dense: it has no experts")
    return config.sparse_layers.index(layer)


def _place(config: ModelConfig, what: str, pair: Any) -> tuple[int, int]:
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
        raise MoejaxError(f"{what} takes (layer, expert) pairs, not {pair!r:.60}")
    index = _sparse_index(config, pair[0])
    require_integer(f"in layer {pair[0]}, an expert", pair[1], 0, config._experts_in(pair[0]) - 1)
    return index, pair[1]


def expert_table(config: ModelConfig, what: str, pairs: Any) -> Bool[np.ndarray, "layers experts"]:
    """True at each (layer, expert)."""
    table = np.zeros((len(config.sparse_layers), config.expert_count), bool)
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        table[_place(config, what, pair)] = True
    return table


def _bias_table(config: ModelConfig, bias: Any) -> np.ndarray:
    if is_traced(bias):
        raise MoejaxError(
            "`route` takes a bias that is known; under jit or grad, add it with an edit of 'router_logits'"
        )
    table = np.zeros((len(config.sparse_layers), config.expert_count), np.float32)
    if isinstance(bias, Mapping):
        for pair, value in bias.items():
            require_number("a bias", value, -1e9, 1e9)
            table[_place(config, "bias", pair)] = value
        return table
    try:
        table[:] = np.nan if isinstance(bias, Number) else bias
    except (TypeError, ValueError):
        table[:] = np.nan
    if not (np.abs(table) <= 1e9).all():
        raise MoejaxError(f"bias is {{(layer, expert): number}}, or finite numbers of shape {table.shape}")
    return table


def _steered(
    config: ModelConfig, before: Any, top_p: Any = None, bias: Any = None, mask: Any = (), zero: Any = ()
) -> Steering:
    """Adds changes to the steering `before`. All arrays are always present, so one compiled step serves any."""
    tables = expert_table(config, "mask", mask), expert_table(config, "zero", zero)
    uncut = np.ones(len(config.sparse_layers), np.float32)
    fresh: Any = Steering._make([_bias_table(config, {} if bias is None else bias), *tables, uncut])
    if before:
        fresh = Steering(before.bias + fresh.bias, before.mask | fresh.mask, before.zero | fresh.zero, before.top_p)
    if top_p is not None:
        require_number("routing's top_p", top_p, 0, 1)
        fresh = fresh._replace(top_p=np.full_like(fresh.top_p, top_p))
    return fresh

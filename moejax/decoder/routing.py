"""Changes to a model's routing, as data that enters the compiled step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float32, Int32

from moejax.decoder.inputs import is_traced
from moejax.decoder.replay import Recording, Replayed, recording_of
from moejax.errors import MoejaxError, require_integer, require_number
from moejax.nn.batch import Batch
from moejax.nn.config import ModelConfig
from moejax.nn.points import ROUTING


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
        """Those at which it acts."""
        if self.steering is not None:
            return list(ROUTING)
        return [] if self.replay is None and self.experts_per_token is None else ["expert_ids"]

    def counts(self, config: ModelConfig) -> tuple[int, ...]:
        """Of experts for a token, in each sparse layer."""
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
            routing = routing.replaying(config, getattr(replay, "expert_ids", replay), getattr(replay, "_real", None))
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
    """Always with all of its arrays, so that one compiled step serves them all."""
    tables = expert_table(config, "mask", mask), expert_table(config, "zero", zero)
    uncut = np.ones(len(config.sparse_layers), np.float32)
    fresh: Any = Steering._make([_bias_table(config, {} if bias is None else bias), *tables, uncut])
    if before:
        fresh = Steering(before.bias + fresh.bias, before.mask | fresh.mask, before.zero | fresh.zero, before.top_p)
    if top_p is not None:
        require_number("routing's top_p", top_p, 0, 1)
        fresh = fresh._replace(top_p=np.full_like(fresh.top_p, top_p))
    return fresh

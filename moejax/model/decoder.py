"""The one decoder that every family uses."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Float32, Int

from moejax.errors import ContextError, MoejaxError, require_integer
from moejax.jax_settings import numpy_rules
from moejax.model.activations import NOTHING, Observer
from moejax.model.cache import Cache, LayerState, cache_bytes, cache_dtype, empty_state
from moejax.model.config import ModelConfig
from moejax.model.edits import Edit
from moejax.model.ends import Ends
from moejax.model.inputs import Tokens, checked_tokens, is_traced, require_in_vocabulary
from moejax.model.layers import Layer
from moejax.model.parts import Hidden, Setup
from moejax.model.points import checked_layers
from moejax.model.replay import UNSETTLED_GAPS, settled
from moejax.model.routing import Routing
from moejax.model.stages import Label, Passed, Stage, through_layers
from moejax.model.steering import refuse_strays
from moejax.model.trip import Segments, Trip
from moejax.model.weights import WeightName
from moejax.parallel import Partition
from moejax.quant import AnyWeight, PackedWeight
from moejax.quant.adapted import base_of


class Output(NamedTuple):
    logits: Float32[Array, "*batch tokens vocabulary"]
    cache: Cache | None  # if one was given


@partial(jax.jit, static_argnums=3)
@numpy_rules()
def begin(
    ends: Ends, tokens: Tokens, lengths: Array | None = None, capacity: int = 0
) -> tuple[Hidden, Trip, Bool[Array, " batch"]]:
    """From a cache's `lengths`, or else from nothing. Also says which rows that cache cannot take."""
    ids, (batch, width), segments = tokens.ids, tokens.ids.shape, None
    counts = jnp.full(batch, width, jnp.int32) if tokens.counts is None else tokens.counts
    if tokens.segments is not None:
        segments = Segments.of(tokens.segments, packed=lengths is None)
        ids, counts = jnp.where(segments.real, ids, 0), segments.real.sum(axis=1, dtype=jnp.int32)
    starts, capacity = (jnp.zeros(batch, jnp.int32), width) if lengths is None else (lengths, capacity)
    stops, refused = jnp.minimum(starts + counts, capacity), starts + counts > capacity
    trip = Trip.of(ends.setup.config, ids, starts, stops, segments, tokens.turns, tokens.overlay)
    x = ends.enter(ends.embed(ids) if tokens.embeddings is None else tokens.embeddings, tokens.overlay)
    if tokens.segments is not None:
        x = jnp.where(trip.real[..., None], x, 0)
        refused |= (lengths is not None) & (tokens.segments != trip.real).any(axis=1)
    return x, trip if tokens.overlay else trip._replace(deepstack=tokens.deepstack), refused


def _require_fitting_cache(cache: Cache, tokens: Tokens, layers: int) -> None:
    """As far as is known: under `jit`, that is only the shapes."""
    if len(cache.layers) != layers:
        raise MoejaxError(f"the cache has {len(cache.layers)} layers, and the model {layers}")
    if len(cache.lengths) != len(tokens.ids):
        raise MoejaxError(f"the cache holds {len(cache.lengths)} sequences, and {len(tokens.ids)} were given")
    if is_traced(tokens.segments):
        return
    if tokens.segments is not None and (tokens.segments >> 1).any():
        raise MoejaxError("with a cache a row is one sequence, so segments must be 0 or 1")
    new = tokens.ids.shape[1] if tokens.segments is None else tokens.segments.sum(axis=1)
    held = 0 if is_traced(cache.lengths) else np.asarray(cache.lengths)
    if (needed := np.max(held + new)) > cache.capacity:
        raise ContextError(f"the cache has room for {cache.capacity:,} tokens in a sequence, and {needed:,} are needed")


class Decoder(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[WeightName, AnyWeight],
        partition: Partition,
        dtype: DTypeLike,
        routing: Routing | None = None,
        edits: tuple[Edit, ...] = (),
    ) -> None:
        packed = any(isinstance(base_of(weight), PackedWeight) for weight in weights.values())
        self.setup = Setup(config, partition, jnp.dtype(dtype), cache_dtype(partition.kernels.backend, packed, dtype))
        by_layer: dict[int | None, dict[str, AnyWeight]] = defaultdict(dict)
        for (layer, role), weight in weights.items():
            by_layer[layer][role] = weight
        self.ends = Ends(self.setup, by_layer[None])
        self.layers = nnx.List([Layer(self.setup, by_layer[layer]) for layer in range(config.layer_count)])
        self.routing: Routing = nnx.data(routing or Routing())
        self.edits: tuple[Edit, ...] = nnx.data(edits)

    @property
    def config(self) -> ModelConfig:
        return self.setup.config

    def weights(self) -> dict[WeightName, AnyWeight]:
        """As the constructor takes them."""
        parts: Any = [(None, self.ends), *enumerate(self.layers)]
        return {(layer, role): weight for layer, part in parts for role, weight in part.weights().items()}

    def with_weights(self, weights: Mapping[WeightName, AnyWeight]) -> "Decoder":
        """A new model that shares all the other weights with this one."""
        weights, setup = {**self.weights(), **weights}, self.setup
        return Decoder(self.config, weights, setup.partition, setup.dtype, self.routing, self.edits)

    def _view(self, **changes: Any) -> "Decoder":
        """It shares this model's arrays, in modules of its own: updating either model leaves the other as it is."""
        view = jax.tree.map(lambda array: array, self)
        vars(view).update(changes)  # Flax would take an assignment under `grad` for a change to this model
        return view

    def with_routing(self, routing: Routing) -> "Decoder":
        return self._view(routing=routing)

    def with_edits(self, edits: tuple[Edit, ...]) -> "Decoder":
        return self._view(edits=edits)

    def placed(self) -> "Decoder":
        """A view with its routing on its devices."""
        return self.with_routing(self.setup.partition.replicate(self.routing))

    def new_cache(self, capacity: int, batch: int = 1) -> Cache:
        require_integer("a cache's capacity", capacity, 1, 1 << 24)
        require_integer("a cache's batch", batch, 1, 1 << 24)
        partition, dtype = self.setup.partition, self.setup.cache_dtype
        each = cache_bytes(self.config, partition.splits, partition.own_sequences(batch), capacity, dtype)
        partition.require_memory(each, f"a cache of {batch * capacity:,} tokens", "lower the context or max_tokens")
        states = tuple(
            LayerState(
                empty_state(self.config, stage.layer.recurrent, partition, batch, capacity, dtype),
                partition.replicate(jax.tree.map(jnp.copy, stage.first_edit_states(batch))),  # a step uses them up
            )
            for stage in self.stages()
        )
        return Cache(states, jnp.zeros(batch, jnp.int32, device=partition.replicated), capacity)

    def embed(self, ids: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        """An id outside the vocabulary raises, or under `jit` gives NaN."""
        require_in_vocabulary(self.config, ids, "the input")
        return self.ends.embed(ids)

    def stages(self, observer: Observer = NOTHING, most_experts: int = 0) -> list[Stage]:
        """`most_experts` makes room for rows that ask for more than the routing gives."""
        config, stages = self.config, []
        counts = dict(zip(config.sparse_layers, self.routing.counts(config), strict=True))
        edits: list[tuple[Edit, ...]] = [()] * (config.layer_count + 1)
        if self.routing.replay is not None and self.routing.replay.has_known_gaps:
            raise MoejaxError(UNSETTLED_GAPS)
        functions = {function: function.as_it_is_now() for function in {edit.function for edit in self.edits}}
        for edit in self.edits:
            in_any_layer = replace(edit, layers=None, function=functions[edit.function])  # layers share programs
            for number in checked_layers(config, edit.point, edit.layers):
                edits[number] += (in_any_layer,)
        for number, layer in enumerate(self.layers):
            usual = counts.get(number, 0)
            stage = Stage(
                layer,
                number=np.int32(number),
                sparse_index=np.int32(bisect_left(config.sparse_layers, number)),
                routing=self.routing,
                edits=edits[number],
                closing_edits=edits[-1] if number == config.layer_count - 1 else (),
                usual_experts=usual,
                most_experts=usual and max(usual, most_experts),
                observer=observer,
                label=Label(number),
            )
            stages.append(stage)
        return stages

    def _replay_settled(self, tokens: Tokens, trip: Trip, cached: bool) -> tuple["Decoder", Bool[Array, " #batch"]]:
        """A view whose recording fits these tokens' padding, and the rows for which none can."""
        recording: Any = self.routing.replay
        if cached or not (recording.has_known_gaps or is_traced(recording)):
            return self, recording.gaps.any(axis=1)
        given = np.int32(tokens.ids.shape[1]) if tokens.counts is None else tokens.counts.max()
        recording, misfits = settled(recording, trip.real, given)
        if not is_traced(misfits) and np.asarray(misfits).any():
            raise MoejaxError(UNSETTLED_GAPS)
        return self.with_routing(replace(self.routing, replay=recording)), misfits

    @numpy_rules()
    def run(self, tokens: Tokens, cache: Cache | None = None, observer: Observer = NOTHING) -> tuple[Passed, Trip]:
        """Up to the final norm."""
        if cache:
            _require_fitting_cache(cache, tokens, len(self.layers))
        x, trip, refused = begin(self.ends, tokens, *((cache.lengths, cache.capacity) if cache else ()))
        model = self
        if self.routing.replay is not None:
            model, misfits = self._replay_settled(tokens, trip, cached=cache is not None)
            refused |= misfits
        passed = through_layers(model.stages(observer), x, cache.layers if cache else (None,) * len(self.layers), trip)
        refuse_strays(passed.strays)
        if is_traced(refused):  # then the checks could not raise
            passed = passed._replace(x=jnp.where(refused[:, None, None], jnp.nan, passed.x))
        return passed, trip

    @numpy_rules()
    def __call__(
        self,
        ids: Int[Array, "*batch tokens"] | None = None,
        *,
        embeddings: Float[Array, "*batch tokens hidden"] | None = None,
        positions: Int[Array, "*batch tokens"] | Int[Array, "3 *batch tokens"] | None = None,
        cache: Cache | None = None,
        segments: Int[Array, "*batch tokens"] | None = None,
        deepstack: Float[Array, "layers *batch tokens hidden"] | None = None,
    ) -> Output:
        """`embeddings`, if given, stand in for the rows that `ids` would look up. The cache is never changed.

        `positions` are RoPE's. With M-RoPE they may lead with an axis for time, height and width.
        In `segments`, 0 is padding, and a new number begins a new sequence; with a cache they are 0 or 1.
        `deepstack` is added to the outputs of the first layers, as Qwen3-VL does with an image's features.
        """
        tokens, shape = checked_tokens(self.config, ids, segments, embeddings, positions, deepstack)
        passed, trip = self.run(tokens, cache)
        states: Any = passed.states
        return Output(
            self.ends.logits(passed.x.reshape(*shape, -1)), cache and Cache(states, trip.stops, cache.capacity)
        )

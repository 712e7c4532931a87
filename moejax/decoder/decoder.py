"""What every family's model is built on. The family makes its modules, and this runs them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Float32, Int

from moejax.decoder.cache_check import require_cacheable
from moejax.decoder.describing import facts_of
from moejax.decoder.edits import Edit
from moejax.decoder.forward import HookedLayer, LayerOptions, LayerOutput, checked_call, run_layers
from moejax.decoder.inputs import checked_batch, is_traced, require_fitting_cache, require_in_vocabulary
from moejax.decoder.programs import call_program
from moejax.decoder.routing import UNSETTLED_GAPS, Routing, settled
from moejax.decoder.routing_hooks import refuse_invalid_ids
from moejax.errors import MoejaxError, require_integer
from moejax.jax_settings import numpy_rules
from moejax.kernels.attention import PAGE_TOKENS
from moejax.nn.batch import Batch
from moejax.nn.block import Block, Hidden, role_of
from moejax.nn.cache import Cache, LayerState, Stateful, auxiliaries_of, cache_bytes, mixer_of
from moejax.nn.config import ModelConfig
from moejax.nn.context import NO_OBSERVER, Observers
from moejax.nn.linear import multiply
from moejax.nn.points import checked_layers
from moejax.nn.rope import Rotation
from moejax.nn.summary import Summary, weights_in
from moejax.nn.tree import (
    custom_variables,
    joined,
    named_variables,
    weights_of,
    with_attributes,
    with_roles,
    with_values,
)
from moejax.quant import AnyWeight
from moejax.roles import ROLES, Shape, WeightName


class Output(NamedTuple):
    logits: Float32[Array, "*batch tokens vocabulary"]
    cache: Cache | None  # if one was given


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    """How a model is run, beyond its modules."""

    routing: Routing = field(default_factory=Routing)
    edits: tuple[Edit, ...] = ()


class Decoder(Block):
    """The base class of every family's model, and so of `lm.model`.

    A subclass takes a `ModelConfig`, makes `embed_tokens`, `rotary_emb` and an `nnx.List` of `layers`, and defines
    `unembed`. This class runs the layers in turn.
    """

    embed_tokens: Any
    rotary_emb: Any
    layers: Any  # an `nnx.List`

    _view: View
    _swap_id: int = 0  # see `LayerOptions`

    def unembed(self, x: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        """Turns the last layer's output into logits."""
        raise NotImplementedError

    def tied_head(self, x: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        """Multiplies by the table of embeddings, however `embed_tokens` has been wrapped."""
        for holder in named_variables(self.embed_tokens).values():
            if role_of(holder) == "embedding":
                return multiply(self.runtime, x, holder)[0]
        raise MoejaxError("this model's head is tied to its table of embeddings, which `embed_tokens` no longer holds")

    @property
    def config(self) -> ModelConfig:
        return self.runtime.config

    def _summary(self) -> Summary:
        if "runtime" not in vars(self) or self._view is None:  # it is only declared, or only a part
            return Summary.of(self, weights_in(self))
        shapes = declared_shapes(type(self), self.config)
        weights = weights_in(self, lambda path, role: shapes.get((layer_at(path), role)))
        return Summary.of(self, weights, list(facts_of(self, weights)))

    # The way forward.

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
        """Runs the model, and returns an `Output` of `logits` and a new `cache`. The given cache never changes.

        Args:
            embeddings: Rows to use in place of those that `ids` would look up.
            positions: RoPE's positions. For an image they lead with an axis for time, height and width. It takes fewer
                positions than tokens, so keep passing them when you go on from a cache.
            segments: 0 marks padding, and each new number starts a new sequence. With a cache they must be 0 or 1.
            deepstack: [layers, batch, tokens, hidden], to add to the outputs of the first layers, as Qwen3-VL does.
        """
        batch, shape = checked_batch(self.config, ids, segments, embeddings, positions, deepstack)
        output, batch = self.run(batch, cache)
        states: Any = output.states
        logits = self.without_layers().logits(output.x.reshape(*shape, -1))
        return Output(logits, cache and Cache(states, batch.stops, cache.capacity))

    @numpy_rules()
    def run(
        self, batch: Batch, cache: Cache | None = None, observer: Observers = NO_OBSERVER, depth: int | None = None
    ) -> tuple[LayerOutput, Batch]:
        """Runs all layers or the first `depth`, without `unembed`. Also returns the batch as the layers saw it."""
        if cache:
            require_fitting_cache(cache, batch, len(self.layers))
        cached = cache and (cache.lengths, np.int32(cache.capacity))
        x, started, refused = call_program(_start_after, self.without_layers(), batch, cached)
        model = self
        if self.routing.replay is not None:
            model, misfits = self._with_replay_settled(batch.stops.max(), started, cached=cache is not None)
            refused |= misfits

        layers = model.hooked_layers(observer, depth=depth)
        output = run_layers(layers, x, cache.layers if cache else [None] * len(layers), started)
        refuse_invalid_ids(output.invalid_ids)
        if is_traced(refused):  # then the checks could not raise
            output = output._replace(x=jnp.where(refused[:, None, None], jnp.nan, output.x))
        return output, started

    @partial(jax.named_call, name="embedding")
    def start(self, batch: Batch) -> tuple[Hidden, Batch]:
        """The first layer's input, and the batch with what all layers share."""
        batch = batch.with_packing()
        positions = batch.positions if batch.position_ids is None else batch.position_ids
        rotation = Rotation(*checked_call(self.rotary_emb, "rotary_emb", positions))
        if batch.embeddings is not None and batch.modalities is None:
            x = batch.embeddings
        else:
            x = checked_call(self.embed_tokens, "embed_tokens", batch.ids)
        if batch.embeddings is not None and batch.modalities is not None:
            x = jnp.where(batch.modalities[..., None] > 0, batch.embeddings, x)
        x = x.astype(jnp.float32) * self.config.embedding_scale
        if batch.packing:
            x = jnp.where(batch.mask[..., None], x, 0)
        return x, batch._replace(embeddings=None, position_ids=None, rotation=rotation)

    @numpy_rules()
    def embed(self, ids: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        """Returns the embeddings of some ids."""
        require_in_vocabulary(self.config, ids, "the input")
        return self.embed_tokens(ids)

    @numpy_rules()
    @partial(jax.named_call, name="head")
    def logits(self, x: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        """Calls `unembed` in a way that does not depend on the user's JAX settings."""
        return checked_call(self, "the head", x, method="unembed").astype(jnp.float32)

    def hooked_layers(
        self, observer: Observers = NO_OBSERVER, max_top_k: int = 0, depth: int | None = None
    ) -> list[HookedLayer]:
        """`max_top_k` makes room for rows that ask for more experts than the routing gives."""
        config, routing = self.config, self.routing
        if routing.replay is not None and routing.replay.has_known_gaps:
            raise MoejaxError(UNSETTLED_GAPS)
        if len(self.layers) != config.layer_count:
            raise MoejaxError(
                f"the config has {config.layer_count} layers, and the model {len(self.layers)}; use `replace`"
            )
        top_ks = dict(zip(config.sparse_layers, routing.counts(config), strict=True))
        edits, depth = self._edits_by_layer(), depth or config.layer_count
        final_edits = tuple(edit for edit in edits[depth] if edit.point == "residual")

        def hooked(index: int) -> HookedLayer:
            top_k = top_ks.get(index, 0)
            options = LayerOptions(
                self.runtime,
                expert_count=config._experts_in(index),
                top_k=top_k,
                max_top_k=max(top_k, max_top_k) if top_k else 0,
                observer=observer.in_layer(index),
                swap_id=self._swap_id,
                number=index,
            )
            return HookedLayer(
                self.layers[index],
                np.int32(index),
                np.int32(bisect_left(config.sparse_layers, index)),
                routing,
                edits[index],
                final_edits=final_edits if index == depth - 1 else (),
                options=options,
            )

        return [hooked(index) for index in range(depth)]

    def _edits_by_layer(self) -> dict[int, tuple[Edit, ...]]:
        by_layer: dict[int, tuple[Edit, ...]] = defaultdict(tuple)
        functions = {function: function.as_it_is_now() for function in {edit.function for edit in self.edits}}
        for edit in self.edits:
            in_any_layer = replace(edit, layers=None, function=functions[edit.function])  # layers share programs
            for index in checked_layers(self.config, edit.point, edit.layers):
                by_layer[index] += (in_any_layer,)
        return by_layer

    def _with_replay_settled(self, width: Any, batch: Batch, cached: bool) -> tuple[Self, Bool[Array, " #batch"]]:
        """Fits the recording to the padding of a batch that was given `width` wide, and flags rows that do not fit."""
        recording: Any = self.routing.replay
        if cached or not (recording.has_known_gaps or is_traced(recording)):
            return self, recording.gaps.any(axis=1)
        recording, misfits = settled(recording, batch.mask, width)
        if not is_traced(misfits) and np.asarray(misfits).any():
            raise MoejaxError(UNSETTLED_GAPS)
        return self.with_routing(replace(self.routing, replay=recording)), misfits

    # The cache.

    def new_cache(self, capacity: int, sequences: int = 1, paged: bool = False) -> Cache:
        """If it is `paged`, the capacity is that of all sequences together, and a batch must name its pages."""
        require_integer("a cache's capacity", capacity, 1, 1 << 30 if paged else 1 << 24)
        require_integer("a cache's batch", sequences, 1, 1 << 24)
        pages, page_tokens = (capacity // PAGE_TOKENS, PAGE_TOKENS) if paged else (sequences, capacity)
        size = self.cache_bytes(0, sequences) + self.page_bytes(page_tokens, pages)
        partition, what = self.runtime.partition, f"a cache of {pages * page_tokens:,} tokens"
        partition.require_memory(size, what, "lower the context or max_tokens")
        require_cacheable(with_attributes(self, _view=View()))

        def of_block(block: Stateful) -> Any:
            return block._empty_state(sequences if block._recurrent else pages, page_tokens)

        def empty_state(layer: HookedLayer) -> LayerState:
            of_edits = jax.tree.map(jnp.copy, layer.first_edit_states(sequences))  # they will be donated
            mixer, auxiliary = mixer_of(layer.layer), auxiliaries_of(layer.layer)
            of_auxiliary = {name: of_block(block) for name, block in auxiliary.items()}
            return LayerState(
                None if mixer is None else of_block(mixer), partition.replicate(of_edits), of_auxiliary or None
            )

        lengths = jnp.zeros(sequences, jnp.int32, device=partition.replicated)
        return Cache(tuple(map(empty_state, self.hooked_layers())), lengths, capacity)

    def cache_bytes(self, capacity: int, sequences: int) -> int:
        """The size of the cache on one device."""
        partition, dtype = self.runtime.partition, self.runtime.cache_dtype
        return cache_bytes(self.layers, partition.splits, partition.own_sequences(sequences), capacity, dtype)

    def page_bytes(self, page_tokens: int, pages: int) -> int:
        """The size of the paged state alone, such as keys and values, on one device."""
        return self.cache_bytes(page_tokens, pages) - self.cache_bytes(0, pages)

    # Views. Each shares this model's arrays in modules of its own, so updating one leaves the other as it is.

    @property
    def routing(self) -> Routing:
        return self._view.routing

    @property
    def edits(self) -> tuple[Edit, ...]:
        return self._view.edits

    def with_routing(self, routing: Routing) -> Self:
        return with_attributes(jax.tree.map(lambda array: array, self), _view=replace(self._view, routing=routing))

    def with_edits(self, edits: tuple[Edit, ...]) -> Self:
        return with_attributes(jax.tree.map(lambda array: array, self), _view=replace(self._view, edits=edits))

    def placed(self) -> Self:
        """Puts the routing's arrays on the devices. The result shares this model's modules, and is only for running."""
        return with_attributes(self, _view=replace(self._view, routing=self.runtime.partition.replicate(self.routing)))

    # Its parts: each layer, and all the rest. A part's weights go by their roles, and it has programs of its own.

    def without_layers(self) -> Self:
        return with_attributes(self, layers=(), _view=None)

    def parts(self) -> dict[int | None, Any]:
        return {None: self.without_layers()} | dict(enumerate(self.layers))

    def with_parts(self, parts: Mapping[int | None, Any]) -> Self:
        layers: Sequence[nnx.Module] = [part for index, part in parts.items() if index is not None]
        return with_attributes(parts[None], layers=nnx.List(layers), _view=self._view, _swap_id=self._swap_id)

    def weights(self) -> dict[WeightName, AnyWeight]:
        return {(index, role): w for index, part in self.parts().items() for role, w in weights_of(part).items()}

    def weight_shapes(self) -> dict[WeightName, Shape]:
        """The shapes as stored in a file, without a mesh's padding. Weights that `swap` has dropped are left out."""
        weights = self.weights()
        return {name: shape for name, shape in declared_shapes(type(self), self.config).items() if name in weights}

    def custom_variables(self) -> dict[str, Any]:
        """The variables that have no role, by their paths."""
        parts = self.parts().items()
        return {joined(path_of(i), path): node for i, part in parts for path, node in custom_variables(part).items()}

    def with_weights(self, weights: Mapping[WeightName, AnyWeight], custom: Mapping[str, Any] | None = None) -> Self:
        """Returns a copy with these weights and custom parameters in place of its own."""
        by_role: dict[int | None, dict[str, AnyWeight]] = defaultdict(dict)
        by_path: dict[int | None, dict[str, Any]] = defaultdict(dict)
        for (index, role), weight in weights.items():
            by_role[index][role] = weight
        for path, value in (custom or {}).items():
            index = layer_at(path)
            by_path[index][path if index is None else path.removeprefix(f"{path_of(index)}.")] = value
        return self.with_parts({i: with_values(part, by_role[i], by_path[i]) for i, part in self.parts().items()})


def path_of(layer: int | None) -> str:
    return "" if layer is None else f"layers.{layer}"


def layer_at(path: str) -> int | None:
    return int(path.split(".")[1]) if path.startswith("layers.") else None


@lru_cache(maxsize=16)
def declared_model(model_class: Any, config: ModelConfig) -> Decoder:
    """The tree as a family makes it, with roles and shapes but no values. It is shared, so never change it."""
    with jax.ensure_compile_time_eval():
        model = model_class(config)
        model._view = nnx.data(View())
        return model.with_parts({index: with_roles(part) for index, part in model.parts().items()})


@lru_cache(maxsize=16)
def declared_shapes(model_class: Any, config: ModelConfig) -> Mapping[WeightName, Shape]:
    """The shapes of the family's weights, in the order in which files have them."""
    weights = declared_model(model_class, config).weights()
    names = ((layer, role) for layer in (None, *range(config.layer_count)) for role in ROLES)
    return {name: weights[name].shape for name in names if name in weights}


def _start_after(
    model: Decoder, batch: Batch, cached: tuple[Array, Array] | None
) -> tuple[Hidden, Batch, Bool[Array, " batch"]]:
    """`start`, after the tokens in a cache of these lengths and this capacity. Also says which rows it cannot take."""
    if cached is None:
        return *model.start(batch), jnp.zeros(len(batch.ids), bool)
    (lengths, capacity), segments = cached, batch.segments
    batch = batch.with_packing(one_sequence_in_a_row=True)
    stops = lengths + batch.stops
    refused = stops > capacity
    if segments is not None:
        refused |= (segments != batch.mask).any(axis=1)
    return *model.start(batch._replace(starts=lengths, stops=jnp.minimum(stops, capacity))), refused

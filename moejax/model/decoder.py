"""The one decoder that every family uses."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int

from moejax.errors import MoejaxError, require_integer
from moejax.kernels.shapes import require_shape
from moejax.model.cache import KVCache, cache_bytes, cache_dtype
from moejax.model.config import ModelConfig
from moejax.model.layers import Hidden, Layer, Positions, RMSNorm, Setup, project
from moejax.model.observation import NOTHING, Observer
from moejax.model.rope import Rotation
from moejax.model.routing import LayerRouting, Routing
from moejax.model.variables import Adapted, hold
from moejax.model.weights import WeightName
from moejax.parallel import Partition
from moejax.quant import AnyWeight, PackedWeight
from moejax.quant.adapted import base_of


class Output(NamedTuple):
    logits: Float32[Array, "*batch tokens vocabulary"]
    cache: KVCache | None  # if one was given


def _call(layer: Layer, *operands: Any) -> Any:
    return layer(*operands)


def _call_in_turn(layer: Layer, x: Hidden, *operands: Any) -> Any:
    """The barrier has an adapter's gradients finished with their layer's. XLA would keep their operands to the end."""
    graph, adapter, *rest = nnx.split(layer, nnx.LoRAParam, ...)
    adapter, x = lax.optimization_barrier((adapter, x))
    return nnx.merge(graph, adapter, *rest)(x, *operands)


# Compiled, so that layers with the same weight types are traced once between them.
_STATIC = (5, 6)
_run_layer = jax.jit(_call, static_argnums=_STATIC)
_run_layer_and_forget = jax.jit(jax.checkpoint(_call_in_turn, static_argnums=_STATIC), static_argnums=_STATIC)


class Decoder(nnx.Module):
    def __init__(
        self, config: ModelConfig, weights: Mapping[WeightName, AnyWeight], partition: Partition, dtype: DTypeLike
    ) -> None:
        self.setup = Setup(config, partition, jnp.dtype(dtype))
        by_layer: dict[int | None, dict[str, AnyWeight]] = defaultdict(dict)
        for (layer, role), weight in weights.items():
            by_layer[layer][role] = weight
        self.embedding = hold(by_layer[None]["embedding"])
        self.layers = nnx.List([Layer(self.setup, by_layer[layer]) for layer in range(config.layer_count)])
        self.norm = RMSNorm(self.setup, by_layer[None]["norm"])
        self.head = None if config.tied_embeddings else hold(by_layer[None]["head"])
        packed = any(isinstance(base_of(weight), PackedWeight) for weight in weights.values())
        self.cache_dtype = cache_dtype(partition.kernels.backend, packed, dtype)

    @property
    def config(self) -> ModelConfig:
        return self.setup.config

    def weights(self) -> dict[WeightName, AnyWeight]:
        """As the constructor takes them."""
        named = {}
        holders = jax.tree.leaves_with_path(self, is_leaf=lambda node: isinstance(node, nnx.Variable | Adapted))
        for path, holder in holders:
            steps = jax.tree_util.keystr(path, simple=True, separator=" ").split()
            role = {"scale": steps[len(steps) - 2], "weight": "router", "bias": "router_bias"}.get(steps[-1], steps[-1])
            named[int(steps[1]) if steps[0] == "layers" else None, role] = holder.get_value()
        return named

    def with_weights(self, weights: Mapping[WeightName, AnyWeight], config: ModelConfig | None = None) -> "Decoder":
        """A new model that shares all the other weights with this one."""
        return Decoder(config or self.config, {**self.weights(), **weights}, self.setup.partition, self.setup.dtype)

    def new_cache(self, capacity: int, batch: int = 1) -> KVCache:
        require_integer("a cache's capacity", capacity, 1, 1 << 24)
        require_integer("a cache's batch", batch, 1, 1 << 24)
        partition = self.setup.partition
        each = cache_bytes(self.config, partition.splits, partition.own_sequences(batch) * capacity, self.cache_dtype)
        partition.require_memory(each, f"a cache of {batch * capacity:,} tokens", "lower the context or max_tokens")
        return KVCache.empty(self.config, partition, batch, capacity, self.cache_dtype)

    def embed(self, ids: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        """An id outside the vocabulary gives NaN."""
        rows = self.setup.partition.embed(self.embedding.get_value(), ids)
        return jnp.where(((ids >= 0) & (ids < self.config.vocabulary_size))[..., None], rows, jnp.nan)

    def hidden_states(
        self,
        embeddings: Float[Array, "batch tokens hidden"],
        cache: KVCache,
        *,
        positions: Int[Array, "*axes batch tokens"] | None = None,
        deepstack: Float[Array, "layers batch tokens hidden"] | None = None,
        routing: Routing | None = None,
        real_tokens: Int[Array, " batch"] | None = None,
        slots: Int[Array, " batch"] | None = None,
        observer: Observer = NOTHING,
        rematerialise: bool = False,
    ) -> tuple[Hidden, KVCache, list[Any]]:
        """Also gives what `observer` made of each layer, unless None.

        Tokens past `real_tokens` are padding, and are not cached. With `rematerialise`, a gradient keeps only each
        layer's input, and runs the layer again. `slots` are as for `attention`; `cache.lengths` are then by row.
        """
        config, tokens = self.config, embeddings.shape[1]
        routing, places = routing or Routing(), cache.lengths[:, None] + jnp.arange(tokens)
        changes = {
            layer: (routing.of_layer(index, config.experts_in(layer), places), count)
            for index, (layer, count) in enumerate(zip(config.sparse_layers, routing.counts(config), strict=True))
        }
        stops = cache.lengths + jnp.asarray(tokens if real_tokens is None else real_tokens, jnp.int32)
        # Traced code cannot raise, so a sequence that overflows its cache turns to NaN instead.
        overflows = (stops > cache.capacity)[:, None, None]
        stops = jnp.minimum(stops, cache.capacity)
        where = Positions(Rotation.at(config, places if positions is None else positions), cache.lengths, stops, slots)
        x, layer_caches, observations = embeddings.astype(jnp.float32) * config.embedding_scale, [], []
        run = _run_layer_and_forget if rematerialise else _run_layer
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache.layers, strict=True)):
            x, layer_cache, observed = run(
                layer, x, where, layer_cache, *changes.get(index, (LayerRouting(), 0)), observer
            )
            if deepstack is not None and index < len(deepstack):
                x += deepstack[index]
            layer_caches.append(layer_cache)
            observations += [] if observed is None else [observed]
        return jnp.where(overflows, jnp.nan, x), KVCache(tuple(layer_caches), stops), observations

    def logits(self, hidden: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        head = {"embedding": self.embedding} if self.head is None else {"head": self.head}
        (logits,) = project(self.setup, self.norm(hidden) / self.config.logit_divisor, **head)
        return logits[..., : self.config.vocabulary_size]  # a mesh may pad the vocabulary

    def _checked_positions(self, given: Any, shape: tuple[int, ...]) -> Int[Array, "*axes batch tokens"]:
        """`shape` is that of the tokens."""
        positions, tokens = jnp.asarray(given), shape[-1]
        plain = list(dict.fromkeys([shape, (tokens,), (1, tokens)]))
        spatial = [(3, *each) for each in plain if len(each) > 1 or math.prod(shape) == tokens]
        if positions.shape in spatial and not self.config.rope_sections:
            raise MoejaxError("positions on three axes need a model with M-RoPE: this config has no rope_sections")
        require_shape("the array of positions", positions, *plain, *(spatial if self.config.rope_sections else ()))
        return positions.reshape(-1, tokens) if positions.shape in plain else positions.reshape(3, -1, tokens)

    def __call__(
        self,
        ids: Int[Array, "*batch tokens"] | None = None,
        embeddings: Float[Array, "*batch tokens hidden"] | None = None,
        positions: Int[Array, "*batch tokens"] | Int[Array, "3 *batch tokens"] | None = None,
        cache: KVCache | None = None,
        routing: Routing | None = None,
        *,
        deepstack: Float[Array, "layers *batch tokens hidden"] | None = None,
    ) -> Output:
        """`embeddings`, if given, stand in for the rows that `ids` would look up.

        With M-RoPE, `positions` may lead with an axis for time, height and width.
        `deepstack` is added to the outputs of the first layers, as Qwen3-VL does with an image's features.
        """
        if embeddings is None:
            if ids is None:
                raise MoejaxError("the model needs ids or embeddings")
            embeddings = self.embed(jnp.asarray(ids, jnp.int32))
        if embeddings.ndim < 2 or embeddings.size == 0:
            raise MoejaxError(
                f"the model needs at least one token, in a list; it was given shape {embeddings.shape[:-1]}"
            )
        require_shape("the array of embeddings", embeddings, (*embeddings.shape[:-1], self.config.hidden_size))
        batched = embeddings.reshape(-1, *embeddings.shape[-2:])
        batch, tokens = batched.shape[:2]
        if deepstack is not None:
            deepstack = jnp.asarray(deepstack, jnp.float32)
            require_shape("deepstack", deepstack, (min(len(deepstack), len(self.layers)), *embeddings.shape))
            deepstack = deepstack.reshape(len(deepstack), *batched.shape)
        if cache and len(cache.layers) != len(self.layers):
            raise MoejaxError(f"the cache has {len(cache.layers)} layers, and the model {len(self.layers)}")
        if cache and len(cache.lengths) != batch:
            raise MoejaxError(f"the cache holds {len(cache.lengths)} sequences, and {batch} were given")
        hidden, filled, _ = self.hidden_states(
            batched,
            cache or KVCache.empty(self.config, self.setup.partition, batch, tokens, self.cache_dtype),
            positions=None if positions is None else self._checked_positions(positions, embeddings.shape[:-1]),
            deepstack=deepstack,
            routing=routing,
        )
        return Output(self.logits(hidden.reshape(embeddings.shape)), cache and filled)

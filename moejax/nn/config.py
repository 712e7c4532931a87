"""The settings that define a model."""

from dataclasses import dataclass, field
from functools import cached_property

from moejax.errors import MoejaxError, require_integer, require_kind, require_number
from moejax.kernels import RouterConfig
from moejax.nn.config_parts import (
    MAX_HEAD,
    MAX_LAYERS,
    MAX_POSITIONS,
    ClampedSwiGLU,
    DeltaNet,
    HyperConnections,
    Indexer,
    Latents,
    NGrams,
    SlidingWindow,
    Yarn,
)
from moejax.plain import make_plain

# Far above any real model, and low enough that a damaged file is refused before anything is built.
MAX_EXPERTS = 4096
_LIMITS = {
    "vocabulary_size": 1 << 22,
    "hidden_size": 1 << 17,
    "layer_count": MAX_LAYERS,
    "head_count": MAX_HEAD,
    "key_head_count": MAX_HEAD,
    "head_size": MAX_HEAD,
    "max_positions": MAX_POSITIONS,
}
_MAX_WIDTH = 1 << 20
PARTS = {  # the fields that hold one, or None
    "yarn": Yarn,
    "delta": DeltaNet,
    "window": SlidingWindow,
    "swiglu": ClampedSwiGLU,
    "latents": Latents,
    "streams": HyperConnections,
    "indexer": Indexer,
    "ngrams": NGrams,
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's architecture. Construct one for `moejax.init`; the sizes in the first two lines below are required.

    Attributes:
        vocabulary_size, hidden_size, layer_count, max_positions: The model's sizes.
        head_count, key_head_count, head_size: Attention's sizes.
        family: A GGUF architecture, "qwen3moe" by default, or a family that you have registered.
        expert_count, experts_per_token, expert_width: The experts' sizes. Without them the model is dense.
        expert_counts: Each sparse layer's number of experts, if they differ. `expert_count` is then the largest.
        dense_layers, dense_width: In a model with experts, the layers that have none, and the width of their MLP.
        shared_width: The width of an expert that every token takes.
        router: A `RouterConfig`.
        qk_norm, tied_embeddings, norm_epsilon: True, False and 1e-6 by default.
        rope_theta, rotary_size, yarn: RoPE's base, how much of a head it turns if not all, and any `Yarn`.
        rope_sections: For M-RoPE, how many frequencies follow time, height and width.
        attention_scale, embedding_scale, residual_scale, logit_divisor: Granite's multipliers. The first is `head_size
            ** -0.5` by default, and the others 1.
        qkv_limit: The limit to which OLMoE clips queries, keys and values.
        delta: A `DeltaNet`, in Qwen3-Next and later.
        streams, indexer, ngrams: `HyperConnections`, an `Indexer` and `NGrams`, in Qwen4.
        window, swiglu: A `SlidingWindow` and a `ClampedSwiGLU`, in gpt-oss.
        latents: `Latents`, in DeepSeek and GLM.
    """

    family: str = "qwen3moe"
    vocabulary_size: int
    hidden_size: int
    layer_count: int
    head_count: int
    key_head_count: int
    head_size: int
    max_positions: int
    expert_count: int = 0
    expert_counts: tuple[int, ...] = ()
    experts_per_token: int = 0
    expert_width: int = 0
    router: RouterConfig = field(default_factory=RouterConfig)
    dense_layers: tuple[int, ...] = ()
    dense_width: int = 0
    shared_width: int = 0
    delta: DeltaNet | None = None
    qk_norm: bool = True
    tied_embeddings: bool = False
    norm_epsilon: float = 1e-6
    rope_theta: float = 1e6
    rotary_size: int | None = None
    yarn: Yarn | None = None
    rope_sections: tuple[int, ...] = ()
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    qkv_limit: float | None = None
    window: SlidingWindow | None = None
    swiglu: ClampedSwiGLU | None = None
    latents: Latents | None = None
    streams: HyperConnections | None = None
    indexer: Indexer | None = None
    ngrams: NGrams | None = None

    def __post_init__(self) -> None:
        make_plain(self)
        require_kind("router", self.router, RouterConfig)
        for name, kind in PARTS.items():
            if getattr(self, name) is not None:
                require_kind(name, getattr(self, name), kind)
        for name, limit in _LIMITS.items():
            require_integer(name, getattr(self, name), 1, limit)
        require_kind("family", self.family, str, "a family's name")
        for layer in self.dense_layers:
            require_integer("each of dense_layers", layer, 0, self.layer_count - 1)
        require_integer("expert_count", self.expert_count, 0, MAX_EXPERTS)
        if self.sparse_layers:
            require_integer("expert_width", self.expert_width, 1, _MAX_WIDTH)
            for count in self.expert_counts:
                require_integer("each of expert_counts", count, 1, self.expert_count)
            if len(self.expert_counts) not in (0, len(self.sparse_layers)):
                raise MoejaxError(f"expert_counts needs an entry for each of {len(self.sparse_layers)} sparse layers")
            self._check_experts_per_token(self.experts_per_token)
        if len(self.sparse_layers) < self.layer_count:
            require_integer("dense_width", self.dense_width, 1, _MAX_WIDTH)
        if self.head_count % self.key_head_count:
            raise MoejaxError(f"{self.head_count} query heads cannot share {self.key_head_count} key heads equally")
        if self.rotary_size is not None:
            require_integer("rotary_size", self.rotary_size, 2, self.head_size)
        if self._rotary_size % 2:
            name = "rotary_size" if self.rotary_size else "head_size"
            raise MoejaxError(f"{name} must be even for RoPE, not {self._rotary_size}")
        require_integer("shared_width", self.shared_width, 0, _MAX_WIDTH)
        self._check_parts()
        if len(self.rope_sections) not in (0, 3):
            raise MoejaxError(f"M-RoPE needs three sections, not {self.rope_sections!r:.60}")
        for section in self.rope_sections:
            require_integer("each of M-RoPE's sections", section, 0, _LIMITS["head_size"])
        require_number("rope_theta", self.rope_theta, 2, 1e12)
        for name in ("norm_epsilon", "embedding_scale", "residual_scale", "logit_divisor"):
            require_number(name, getattr(self, name), 1e-30, 1e6)
        for name in ("attention_scale", "qkv_limit"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 1e-30, 1e6)

    def _check_parts(self) -> None:
        for what, part in (("the delta rule's", self.delta), ("the window's", self.window)):
            for layer in part.layers if part else ():
                require_integer(f"each of {what} layers", layer, 0, self.layer_count - 1)
        if self.latents:
            require_integer("with latents, rotary_size", self._rotary_size, 2, self.head_size - 1)
            require_integer("with latents, key_head_count", self.key_head_count, 1, 1)
        elif self.yarn and self.yarn.mscale_all_dim:
            raise MoejaxError("YaRN's mscale_all_dim is only for latent attention; give attention_scale instead")
        if self.indexer:
            require_integer("the indexer's head_size", self.indexer.head_size, self._rotary_size, MAX_HEAD)
        if ngrams := self.ngrams:
            require_integer("the n-grams' layer", ngrams.layer, 0, self.layer_count - 1)
            largest = (2**63 - 1) // max(self.vocabulary_size - 1, ngrams.end_id, 1)
            require_integer("with this vocabulary, an n-gram's multiplier", max(ngrams.multipliers), 1, largest)

    @cached_property
    def sparse_layers(self) -> tuple[int, ...]:
        """The layers that have experts."""
        layers = range(self.layer_count if self.expert_count else 0)
        return tuple(layer for layer in layers if layer not in self.dense_layers)

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        """The layers that have Gated DeltaNet."""
        return self.delta.layers if self.delta else ()

    @property
    def _rotary_size(self) -> int:
        return self.rotary_size or self.head_size

    @property
    def _score_scale(self) -> float:
        gain = self.yarn._gain(self.yarn.mscale_all_dim) if self.yarn else 1
        return (self.attention_scale or self.head_size**-0.5) * gain**2

    @property
    def _residual_width(self) -> int:
        return self.hidden_size * (self.streams.count if self.streams else 1)

    def _window_in(self, layer: int) -> int:
        """The size of the layer's sliding window, or 0 if it has none."""
        return self.window.size if self.window and layer in self.window.layers else 0

    def _experts_in(self, layer: int) -> int:
        if layer not in self.sparse_layers:
            return 0
        return self.expert_counts[self.sparse_layers.index(layer)] if self.expert_counts else self.expert_count

    @property
    def experts_by_layer(self) -> tuple[int, ...]:
        """Each layer's number of experts."""
        return tuple(map(self._experts_in, range(self.layer_count)))

    def _check_experts_per_token(self, count: int, layer: int | None = None) -> None:
        if not self.sparse_layers:
            raise MoejaxError("experts per token cannot be set: this model has no experts")
        held = min(self.expert_counts, default=self.expert_count) if layer is None else self._experts_in(layer)
        reachable = self.router._reachable(held)
        experts = f"{reachable} experts" + " in a token's groups" * (reachable < held)
        require_integer(f"with {experts}, experts per token", count, 1, reachable)

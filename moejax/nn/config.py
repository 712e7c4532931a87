"""The settings that define a model."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from moejax.errors import MoejaxError, require_integer, require_kind, require_number
from moejax.kernels import RouterConfig
from moejax.plain import make_plain

# Far above any real model, and low enough that a damaged file is refused before anything is built.
MAX_LAYERS = 1024
MAX_EXPERTS = 4096
_LIMITS = {
    "vocabulary_size": 1 << 22,
    "hidden_size": 1 << 17,
    "layer_count": MAX_LAYERS,
    "head_count": 1024,
    "key_head_count": 1024,
    "head_size": 1024,
    "max_positions": 1 << 24,
}
_MAX_WIDTH = 1 << 20
_MAX_TAPS = 16  # fewer than the tokens of a prompt's row


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None  # 1 + 0.1 ln(factor) if not given

    def __post_init__(self) -> None:
        make_plain(self)
        require_number("YaRN's factor", self.factor, 1, 1e6)
        require_integer("YaRN's original length", self.original_positions, 1, _LIMITS["max_positions"])
        for name in ("beta_fast", "beta_slow", "attention_factor"):
            if getattr(self, name) is not None:
                require_number(f"YaRN's {name}", getattr(self, name), 1e-6, 1e6)

    @property
    def _amplitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(self.factor)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The layers whose token mixer is Gated DeltaNet and not attention, and its sizes."""

    layers: tuple[int, ...]
    key_head_count: int
    value_head_count: int
    key_size: int
    value_size: int
    taps: int = 4  # of the convolution

    def __post_init__(self) -> None:
        make_plain(self)
        for layer in self.layers:
            require_integer("each of the delta rule's layers", layer, 0, MAX_LAYERS - 1)
        object.__setattr__(self, "layers", tuple(sorted(set(self.layers))))
        for name in ("key_head_count", "value_head_count", "key_size", "value_size"):
            require_integer(f"the delta rule's {name}", getattr(self, name), 1, _LIMITS["head_size"])
        require_integer("the convolution's taps", self.taps, 2, _MAX_TAPS)
        if self.value_head_count % self.key_head_count:
            raise MoejaxError(
                f"{self.value_head_count} value heads cannot share {self.key_head_count} key heads equally"
            )

    @property
    def _group(self) -> int:
        """Value heads for each key head."""
        return self.value_head_count // self.key_head_count

    @property
    def _key_width(self) -> int:
        return self.key_head_count * self.key_size

    @property
    def _value_width(self) -> int:
        return self.value_head_count * self.value_size

    @property
    def _channels(self) -> int:
        """Of the convolution: all queries, all keys, and all values."""
        return 2 * self._key_width + self._value_width


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str = "qwen3moe"
    vocabulary_size: int
    hidden_size: int
    layer_count: int
    head_count: int
    key_head_count: int
    head_size: int
    max_positions: int
    expert_count: int = 0
    expert_counts: tuple[int, ...] = ()  # of each sparse layer, if pruning left them uneven; the most is expert_count
    experts_per_token: int = 0
    expert_width: int = 0
    router: RouterConfig = field(default_factory=RouterConfig)
    dense_layers: tuple[int, ...] = ()  # in a model with experts, the layers that have none
    dense_width: int = 0
    shared_width: int = 0  # of the expert that every token of a sparse layer also takes
    delta: DeltaNet | None = None
    qk_norm: bool = True
    tied_embeddings: bool = False
    norm_epsilon: float = 1e-6
    rope_theta: float = 1e6
    rotary_size: int | None = None  # how much of a head RoPE turns, if not all
    yarn: Yarn | None = None
    rope_sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow time, height and width
    attention_scale: float | None = None  # head_size ** -0.5 if not given
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    def __post_init__(self) -> None:
        make_plain(self)
        require_kind("router", self.router, RouterConfig)
        if self.yarn is not None:
            require_kind("yarn", self.yarn, Yarn)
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
        if self.delta is not None:
            require_kind("delta", self.delta, DeltaNet)
        for layer in self.recurrent_layers:
            require_integer("each of the delta rule's layers", layer, 0, self.layer_count - 1)
        if len(self.rope_sections) not in (0, 3):
            raise MoejaxError(f"M-RoPE needs three sections, not {self.rope_sections!r:.60}")
        for section in self.rope_sections:
            require_integer("each of M-RoPE's sections", section, 0, _LIMITS["head_size"])
        require_number("rope_theta", self.rope_theta, 2, 1e12)
        for name in ("norm_epsilon", "attention_scale", "embedding_scale", "residual_scale", "logit_divisor"):
            if name != "attention_scale" or self.attention_scale is not None:
                require_number(name, getattr(self, name), 1e-30, 1e6)

    @cached_property
    def sparse_layers(self) -> tuple[int, ...]:
        layers = range(self.layer_count if self.expert_count else 0)
        return tuple(layer for layer in layers if layer not in self.dense_layers)

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return self.delta.layers if self.delta else ()

    @property
    def _rotary_size(self) -> int:
        return self.rotary_size or self.head_size

    @property
    def _score_scale(self) -> float:
        return self.attention_scale or self.head_size**-0.5

    def _experts_in(self, layer: int) -> int:
        if layer not in self.sparse_layers:
            return 0
        return self.expert_counts[self.sparse_layers.index(layer)] if self.expert_counts else self.expert_count

    @property
    def experts_by_layer(self) -> tuple[int, ...]:
        return tuple(map(self._experts_in, range(self.layer_count)))

    def _check_experts_per_token(self, count: int, layer: int | None = None) -> None:
        if not self.sparse_layers:
            raise MoejaxError("experts per token cannot be set: this model has no experts")
        held = min(self.expert_counts, default=self.expert_count) if layer is None else self._experts_in(layer)
        reachable = self.router._reachable(held)
        experts = f"{reachable} experts" + " in a token's groups" * (reachable < held)
        require_integer(f"with {experts}, experts per token", count, 1, reachable)

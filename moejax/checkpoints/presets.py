"""The types that a preset gives a model, and what the aliases hold, for planning without a download."""

from dataclasses import replace
from functools import partial
from typing import Any

from moejax.models.family import Outline, weight_shapes
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import DeltaNet
from moejax.quant.mixes import MIXES, Traits
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import WeightName, is_packable, unpacked_type

_30B = ModelConfig(
    vocabulary_size=151936, hidden_size=2048, layer_count=48, head_count=32, key_head_count=4, head_size=128,
    max_positions=40960, expert_count=128, experts_per_token=8, expert_width=768,
)  # fmt: skip


def _hybrid(family: str, layers: int, value_heads: int, width: int, **sizes: Any) -> ModelConfig:
    recurrent = tuple(layer for layer in range(layers) if layer % 4 < 3)
    delta = DeltaNet(layers=recurrent, key_head_count=16, value_head_count=value_heads, key_size=128, value_size=128)
    return ModelConfig(
        family=family, layer_count=layers, head_count=value_heads // 2, key_head_count=2, head_size=256, rotary_size=64,
        rope_theta=1e7, max_positions=262144, expert_width=width, shared_width=width, delta=delta, **sizes,
    )  # fmt: skip


_qwen35 = partial(_hybrid, "qwen35moe", vocabulary_size=248320, rope_sections=(11, 11, 10))
_MANY, _FEWER = {"expert_count": 512, "experts_per_token": 10}, {"expert_count": 256, "experts_per_token": 8}
PRESETS = {
    "30b": _30B,
    "235b": replace(_30B, hidden_size=4096, layer_count=94, head_count=64, expert_width=1536),
    "next-80b": _hybrid("qwen3next", 48, 32, 512, vocabulary_size=151936, hidden_size=2048, **_MANY),
    "3.5-35b": _qwen35(40, 32, 512, hidden_size=2048, **_FEWER),
    "3.5-122b": _qwen35(48, 64, 1024, hidden_size=3072, **_FEWER),
    "3.5-397b": _qwen35(60, 64, 1024, hidden_size=4096, **_MANY),
}


def preset_types(preset: str, config: ModelConfig, with_imatrix: bool) -> dict[WeightName, str]:
    """Norms, routers and convolutions stay float32, as in llama.cpp."""
    heads_per_key, downs = config.head_count // config.key_head_count, 2 if config.shared_width else 1
    model, mix = Traits(config.layer_count, heads_per_key, config.expert_count, with_imatrix, downs), MIXES[preset]
    types = {}
    for (layer, role), shape in weight_shapes(config).items():
        used_as = "head" if role == "embedding" and config.tied_embeddings else role
        follows = is_packable(role) or (unpacked_type(role) != "F32" and mix.base in FLOAT_TYPES)
        types[layer, role] = mix.type_of(used_as, layer or 0, model) if follows else unpacked_type(role)
        if mix.experts and len(shape) == 3:
            types[layer, role] = mix.experts
    return types


def q4_k_m(config: ModelConfig) -> Outline:
    return Outline(config, preset_types("Q4_K_M", config, with_imatrix=False))


def bfloat16(config: ModelConfig) -> Outline:
    return Outline(config, {name: "BF16" if is_packable(name[1]) else "F32" for name in weight_shapes(config)})

"""OLMoE: Qwen3-MoE's layers, but the norms of queries and keys span all heads, and routing is not renormalised."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moejax import nn
from moejax.models.family import Family
from moejax.models.files import Fields, Has, Keys, Quirks, UnnormalisedRouter
from moejax.models.qwen3_moe import Qwen3MoeLayer, Qwen3MoeModel
from moejax.nn.config import ModelConfig
from moejax.settings import Settings


class OlmoeAttention(nn.Attention):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.limit = config.qkv_limit
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(config.head_count * config.head_size, config.norm_epsilon)
            self.k_norm = nn.RMSNorm(config.key_head_count * config.head_size, config.norm_epsilon)

    def _normed(self, queries: Array, keys: Array, values: Array) -> tuple[Array, Array, Array]:
        joined = super()._normed(*(lax.collapse(each, -2) for each in (queries, keys, values)))
        low, high = (-self.limit, self.limit) if self.limit else (None, None)
        queries, keys, values = (jnp.clip(x, low, high).reshape(*x.shape[:-1], -1, self.head_size) for x in joined)
        return queries, keys, values


class OlmoeModel(Qwen3MoeModel):
    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        return Qwen3MoeLayer(config, index, OlmoeAttention(config))


class _InJson(Keys):
    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        return {"qkv_limit": settings.get("clip_qkv", float, None)}

    def write(self, config: ModelConfig) -> dict[str, Any]:
        return {"clip_qkv": config.qkv_limit and float(config.qkv_limit)}

    def assumed(self, config: ModelConfig) -> Fields:
        return {"dense_layers": (), "head_size": config.hidden_size / config.head_count}


class _InGguf(UnnormalisedRouter):
    def assumed(self, config: ModelConfig) -> Fields:
        return super().assumed(config) | {"qkv_limit": None}


OLMOE = Family(
    name="olmoe",
    model=OlmoeModel,
    model_types={"olmoe": "OlmoeForCausalLM"},
    config_keys={"expert_width": "intermediate_size"},
    defaults={"rms_norm_eps": 1e-5},
    qk_norm=True,
    _quirks=Quirks(
        gguf_keys={"expert_width": "feed_forward_length"},
        allows=("qkv_limit",),
        in_json=_InJson(),
        in_gguf=_InGguf(),
        axes={"query_norm": ("query_width",), "key_norm": ("key_width",)},
    ),
)

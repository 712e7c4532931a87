"""Qwen2-MoE and Qwen1.5-MoE: queries, keys and values have biases and no norms, and one expert is shared."""

from flax import nnx

from moejax import nn
from moejax.models.family import Family
from moejax.models.files import Fields, Has, Keys, Quirks, UnnormalisedRouter
from moejax.models.qwen3_moe import Qwen3MoeLayer, Qwen3MoeModel
from moejax.nn.config import ModelConfig
from moejax.settings import Settings, require_fixed


class Qwen2MoeModel(Qwen3MoeModel):
    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        return Qwen3MoeLayer(config, index, nn.Attention(config, bias=True))


class _InJson(Keys):
    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        require_fixed(settings, {"qkv_bias": [True]})
        return {}


class _InGguf(UnnormalisedRouter):
    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        """Older files give the shared expert's width as the dense one."""
        is_shared = has(0, "shared_down")
        shared_width = fields["shared_width"] or fields["dense_width"] * is_shared
        return super().read(settings, fields, has) | {"shared_width": shared_width}


QWEN2_MOE = Family(
    name="qwen2moe",
    model=Qwen2MoeModel,
    model_types={"qwen2_moe": "Qwen2MoeForCausalLM"},
    config_keys={"expert_width": "moe_intermediate_size", "shared_width": "shared_expert_intermediate_size"},
    defaults={"use_sliding_window": False},
    _quirks=Quirks(
        gguf_keys={"expert_width": "expert_feed_forward_length", "shared_width": "expert_shared_feed_forward_length"},
        in_json=_InJson(),
        in_gguf=_InGguf(),
    ),
)

"""Qwen3.5, sparse and dense: Qwen3-Next's layers, with other projections into Gated DeltaNet and with M-RoPE."""

from dataclasses import replace

from flax import nnx

from moejax import nn
from moejax.models.qwen3_moe import Qwen3MoeModel
from moejax.models.qwen3_next import QWEN3_NEXT, Qwen3NextLayer
from moejax.nn.config import ModelConfig


class Qwen35Model(Qwen3MoeModel):
    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        is_recurrent = index in config.recurrent_layers
        return Qwen3NextLayer(config, index, nn.GatedDeltaNet(config, alternating=True) if is_recurrent else None)


_QUIRKS = replace(
    QWEN3_NEXT._quirks, multimodal=True, fuses_experts=True, joins_projections=False, alternates_heads=True
)
_SHARED = replace(QWEN3_NEXT, model=Qwen35Model, defaults={**QWEN3_NEXT.defaults, "mrope_section": [11, 11, 10]})

QWEN35_MOE = replace(
    _SHARED,
    name="qwen35moe",
    model_types={"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    _quirks=replace(_QUIRKS, always_renormalises=True),
)
QWEN35 = replace(
    _SHARED,
    name="qwen35",
    model_types={"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5": "Qwen3_5ForConditionalGeneration"},
    config_keys={},
    _quirks=replace(_QUIRKS, gguf_keys={}),
)

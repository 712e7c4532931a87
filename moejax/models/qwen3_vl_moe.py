"""Qwen3-VL and Qwen3-Omni's thinker: Qwen3-MoE with positions on three axes. Their encoders are in `moejax/media`."""

from dataclasses import replace

from moejax.models.qwen3_moe import QWEN3_MOE

_DEFAULTS = {"norm_topk_prob": True, "mrope_section": [24, 20, 20]}
_MULTIMODAL = replace(QWEN3_MOE._quirks, multimodal=True)

QWEN3_VL_MOE = replace(
    QWEN3_MOE,
    name="qwen3vlmoe",
    model_types={"qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"},
    defaults=_DEFAULTS | {"rope_theta": 5e5},
    _quirks=replace(_MULTIMODAL, always_renormalises=True, fuses_experts=True),
)
QWEN3_OMNI_MOE = replace(
    QWEN3_MOE,
    name="qwen3vlmoe",  # GGUF does not tell them apart
    model_types={
        "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
        "qwen3_omni_moe_thinker": "Qwen3OmniMoeThinkerForConditionalGeneration",
    },
    defaults=_DEFAULTS | {"rope_theta": 1e6},
    _quirks=_MULTIMODAL,
)

"""The types that a preset gives a model, and what the aliases 30b and 235b hold, for planning without a download."""

from dataclasses import replace

from moejax.model import ModelConfig, weight_shapes
from moejax.model.outline import Outline
from moejax.model.weights import WeightName
from moejax.quant.mixes import MIXES, Traits

_30B = ModelConfig(
    vocabulary_size=151936, hidden_size=2048, layer_count=48, head_count=32, key_head_count=4, head_size=128,
    max_positions=40960, expert_count=128, experts_per_token=8, expert_width=768,
)  # fmt: skip
PRESETS = {"30b": _30B, "235b": replace(_30B, hidden_size=4096, layer_count=94, head_count=64, expert_width=1536)}


def preset_types(preset: str, config: ModelConfig, with_imatrix: bool) -> dict[WeightName, str]:
    """Norms and routers stay float32, as in llama.cpp."""
    model = Traits(config.layer_count, config.head_count // config.key_head_count, config.expert_count, with_imatrix)
    return {
        (layer, role): "F32"
        if len(shape) == 1 or role == "router"
        else MIXES[preset].type_of(
            "head" if role == "embedding" and config.tied_embeddings else role, layer or 0, model
        )
        for (layer, role), shape in weight_shapes(config).items()
    }


def q4_k_m(config: ModelConfig) -> Outline:
    return Outline(config, preset_types("Q4_K_M", config, with_imatrix=False))

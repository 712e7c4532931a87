"""IBM's Granite MoE: Qwen3-MoE's layers without the norms of queries and keys, and with four multipliers."""

from moejax.models.family import Family
from moejax.models.files import Quirks
from moejax.models.qwen3_moe import Qwen3MoeModel

GRANITE_MOE = Family(
    name="granitemoe",
    model=Qwen3MoeModel,
    model_types={"granitemoe": "GraniteMoeForCausalLM"},
    config_keys={
        "expert_width": "intermediate_size",
        "logit_divisor": "logits_scaling",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "attention_scale": "attention_multiplier",
    },
    defaults={"logits_scaling": 1, "embedding_multiplier": 1, "residual_multiplier": 1, "attention_multiplier": 1},
    _quirks=Quirks(
        gguf_keys={
            "expert_width": "feed_forward_length",
            "logit_divisor": "logit_scale",
            "embedding_scale": "embedding_scale",
            "residual_scale": "residual_scale",
            "attention_scale": "attention.scale",
        },
        gguf_interleaves_rope=True,
        always_renormalises=True,
        fuses_experts=True,
        mixture="block_sparse_moe",
        expert_count_key="num_local_experts",
    ),
)

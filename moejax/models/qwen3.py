"""Dense Qwen3: Qwen3-MoE with an MLP in every layer."""

from dataclasses import replace

from moejax.models.files import Quirks
from moejax.models.qwen3_moe import QWEN3_MOE

QWEN3 = replace(
    QWEN3_MOE, name="qwen3", model_types={"qwen3": "Qwen3ForCausalLM"}, config_keys={}, _quirks=Quirks(gguf_keys={})
)

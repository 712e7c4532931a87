"""The keys of a GGUF model that no field of ours holds: those that may have only one value, and the harmless."""

from typing import Any

from gguf import Keys

from moejax.checkpoints.settings import Settings
from moejax.checkpoints.unread_keys import judge_unread, require_fixed
from moejax.models.family import Family, built_in_families

OF_ANY_FILE = ("general.*", "split.*", "quantize.*", "training.*", "mradermacher.*", "unsloth*")
# A tensor would be missing, spare or misshapen if one of these mattered and were wrong.
_CONFIRMED_BY_TENSORS = (
    "vocab_size", "*feed_forward_length", "expert_count", "expert_used_count", "expert_shared_count",
    "leading_dense_block_count", "full_attention_interval", "attention.recurrent_layers",
)  # fmt: skip
_OF_THE_ENCODERS = ("n_deepstack_layers", "vision.*", "*_token_id")
_OF_YARN = ("original_context_length", "finetuned", "yarn_*_factor", "yarn_beta_*")  # which are left when it is off
# llama.cpp's converter copies zeros from a config into these, and llama.cpp takes them to mean that a feature is off.
_OF_LLAMA_CPP = tuple(
    key.removeprefix("{arch}.")
    for group in (Keys.LLM, Keys.Attention, Keys.Rope, Keys.SSM)
    for key in vars(group).values()
    if isinstance(key, str) and key.startswith("{arch}.")
)


def judge_the_rest(settings: Settings, family: Family) -> None:
    """Once the config has been built from them. The tokenizer's are judged when it is."""
    model = settings.under(f"{family.name}.")
    sections = model.get_list("rope.dimension_sections", int, [])
    if any(sections[3:]):
        raise model.error("rope.dimension_sections", f"is {sections!r:.60}, and moejax has only three axes")
    fixed: dict[str, list[Any]] = {
        "attention.causal": [True],
        "attention.layer_norm_epsilon": [model.take("attention.layer_norm_rms_epsilon")],
        "pooling_type": [0],
        "use_qk_norm": [family.qk_norm],
        "rope.scale_linear": [0, 1],
        # Ollama's spellings.
        "rope.mrope_interleaved": [True],
        "rope.mrope_section": [sections, sections[:3]],
        "mrope_sections": [sections, sections[:3]],
        "norm_top_k_prob": [model.get("expert_weights_norm", bool, True)],
    }
    if "logit_divisor" in family.config_keys:
        fixed["rope.scaling.finetuned"] = [True]  # for Granite, llama.cpp takes false to mean no RoPE
    else:
        fixed |= {key: [0, 1] for key in ("logit_scale", "embedding_scale", "residual_scale")}
    require_fixed(model, fixed)
    harmless = [*_CONFIRMED_BY_TENSORS, *_OF_THE_ENCODERS, *(f"rope.scaling.{key}" for key in _OF_YARN)]
    judge_unread(model, harmless, strict=["*"], off_at_zero=_OF_LLAMA_CPP)
    # No program reads the keys of another architecture than the file's.
    architectures = [f"{each.name}.*" for each in built_in_families()]
    judge_unread(settings, [*OF_ANY_FILE, *architectures, "tokenizer.*", "moejax.*"])

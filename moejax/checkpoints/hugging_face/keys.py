"""The keys of a config.json that no field of ours holds: those that may have only one value, and the harmless."""

from collections.abc import Sequence
from typing import Any

from moejax.checkpoints.generation import KEYS_IN_CONFIG
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.unread_keys import judge_unread, require_fixed
from moejax.models.family import Family
from moejax.nn.config import ModelConfig

# Any of transformers' configs may have these.
HARMLESS = (
    *KEYS_IN_CONFIG, "_*", "architectures", "model_type", "*_token_id", "*_token_index", "use_cache",
    "output_attentions", "output_hidden_states", "output_router_logits", "output_scores", "output_past",
    "return_dict*", "id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "task_specific_params",
    "tokenizer_class", "processor_class", "chunk_size_feed_forward", "tie_word_embeddings", "torchscript",
    "use_bfloat16", "pretraining_tp", "base_model_*_plan", "unsloth*", "transformers.js_config", "quantization",
    "quantization_config", "auto_map", "is_decoder", "trust_remote_code", "mlx_lm_*", "mtplx_*", "optiq_*",
    "*_parallel", "*_parallel_size", "*_parallel_degree", "tp_size", "ep_size", "pp_size", "router_z_*",
)  # fmt: skip
# A tensor would be missing, spare or misshapen if one of these mattered and were wrong.
_CONFIRMED_BY_TENSORS = (
    "num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size", "shared_expert_intermediate_size",
    "mlp_only_layers", "decoder_sparse_step",
)  # fmt: skip
_OF_THE_DRAFT_HEAD = ("mtp_*", "num_mtp_layers", "num_nextn_predict_layers")
_OF_OTHER_PARTS = (
    "vision_config", "audio_config", "talker_config", "code2wav_config", "enable_audio_output", "language_model_only",
    "position_id_per_seconds", "seconds_per_chunk",
)  # fmt: skip
_SILU = ["silu", "swish"]


def require_supported(configs: Sequence[Settings], family: Family) -> None:
    """These need no tensors to judge. `configs` go from the whole model's to the decoder's."""
    fixed: dict[str, list[Any]] = {
        "is_causal": [True],
        "causal": [True],
        "use_sliding_window": [False],
        "hidden_act": _SILU,
        "hidden_activation": _SILU,
        "activation_function": _SILU,
        "output_gate_type": _SILU,
        "attn_output_gate": [family._quirks.hybrid],
        "use_qk_norm": [family.qk_norm],
        "qk_norm": [family.qk_norm],
        "use_qk_layernorm": [family.qk_norm],
        "qk_layernorm": [family.qk_norm],
        "use_rope": [True],
        "use_rotary": [True],
        "position_embedding_type": ["rope"],
    }
    if family._quirks.always_renormalises:
        fixed["norm_topk_prob"] = [True]
    for key in {"logits_scaling", "embedding_multiplier", "residual_multiplier"} - {*family.config_keys.values()}:
        fixed[key] = [1]
    for config in configs:
        require_fixed(config, fixed)
        if any(name.startswith("AutoModel") for name in config.get("auto_map", dict, {})):
            raise config.error(
                "auto_map", "names the checkpoint's own code, which moejax cannot run; if that is stock, remove the key"
            )


def _window_is_off(decoder: Settings, family: Family, config: ModelConfig) -> bool:
    """Qwen's classes have a switch for it, and published configs leave a size beside that."""
    has_switch = "use_sliding_window" in {**family.defaults, **decoder.values}
    return has_switch or decoder.get("sliding_window", int, 0) >= config.max_positions


def judge_the_rest(configs: Sequence[Settings], family: Family, config: ModelConfig) -> None:
    """Once the config has been built from them."""
    *outer, decoder = configs
    harmless = [*HARMLESS, *_OF_THE_DRAFT_HEAD, *_OF_OTHER_PARTS, "max_window_layers"]
    own = [*_CONFIRMED_BY_TENSORS, *(["sliding_window"] if _window_is_off(decoder, family, config) else [])]
    if not family._has_experts:
        own += ["num_experts_per_tok", "norm_topk_prob"]
    if not family._quirks.hybrid and set(decoder.get_list("layer_types", str, [])) - {"full_attention"}:
        raise decoder.error("layer_types", "may hold only full_attention in this family")
    judge_unread(decoder, [*harmless, *own])
    for level in outer:  # some tools repeat the decoder's keys there
        repeated = [key for key, value in level.values.items() if decoder.values.get(key) == value]
        judge_unread(level, [*harmless, *repeated])

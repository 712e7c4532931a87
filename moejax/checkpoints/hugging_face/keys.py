"""The keys of a config.json that need care: RoPE's, those that may have only one value, and the harmless."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moejax.checkpoints.generation import KEYS_IN_CONFIG
from moejax.errors import require_integer, require_number
from moejax.models.family import Family
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import Yarn
from moejax.settings import Settings, judge_unread, require_fixed

# RoPE's settings in a config.json, which has had three places for them.

# These may also stand beside the decoder's other keys.
_LOOSE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "rope_type")
_KINDS = {"default": "default", "mrope": "default", "yarn": "yarn"}


def _gathered(decoder: Settings, family: Family) -> Settings:
    """As in transformers, `rope_scaling` overrules `rope_parameters`. Either may call its kind `type`."""
    values, place = {key: decoder.take(key) for key in _LOOSE}, ""
    if not (decoder.take("rope_parameters") or decoder.take("rope_scaling")):
        values |= family.defaults.get("rope_scaling", {})
    for key in ("rope_parameters", "rope_scaling"):
        if not decoder.get(key, dict, {}):
            continue
        table, place = decoder.table(key), f"{key}."
        stated = {name: value for name, value in table.values.items() if value is not None}
        if kinds := [table.get(name, str) for name in ("rope_type", "type") if stated.pop(name, None)]:
            if len({_KINDS.get(kind, kind) for kind in kinds}) > 1:
                raise table.error("type", f"is {kinds[1]!r:.60}, but rope_type is {kinds[0]!r:.60}; keep one of them")
            stated["rope_type"] = kinds[0]
        values |= stated
    if original := decoder.take("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    return Settings(decoder.path, values, parents=place)


def _yarn(rope: Settings, max_positions: int, has_latents: bool) -> Yarn:
    require_fixed(rope, {"extrapolation_factor": [1], "apply_yarn_scaling": [True]})
    mscale, of_all = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
    if mscale and of_all and not has_latents:
        raise rope.error("mscale", "is not supported; give attention_factor instead")
    yarn = Yarn(
        rope.get("factor", float),
        rope.get("original_max_position_embeddings", int, max_positions),
        rope.get("beta_fast", float, Yarn.beta_fast),
        rope.get("beta_slow", float, Yarn.beta_slow),
        rope.get("attention_factor", float, None),
        rope.get("truncate", bool, True),
        of_all if has_latents else 0,
    )
    if mscale and of_all and not yarn.attention_factor:
        yarn = replace(yarn, attention_factor=yarn._gain(mscale) / yarn._gain(of_all))
    extra = rope.get("attn_factor", float, 1)  # vLLM's, which multiplies the usual amplitude
    return yarn if extra == 1 or yarn.attention_factor else replace(yarn, attention_factor=extra * yarn._amplitude)


def rope_fields(decoder: Settings, family: Family, head_size: int) -> dict[str, Any]:
    """Returns the fields of a `ModelConfig` that describe RoPE."""
    rope, max_positions = _gathered(decoder, family), decoder.get("max_position_embeddings", int)
    theta = rope.get("rope_theta", float, family.defaults.get("rope_theta", 1e4))
    found = {"rope_theta": theta, "max_positions": max_positions}
    if family._quirks.multimodal:
        require_fixed(rope, {"mrope_interleaved": [True], "interleaved": [True]})
        found["rope_sections"] = tuple(rope.get_list("mrope_section", int, family.defaults["mrope_section"]))
    if "partial_rotary_factor" in family.defaults:
        share = rope.get("partial_rotary_factor", float, family.defaults["partial_rotary_factor"])
        require_number("partial_rotary_factor", share, 0, 1)
        require_integer("head_dim", head_size, 1, 1 << 30)
        found["rotary_size"] = None if share == 1 else int(head_size * share)
    else:
        require_fixed(rope, {"partial_rotary_factor": [1]})
    if rope.look_up("rope_type", _KINDS, "default") == "yarn":
        found["yarn"] = yarn = _yarn(rope, max_positions, "latents" in family._quirks.needs)
        # Qwen's cards say to turn YaRN on without touching max_position_embeddings.
        found["max_positions"] = max(max_positions, int(yarn.factor * yarn.original_positions))
    else:
        require_fixed(rope, {"factor": [1]})
    # On text alone, M-RoPE is plain RoPE.
    judge_unread(rope, ["mrope_*", "original_max_position_embeddings", "finetuned"], strict=["*"])
    return found


# The keys of a config.json that no field of ours holds: those that may have only one value, and the harmless.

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
_OF_THE_DRAFT_HEAD = ("mtp", "mtp_*", "num_mtp_layers", "num_nextn_predict_layers")
_OF_OTHER_PARTS = (
    "vision_config", "audio_config", "talker_config", "code2wav_config", "enable_audio_output", "language_model_only",
    "position_id_per_seconds", "seconds_per_chunk",
)  # fmt: skip
_SILU = ["silu", "swish"]


def require_supported(configs: Sequence[Settings], family: Family) -> None:
    """Checks the keys that can be judged without tensors. `configs` go from the whole model's to the decoder's."""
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
        require_fixed(
            config, {key: values for key, values in fixed.items() if key not in family._quirks.in_json.judged}
        )
        classes = [str(path) for name, path in config.get("auto_map", dict, {}).items() if name.startswith("AutoModel")]
        if any(path.rpartition("--")[2].partition(".")[0] != (family._quirks.stock_code or None) for path in classes):
            raise config.error(
                "auto_map", "names the checkpoint's own code, which moejax cannot run; if that is stock, remove the key"
            )


def _window_is_off(decoder: Settings, family: Family, config: ModelConfig) -> bool:
    """Qwen's classes have a switch for it, and published configs leave a size beside that."""
    has_switch = "use_sliding_window" in {**family.defaults, **decoder.values}
    return has_switch or decoder.get("sliding_window", int, 0) >= config.max_positions


def judge_the_rest(configs: Sequence[Settings], family: Family, config: ModelConfig) -> None:
    """Checks the remaining keys, after the config is built."""
    *outer, decoder = configs
    harmless = [*HARMLESS, *_OF_THE_DRAFT_HEAD, *_OF_OTHER_PARTS, "max_window_layers"]
    own = [*_CONFIRMED_BY_TENSORS, *(["sliding_window"] if _window_is_off(decoder, family, config) else [])]
    if not family._has_experts:
        own += ["num_experts_per_tok", "norm_topk_prob"]
    has_kinds = family._quirks.hybrid or "layer_types" in family._quirks.in_json.judged
    if not has_kinds and set(decoder.get_list("layer_types", str, [])) - {"full_attention"}:
        raise decoder.error("layer_types", "may hold only full_attention in this family")
    judge_unread(decoder, [*harmless, *own])
    for level in outer:  # some tools repeat the decoder's keys there
        repeated = [key for key, value in level.values.items() if decoder.values.get(key) == value]
        judge_unread(level, [*harmless, *repeated])

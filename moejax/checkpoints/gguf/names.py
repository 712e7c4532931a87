"""What the weights, the families and our own keys are called in GGUF files."""

from moejax.model import ModelConfig
from moejax.model.families import Family, family_for
from moejax.model.weights import WeightName

OWN_VERSION, OWN_SETTINGS, OWN_END_IDS = "moejax.format_version", "moejax.settings", "moejax.end_token_ids"
OWN_DRAFT, OWN_TOKENIZER = "moejax.draft_file", "moejax.tokenizer"
ONLY_FOR_US = "moejax-"  # before the architecture of a file that llama.cpp would run wrongly, so that it refuses it
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_NAMES = {
    "embedding": "token_embd",
    "norm": "output_norm",
    "head": "output",
    "mixer_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "output": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "delta_channels": "attn_qkv",
    "delta_gate": "attn_gate",
    "delta_strength": "ssm_beta",
    "delta_step": "ssm_alpha",
    "delta_strength_step": "ssm_ba",
    "delta_filters": "ssm_conv1d",
    "delta_rate": "ssm_a",
    "delta_step_bias": "ssm_dt",
    "delta_norm": "ssm_norm",
    "delta_output": "ssm_out",
    "feed_forward_norm": "ffn_norm",
    "router": "ffn_gate_inp",
    "router_bias": "exp_probs_b",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "shared_gate": "ffn_gate_shexp",
    "shared_up": "ffn_up_shexp",
    "shared_down": "ffn_down_shexp",
    "shared_router": "ffn_gate_inp_shexp",
    # Those that hold several weights.
    "gate_up": "ffn_gate_up",
    "qkv": "attn_qkv",
    "delta_joined": "ssm_in",
    "delta_channels_gate": "attn_qkv_gate",
    "delta_strength_and_step": "ssm_beta_alpha",
}


def tensor_name(layer: int | None, role: str, stacked: bool = False) -> str:
    """One norm's name depends on the family: for any but a matrix, use `label_of`."""
    name = _NAMES[role] if layer is None else f"blk.{layer}.{_NAMES[role]}"
    if stacked:
        name += "_exps"
    if role == "delta_rate":
        return name
    return f"{name}.bias" if role.endswith("bias") else f"{name}.weight"


def label_of(config: ModelConfig, name: WeightName, shape: tuple[int, ...]) -> str:
    label = tensor_name(*name, stacked=len(shape) == 3)
    return label.replace("ffn_norm", "post_attention_norm") if config._traits.hybrid else label


def family_in_gguf(config: ModelConfig) -> Family:
    """A model without experts is dense Qwen3 to llama.cpp, and one with them is not."""
    return family_for(config._traits, bool(config.expert_count))

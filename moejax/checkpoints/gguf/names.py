"""What the weights, the families and our own keys are called in GGUF files."""

from moejax.models.family import Family, family_for, family_of, quirks_of
from moejax.nn.config import ModelConfig
from moejax.roles import ROLES, TABLE, WeightName

OWN_VERSION, OWN_SETTINGS, OWN_END_IDS = "moejax.format_version", "moejax.settings", "moejax.end_token_ids"
OWN_DRAFT, OWN_TOKENIZER = "moejax.draft_file", "moejax.tokenizer"
ONLY_FOR_US = "moejax-"  # before the architecture of a file that llama.cpp would run wrongly, so that it refuses it
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_NAMES = {name: role.gguf for name, role in ROLES.items()} | {
    # Those that hold several weights.
    "gate_up": "ffn_gate_up",
    "qkv": "attn_qkv",
    "delta_joined": "ssm_in",
    "delta_channels_gate": "attn_qkv_gate",
    "delta_strength_and_step": "ssm_beta_alpha",
    "mixer_streams_down_inject": "hc_attn_down_inject",
    "mlp_streams_down_inject": "hc_ffn_down_inject",
}


def tensor_name(layer: int | None, role: str, stacked: bool = False) -> str:
    """One norm's name depends on the family: for any but a matrix, use `label_of`."""
    name = _NAMES[role] if layer is None or role == TABLE else f"blk.{layer}.{_NAMES[role]}"
    if stacked:
        name += "_exps"
    if role == "delta_rate":
        return name
    return f"{name}.bias" if role.endswith("bias") else f"{name}.weight"


def label_of(config: ModelConfig, name: WeightName, shape: tuple[int, ...]) -> str:
    label = tensor_name(*name, stacked=len(shape) == 3)
    return label.replace(_NAMES[name[1]], quirks_of(config).gguf_names.get(name[1], _NAMES[name[1]]))


def latent_part_names(layer: int | None) -> list[str]:
    """Names the two tensors that hold `latent_up` in all but old files."""
    return [f"blk.{layer}.attn_{part}_b.weight" for part in "kv"]


def family_in_gguf(config: ModelConfig) -> Family:
    """A model without experts is dense Qwen3 to llama.cpp, and one with them is not."""
    return family_for(family_of(config), bool(config.expert_count))

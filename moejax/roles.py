"""The weights that moejax knows, by their roles in a layer.

A role is a weight's name in all that is stored. Only a weight that has one can be packed, adapted, sharded or written
to GGUF. Any other variable in a model is a custom parameter: it goes by its path, and is on every device.
"""

from typing import NamedTuple

WeightName = tuple[int | None, str]  # a layer, or None for a weight outside the layers, and a role
Shape = tuple[int, ...]


class Role(NamedTuple):
    path: str  # in the module tree, from its layer. These follow transformers
    gguf: str
    axes: tuple[str, ...]  # a mesh splits a matrix by these


_H = "hidden_size"
ROLES = {
    "embedding": Role("embed_tokens.weight", "token_embd", ("vocabulary_size", _H)),
    "norm": Role("norm.weight", "output_norm", (_H,)),
    "head": Role("lm_head.weight", "output", ("vocabulary_size", _H)),
    "mixer_norm": Role("input_layernorm.weight", "attn_norm", (_H,)),
    "query": Role("self_attn.q_proj.weight", "attn_q", ("gated_query_width", _H)),
    "key": Role("self_attn.k_proj.weight", "attn_k", ("key_width", _H)),
    "value": Role("self_attn.v_proj.weight", "attn_v", ("key_width", _H)),
    "output": Role("self_attn.o_proj.weight", "attn_output", (_H, "query_width")),
    "query_norm": Role("self_attn.q_norm.weight", "attn_q_norm", ("head_size",)),
    "key_norm": Role("self_attn.k_norm.weight", "attn_k_norm", ("head_size",)),
    "delta_channels": Role("linear_attn.in_proj_qkv.weight", "attn_qkv", ("channel_count", _H)),
    "delta_gate": Role("linear_attn.in_proj_z.weight", "attn_gate", ("delta_width", _H)),
    "delta_strength": Role("linear_attn.in_proj_b.weight", "ssm_beta", ("value_head_count", _H)),
    "delta_step": Role("linear_attn.in_proj_a.weight", "ssm_alpha", ("value_head_count", _H)),
    "delta_strength_step": Role("linear_attn.in_proj_ba.weight", "ssm_ba", ("doubled_head_count", _H)),
    "delta_filters": Role("linear_attn.conv1d", "ssm_conv1d", ("channel_count", "tap_count")),
    "delta_rate": Role("linear_attn.decay_rate", "ssm_a", ("value_head_count",)),
    "delta_step_bias": Role("linear_attn.dt_bias", "ssm_dt", ("value_head_count",)),
    "delta_norm": Role("linear_attn.norm.weight", "ssm_norm", ("value_size",)),
    "delta_output": Role("linear_attn.out_proj.weight", "ssm_out", (_H, "delta_width")),
    "feed_forward_norm": Role("post_attention_layernorm.weight", "ffn_norm", (_H,)),
    "router": Role("mlp.gate.weight", "ffn_gate_inp", ("expert_count", _H)),
    "router_bias": Role("mlp.e_score_correction_bias", "exp_probs_b", ("expert_count",)),
    "gate": Role("mlp.gate_proj.weight", "ffn_gate", ("dense_width", _H)),
    "up": Role("mlp.up_proj.weight", "ffn_up", ("dense_width", _H)),
    "down": Role("mlp.down_proj.weight", "ffn_down", (_H, "dense_width")),
    "shared_gate": Role("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp", ("shared_width", _H)),
    "shared_up": Role("mlp.shared_expert.up_proj.weight", "ffn_up_shexp", ("shared_width", _H)),
    "shared_down": Role("mlp.shared_expert.down_proj.weight", "ffn_down_shexp", (_H, "shared_width")),
    "shared_router": Role("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp", ("row_count", _H)),
}
OUTSIDE_LAYERS = ("embedding", "norm", "head")
FEED_FORWARD = ("gate", "up", "down")  # in a sparse layer, each is a stack with a matrix for every expert
MIXER_ROLES = tuple(name for name, role in ROLES.items() if role.path.startswith(("self_attn.", "linear_attn.")))
MIXER_INPUTS = tuple(name for name in MIXER_ROLES if ROLES[name].axes[1:] == (_H,))
MIXER_OUTPUTS = ("output", "delta_output")
EXPERT_MAP = "expert_map"  # on a mesh, where each expert lies in its layer's stacks. No checkpoint has it

ROLE_AT_PATH = {role.path: name for name, role in ROLES.items()}
ROLE_AT_PATH |= {f"mlp.experts.{name}_proj": name for name in FEED_FORWARD} | {"mlp.experts.expert_map": EXPERT_MAP}


def is_matrix(role: str) -> bool:
    """Or a stack of them: it is multiplied, and so can have an adapter."""
    return len(ROLES[role].axes) > 1 and role != "delta_filters"


def is_packable(role: str) -> bool:
    """The others are small, and stay floats: kernels for packed weights round their inputs."""
    return is_matrix(role) and not role.endswith("router")


def axes_of(role: str, sparse: bool) -> tuple[str, ...]:
    axes = ROLES[role].axes
    if sparse and role in FEED_FORWARD:
        return "expert_count", *(axis.replace("dense", "expert") for axis in axes)
    return axes


def axis_name(axis: str) -> str:
    """For a message that names the tensor too."""
    return "width" if axis.endswith("width") else axis.replace("_", " ")

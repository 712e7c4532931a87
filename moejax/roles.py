"""The weights that moejax knows, by their roles in a layer.

A role is a weight's name in all that is stored. Only a weight that has one can be packed, adapted, sharded or written
to GGUF. Any other variable in a model is a custom parameter: it goes by its path, and is on every device.
"""

from enum import Enum, auto
from typing import NamedTuple

WeightName = tuple[int | None, str]  # a layer, or None for a weight outside the layers, and a role
Shape = tuple[int, ...]


class Kind(Enum):
    MATRIX = auto()
    ROUTER = auto()  # a matrix that stays float32, since kernels for packed weights round their inputs
    HALVES = auto()  # a matrix that stays floats, and beside packed ones takes 16 bits
    TABLE = auto()  # it may be packed, but is only looked up in
    VALUES = auto()  # a norm, a bias or a filter


class Role(NamedTuple):
    path: str  # in the module tree, from its layer. These follow transformers
    gguf: str
    axes: tuple[str, ...]  # a mesh splits a matrix by these
    kind: Kind = Kind.MATRIX


def _values(path: str, gguf: str, *axes: str) -> Role:
    return Role(path, gguf, axes, Kind.VALUES)


def _hyper_connection(role: str, module: str, gguf: str, writes: bool = True) -> dict[str, Role]:
    reading = {
        f"{role}_norm": _values(f"{module}.hc_norm.weight", f"{gguf}_norm", _R),
        f"{role}_down": Role(f"{module}.input_mix_weight_down.weight", f"{gguf}_down", ("stream_rank", _R)),
        f"{role}_up": Role(f"{module}.input_mix_weight_up.weight", f"{gguf}_up", (_R, "stream_rank")),
    }
    writing = Role(f"{module}.block_inject_weight.weight", f"{gguf}_inject", ("stream_count", _R))
    return reading | ({f"{role}_inject": writing} if writes else {})


_H, _R = "hidden_size", "residual_width"
ROLES = {
    "embedding": Role("embed_tokens.weight", "token_embd", ("vocabulary_size", _H)),
    "norm": _values("norm.weight", "output_norm", _H),
    **_hyper_connection("final_streams", "hyper_connection_mixer", "output_hc", writes=False),
    "head": Role("lm_head.weight", "output", ("vocabulary_size", _H)),
    "ngram_table": Role(
        "ple.ple_embedding.ngram_embedding.weight", "per_layer_token_embd", ("table_rows", "row_size"), Kind.TABLE
    ),
    "ngram_key": Role("ple.key_proj.weight", "ple_key", (_R, "ngram_width")),
    "ngram_value": Role("ple.value_proj.weight", "ple_value", (_H, "ngram_width")),
    "ngram_key_norm": _values("ple.norm_key.weight", "ple_norm_key", _R),
    "ngram_query_norm": _values("ple.norm_query.weight", "ple_norm_query", _R),
    "ngram_filter_norm": _values("ple.norm_conv.weight", "ple_norm_conv", _R),
    "ngram_filters": _values("ple.conv1d", "ple_conv1d", _R, "ngram_tap_count"),
    **_hyper_connection("mixer_streams", "attn_hyper_connection", "hc_attn"),
    "mixer_norm": _values("input_layernorm.weight", "attn_norm", _H),
    "query": Role("self_attn.q_proj.weight", "attn_q", ("gated_query_width", _H)),
    "key": Role("self_attn.k_proj.weight", "attn_k", ("key_width", _H)),
    "value": Role("self_attn.v_proj.weight", "attn_v", ("key_width", _H)),
    "output": Role("self_attn.o_proj.weight", "attn_output", (_H, "query_width")),
    "query_norm": _values("self_attn.q_norm.weight", "attn_q_norm", "head_size"),
    "key_norm": _values("self_attn.k_norm.weight", "attn_k_norm", "head_size"),
    "query_bias": _values("self_attn.q_proj.bias", "attn_q", "gated_query_width"),
    "key_bias": _values("self_attn.k_proj.bias", "attn_k", "key_width"),
    "value_bias": _values("self_attn.v_proj.bias", "attn_v", "key_width"),
    "output_bias": _values("self_attn.o_proj.bias", "attn_output", _H),
    "sinks": _values("self_attn.sinks", "attn_sinks", "head_count"),
    "query_down": Role("self_attn.q_a_proj.weight", "attn_q_a", ("query_rank", _H)),
    "query_down_norm": _values("self_attn.q_a_layernorm.weight", "attn_q_a_norm", "query_rank"),
    "query_up": Role("self_attn.q_b_proj.weight", "attn_q_b", ("gated_query_width", "query_rank")),
    "latent_down": Role("self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa", ("cached_width", _H)),
    "latent_norm": _values("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm", "latent_size"),
    # Attending to the cache multiplies by each head's part of it, and by the transpose of that.
    "latent_up": Role("self_attn.kv_b_proj.weight", "attn_kv_b", ("expanded_width", "latent_size"), Kind.HALVES),
    "index_query": Role("self_attn.indexer.q_proj.weight", "indexer.q_proj", ("index_width", _H), Kind.HALVES),
    "index_key": Role("self_attn.indexer.k_proj.weight", "indexer.k_proj", ("index_size", _H), Kind.HALVES),
    "index_query_norm": _values("self_attn.indexer.q_layernorm.weight", "indexer.q_norm", "index_size"),
    "index_key_norm": _values("self_attn.indexer.k_layernorm.weight", "indexer.k_norm", "index_size"),
    "delta_channels": Role("linear_attn.in_proj_qkv.weight", "attn_qkv", ("channel_count", _H)),
    "delta_gate": Role("linear_attn.in_proj_z.weight", "attn_gate", ("delta_width", _H)),
    "delta_strength": Role("linear_attn.in_proj_b.weight", "ssm_beta", ("value_head_count", _H)),
    "delta_step": Role("linear_attn.in_proj_a.weight", "ssm_alpha", ("value_head_count", _H)),
    "delta_strength_step": Role("linear_attn.in_proj_ba.weight", "ssm_ba", ("doubled_head_count", _H)),
    "delta_filters": _values("linear_attn.conv1d", "ssm_conv1d", "channel_count", "tap_count"),
    "delta_rate": _values("linear_attn.decay_rate", "ssm_a", "value_head_count"),
    "delta_step_bias": _values("linear_attn.dt_bias", "ssm_dt", "value_head_count"),
    "delta_norm": _values("linear_attn.norm.weight", "ssm_norm", "value_size"),
    "delta_output": Role("linear_attn.out_proj.weight", "ssm_out", (_H, "delta_width")),
    **_hyper_connection("mlp_streams", "mlp_hyper_connection", "hc_ffn"),
    "feed_forward_norm": _values("post_attention_layernorm.weight", "ffn_norm", _H),
    "router": Role("mlp.gate.weight", "ffn_gate_inp", ("expert_count", _H), Kind.ROUTER),
    "router_logit_bias": _values("mlp.gate.bias", "ffn_gate_inp", "expert_count"),
    "router_bias": _values("mlp.e_score_correction_bias", "exp_probs_b", "expert_count"),
    "gate": Role("mlp.gate_proj.weight", "ffn_gate", ("dense_width", _H)),
    "up": Role("mlp.up_proj.weight", "ffn_up", ("dense_width", _H)),
    "down": Role("mlp.down_proj.weight", "ffn_down", (_H, "dense_width")),
    "gate_bias": _values("mlp.experts.gate_proj_bias", "ffn_gate_exps", "expert_count", "expert_width"),
    "up_bias": _values("mlp.experts.up_proj_bias", "ffn_up_exps", "expert_count", "expert_width"),
    "down_bias": _values("mlp.experts.down_proj_bias", "ffn_down_exps", "expert_count", _H),
    "shared_gate": Role("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp", ("shared_width", _H)),
    "shared_up": Role("mlp.shared_expert.up_proj.weight", "ffn_up_shexp", ("shared_width", _H)),
    "shared_down": Role("mlp.shared_expert.down_proj.weight", "ffn_down_shexp", (_H, "shared_width")),
    "shared_router": Role("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp", ("row_count", _H), Kind.ROUTER),
}
OUTSIDE_LAYERS = tuple(ROLES)[: list(ROLES).index("head") + 1]
TABLE = "ngram_table"
FEED_FORWARD = ("gate", "up", "down")  # in a sparse layer, each is a stack with a matrix for every expert
MIXER_ROLES = tuple(name for name, role in ROLES.items() if role.path.startswith(("self_attn.", "linear_attn.")))
MIXER_INPUTS = tuple(name for name in MIXER_ROLES if ROLES[name].axes[1:] == (_H,))
MIXER_OUTPUTS = ("output", "delta_output")
EXPERT_MAP = "expert_map"  # on a mesh, where each expert lies in its layer's stacks. No checkpoint has it

ROLE_AT_PATH = {role.path: name for name, role in ROLES.items()}
ROLE_AT_PATH |= {f"mlp.experts.{name}_proj": name for name in FEED_FORWARD} | {"mlp.experts.expert_map": EXPERT_MAP}


def is_matrix(role: str) -> bool:
    """Or a stack of them: it is multiplied, and so can have an adapter."""
    return ROLES[role].kind in (Kind.MATRIX, Kind.ROUTER, Kind.HALVES)


def is_packable(role: str) -> bool:
    return ROLES[role].kind in (Kind.MATRIX, Kind.TABLE)


def unpacked_type(role: str) -> str:
    """Of a weight that is not packable, in a packed model."""
    return "F16" if ROLES[role].kind is Kind.HALVES else "F32"


def axes_of(role: str, sparse: bool) -> tuple[str, ...]:
    axes = ROLES[role].axes
    if sparse and role in FEED_FORWARD:
        return "expert_count", *(axis.replace("dense", "expert") for axis in axes)
    return axes


def axis_name(axis: str) -> str:
    """For a message that names the tensor too."""
    return "width" if axis.endswith("width") else axis.replace("_", " ")

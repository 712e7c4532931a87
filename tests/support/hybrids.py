"""Random Qwen3-Next and Qwen3.5 checkpoints, which share no code with moejax's conversions.

Embeddings, attention's output and its query norm are large, or rounding would hide a fault in RoPE.
"""

import zlib

import numpy as np

from tests.support.models import LOPSIDED, is_sparse, tensor_table, write_gguf
from tests.support.weights import decode, random_bytes

# Reordering the value heads is not its own inverse, and a block of `ssm_out` spans two of them.
NEXT = LOPSIDED | {
    "model_type": "qwen3_next", "num_hidden_layers": 5, "num_attention_heads": 8, "num_key_value_heads": 2,
    "moe_intermediate_size": 256, "shared_expert_intermediate_size": 512, "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "full_attention_interval": 4,
}  # fmt: skip
QWEN35 = NEXT | {"model_type": "qwen3_5_moe", "mrope_section": [3, 3, 2]}
DENSE35 = QWEN35 | {"model_type": "qwen3_5", "tie_word_embeddings": True}
# Quick to compile, and as floats exact on the CPU's kernels too. Layer 1 is attention.
TINY = {
    "hidden_size": 96, "num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 32, "num_attention_heads": 4,
    "intermediate_size": 160, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 32,
    "partial_rotary_factor": 0.5, "linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}  # fmt: skip
# One layer of each kind, with heads that a GPU's fused layer takes.
FUSABLE = {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 256, "mrope_section": [11, 11, 10]}
FAMILIES = {"next": NEXT, "3.5": QWEN35, "dense": DENSE35}
ARCHITECTURES = {"qwen3_next": "qwen3next", "qwen3_5_moe": "qwen35moe", "qwen3_5": "qwen35"}
_CENTRED = ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm")


def is_next(config):
    return config["model_type"] == "qwen3_next"


def is_recurrent(config, layer):
    return (layer + 1) % config["full_attention_interval"] > 0


def delta_sizes(config):
    """Key heads, value heads, and the size of each."""
    return [config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")]


def _delta_rows(config):
    (keys, heads, key, value), hidden = delta_sizes(config), config["hidden_size"]
    channels = 2 * keys * key + heads * value
    gates = [("ssm_beta", "in_proj_b", (heads, hidden)), ("ssm_alpha", "in_proj_a", (heads, hidden))]
    return [
        ("attn_qkv", "in_proj_qkv", (channels, hidden)),
        ("attn_gate", "in_proj_z", (heads * value, hidden)),
        *([("ssm_ba", "in_proj_ba", (2 * heads, hidden))] if is_next(config) else gates),
        ("ssm_conv1d", "conv1d", (channels, config["linear_conv_kernel_dim"])),
        ("ssm_a", "A_log", (heads,)),
        ("ssm_dt.bias", "dt_bias", (heads,)),
        ("ssm_norm", "norm", (value,)),
        ("ssm_out", "out_proj", (hidden, heads * value)),
    ]


def hybrid_table(config):
    """As `tensor_table`."""
    for name, theirs, shape in tensor_table(config):
        if "self_attn" not in theirs or not is_recurrent(config, int(name.split(".")[1])):
            rows = shape[0] * (1 + name.endswith("attn_q"))
            yield name.replace("ffn_norm", "post_attention_norm"), theirs, (rows, *shape[1:])
    hidden, width = config["hidden_size"], config["shared_expert_intermediate_size"]
    shared = [(f"ffn_{role}_shexp", f"mlp.shared_expert.{role}_proj", (width, hidden)) for role in ("gate", "up")]
    shared += [("ffn_down_shexp", "mlp.shared_expert.down_proj", (hidden, width))]
    shared += [("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, hidden))]
    delta = [(ours, f"linear_attn.{theirs}", shape) for ours, theirs, shape in _delta_rows(config)]
    for layer in range(config["num_hidden_layers"]):
        for ours, theirs, shape in delta * is_recurrent(config, layer) + shared * is_sparse(config, layer):
            yield f"blk.{layer}.{ours}", f"model.layers.{layer}.{theirs}", shape


def hybrid_type(name, shape, mix):
    if mix == "F32" or len(shape) == 1 or "gate_inp" in name or "conv1d" in name:
        return "F32"
    if mix == "BF16":
        return mix
    return "Q6_K" if name == "output" or name.endswith(("1.attn_qkv", "1.ffn_down_exps")) else "Q4_K"


def hybrid_bytes(name, shape, type_name):
    """As GGUF has them."""
    rng, kind = np.random.default_rng(zlib.crc32(name.encode())), name.rpartition(".")[2]
    if len(shape) > 1:
        gain = {"attn_output": 5, "token_embd": 3 * shape[-1] ** 0.5}.get(kind, 1)
        return random_bytes(rng, shape, type_name, gain * shape[-1] ** -0.5)
    if kind == "ssm_a":  # from heads that remember a thousand tokens to those that forget at once
        return np.float32(-rng.permutation(np.geomspace(0.004, 12, *shape))).view(np.uint8)
    mean = {"bias": 0, "attn_q_norm": 1.5}.get(kind, 1)
    return np.float32(mean + rng.uniform(-0.5, 0.5, shape)).view(np.uint8)


def in_transformers_order(config, name, values):
    """A Qwen3.5 file has each key head's first value head, and then each one's second."""
    (keys, heads, key, _), kind = delta_sizes(config), name.rpartition(".")[2]
    if is_next(config) or not ("ssm_" in name or kind in ("attn_qkv", "attn_gate")) or kind == "ssm_norm":
        return values
    axis, first = int(kind == "ssm_out"), 2 * keys * key * (kind in ("attn_qkv", "ssm_conv1d"))
    cues, rest = np.split(values, [first], axis)
    parts = np.split(rest, heads, axis)
    return np.concatenate([cues, *(part for head in range(keys) for part in parts[head::keys])], axis)


def hybrid_values(config, mix="F32"):
    """By GGUF's names, as transformers has them."""
    values = {}
    for name, _, shape in hybrid_table(config):
        type_name = hybrid_type(name, shape, mix)
        own = in_transformers_order(config, name, decode(hybrid_bytes(name, shape, type_name), type_name))
        values[name] = np.log(-own) if name.endswith("ssm_a") else own - name.endswith(_CENTRED)
    return values


def joined(config, channels, gates):
    """Qwen3-Next's `in_proj_qkvz`."""
    keys, _, key, _ = delta_sizes(config)
    parts = [np.split(part, keys) for part in (*np.split(channels, [keys * key, 2 * keys * key]), gates)]
    return np.concatenate([part[head] for head in range(keys) for part in parts])


def write_hybrid_gguf(path, config, mix="F32", edit=lambda writer, tensors: None, **options):
    """`edit` may change the metadata, or the table of name -> (bytes, shape, type). BF16 gives only a header."""
    architecture, (keys, heads, key, value), tensors = ARCHITECTURES[config["model_type"]], delta_sizes(config), {}
    for name, _, shape in hybrid_table(config):
        type_name = hybrid_type(name, shape, mix)
        tensors[name] = None if mix == "BF16" else hybrid_bytes(name, shape, type_name), shape, type_name

    def add(writer, table):
        for name, number in {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": key,
            "ssm.group_count": keys,
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * value,
            "rope.dimension_count": int(config["head_dim"] * config["partial_rotary_factor"]),
            "full_attention_interval": config["full_attention_interval"],
            "expert_feed_forward_length": config["moe_intermediate_size"],
            "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
        }.items():
            if architecture != "qwen35" or "expert" not in name:
                writer.add_uint32(f"{architecture}.{name}", number)
        edit(writer, tensors)
        table.clear()
        table |= {name: entry[1:] for name, entry in tensors.items()}

    options |= {"edit": add, "source": None if mix == "BF16" else lambda name, *_: tensors[name][0]}
    return write_gguf(path, config | {"architecture": architecture}, **options)


def long_ids(count=1000):
    """With a long run of one token, which breaks careless solvers."""
    ids = np.random.default_rng(1).integers(0, 256, count)
    ids[count // 3 : count // 2] = 77
    return ids

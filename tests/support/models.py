"""Random checkpoints, written by gguf-py from a config in Hugging Face's form."""

import zlib

import gguf
import numpy as np

from tests.support.weights import GGUF_PY_TYPES, decode, random_bytes

# No square matrix, heads wider than hidden / heads, and no setting at its default.
LOPSIDED = {
    "model_type": "qwen3_moe", "vocab_size": 300, "hidden_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 64, "intermediate_size": 1024,
    "moe_intermediate_size": 512, "num_experts": 10, "num_experts_per_tok": 3, "norm_topk_prob": True,
    "rms_norm_eps": 1e-4, "rope_theta": 5000, "max_position_embeddings": 2048, "tie_word_embeddings": False,
    "eos_token_id": 258,
}  # fmt: skip
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}}
INTERLEAVED = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
DENSE = {"model_type": "qwen3", "tie_word_embeddings": True}
GRANITE = {
    "model_type": "granitemoe", "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32,
    "intermediate_size": 512, "num_local_experts": 10, "tie_word_embeddings": True, "embedding_multiplier": 12.0,
    "attention_multiplier": 0.0625, "residual_multiplier": 0.22, "logits_scaling": 6.0,
}  # fmt: skip
# Quick to compile, and as floats exact on the CPU's kernels too. Layer 1 is dense.
SMALL = LOPSIDED | {
    "hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16,
    "intermediate_size": 160, "moe_intermediate_size": 64, "mlp_only_layers": [1],
}  # fmt: skip
VL = LOPSIDED | {"model_type": "qwen3_vl_moe", "mrope_section": [14, 10, 8]}
OMNI = VL | {"model_type": "qwen3_omni_moe"}
QWEN3_30B = LOPSIDED | {
    "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144, "moe_intermediate_size": 768,
    "num_experts": 128, "num_experts_per_tok": 8, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}  # fmt: skip
QWEN3_235B = QWEN3_30B | {
    "hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
}  # fmt: skip
VARIANTS = {
    "plain": LOPSIDED,
    "yarn": LOPSIDED | YARN,
    "interleaved": LOPSIDED | INTERLEAVED,
    "interleaved-yarn": LOPSIDED | INTERLEAVED | YARN,
    "dense": LOPSIDED | DENSE,
    "granite": LOPSIDED | GRANITE,
}

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256 to 258
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>{% endif %}{% endif %}"
)


def is_sparse(config, layer):
    in_step = (layer + 1) % config.get("decoder_sparse_step", 1) == 0
    return (
        config["model_type"] not in ("qwen3", "qwen3_5") and in_step and layer not in config.get("mlp_only_layers", [])
    )


def tensor_table(config):
    """GGUF name, Hugging Face name, shape."""
    hidden, head, granite = config["hidden_size"], config["head_dim"], config["model_type"] == "granitemoe"
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    yield "token_embd", "model.embed_tokens", (config["vocab_size"], hidden)
    yield "output_norm", "model.norm", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "output", "lm_head", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        rows = [
            ("attn_norm", "input_layernorm", (hidden,)),
            ("ffn_norm", "post_attention_layernorm", (hidden,)),
            ("attn_q", "self_attn.q_proj", (queries, hidden)),
            ("attn_k", "self_attn.k_proj", (keys, hidden)),
            ("attn_v", "self_attn.v_proj", (keys, hidden)),
            ("attn_output", "self_attn.o_proj", (hidden, queries)),
        ]
        if not granite:
            rows += [(f"attn_{x}_norm", f"self_attn.{x}_norm", (head,)) for x in "qk"]
        sparse = is_sparse(config, layer)
        width = config["moe_intermediate_size" if sparse else "intermediate_size"]
        for role, shape in [("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))]:
            if sparse:
                rows.append((f"ffn_{role}_exps", f"mlp.experts.{{}}.{role}_proj", (config["num_experts"], *shape)))
            else:
                rows.append((f"ffn_{role}", f"mlp.{role}_proj", shape))
        if sparse:
            router = "block_sparse_moe.router.layer" if granite else "mlp.gate"
            rows.append(("ffn_gate_inp", router, (config["num_experts"], hidden)))
        yield from ((f"blk.{layer}.{ours}", f"model.layers.{layer}.{theirs}", shape) for ours, theirs, shape in rows)


def tensor_type(name, shape, mix, layers):
    if len(shape) == 1 or name.endswith("gate_inp"):
        return "F32"
    if mix == "mixed":  # by layer, and between gate, up, down, q, k and v
        return ["Q4_K", "Q6_K", "Q8_0", "BF16", "Q5_K"][zlib.crc32(name.encode()) % 5]
    if mix == "exotic":
        return GGUF_PY_TYPES[zlib.crc32(name.encode()) % len(GGUF_PY_TYPES)]
    if mix != "Q4_K_M":
        return mix
    layer = int(name.split(".")[1]) if name.startswith("blk") else 0
    spread = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if name == "output" or (spread and ("attn_v" in name or "ffn_down" in name)) else "Q4_K"


def tensor_bytes(name, shape, type_name):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return rng.uniform(0.5, 1.5, shape).astype(np.float32).view(np.uint8)
    # Small attention outputs keep tokens distinct, and so the routing varied, as in a trained model.
    gain = 0.3 if name.endswith("attn_output") else 1
    return random_bytes(rng, shape, type_name, 1 if name == "token_embd" else gain * shape[-1] ** -0.5)


def tensor_values(config, mix="F32"):
    """By GGUF name, with rows in Hugging Face's order."""
    values = {}
    for name, _, shape in tensor_table(config):
        type_name = tensor_type(name, shape, mix, config["num_hidden_layers"])
        values[name] = decode(tensor_bytes(name, shape, type_name), type_name)
    return values


def _add_settings(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] not in ("qwen3", "qwen3_5"):
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if sections := config.get("mrope_section"):
        writer.add_rope_dimension_sections([*sections, 0])
    if config["model_type"] in ("qwen3_moe", "qwen3_vl_moe"):
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if config["model_type"] == "granitemoe":
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if yarn := config.get("rope_scaling"):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])


def byte_vocabulary(size):
    """Token i is byte i; then come control tokens, `<think>`, one merge and filler."""
    alphabet = gguf.vocab.bytes_to_unicode()
    tokens = [*(alphabet[byte] for byte in range(256)), *CONTROL_TOKENS, "<think>", "ab"]
    types = [1] * 256 + [3, 3, 3, 4, 1] + [1] * (size - len(tokens))
    return tokens + [f"w{index}" for index in range(len(tokens), size)], types, ["a b"]


def add_vocabulary(writer, tokens, types, merges, template=TEMPLATE, pre="qwen2"):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def write_gguf(path, config=LOPSIDED, mix="F32", *, vocabulary=True, edit=None, source=tensor_bytes, **splitting):
    """`edit(writer, table)` may spoil the metadata, or the table of name -> (shape, type)."""
    writer = gguf.GGUFWriter(path, config.get("architecture", config["model_type"].replace("_", "")), **splitting)
    _add_settings(writer, config)
    writer.add_eos_token_id(config["eos_token_id"])
    if vocabulary:
        add_vocabulary(writer, *byte_vocabulary(config["vocab_size"]) if vocabulary is True else vocabulary)
    layers = config["num_hidden_layers"]
    table = {name: (shape, tensor_type(name, shape, mix, layers)) for name, _, shape in tensor_table(config)}
    if edit:
        edit(writer, table)
    for name, (shape, type_name) in table.items():
        kind = gguf.GGMLQuantizationType[type_name]
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(
            name if name.endswith(("bias", "scale", "ssm_a", "ssm_dt")) else f"{name}.weight",
            shape,
            np.float32,
            size,
            kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, (shape, type_name) in table.items() if source else ():
        data = source(name, shape, type_name)
        if config["model_type"] == "granitemoe" and name.endswith(("attn_q", "attn_k")):
            halves = data.reshape(-1, 2, config["head_dim"] // 2, data.shape[-1])
            data = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(data.shape)
        writer.write_tensor_data(data)
    writer.close()
    return writer.format_shard_names(path)[0]


def write_with(path, mix, extras, edit=lambda writer: None, config=LOPSIDED):
    """`extras` are more float32 tensors, by full name."""

    def add(writer, table):
        edit(writer)
        table |= {name: (values.shape, "F32") for name, values in extras.items()}

    def source(name, shape, type_name):
        return extras[name].view(np.uint8) if name in extras else tensor_bytes(name, shape, type_name)

    return write_gguf(path, config, mix, edit=add, source=source)

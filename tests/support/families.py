"""The table of families: a small model of each, twice over.

Sizes are unequal and no setting is at its default. Windows and budgets are far shorter than the tests' texts.
"""

import numpy as np

import moejax
from moejax.checkpoints.live import named_tensors

# As config.json has them, for transformers to make.

_COMMON = {
    "vocab_size": 300, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
    "intermediate_size": 96, "num_experts_per_tok": 3, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}, "tie_word_embeddings": False,
    "bos_token_id": None, "eos_token_id": 258, "pad_token_id": None,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 256}
_LATENT = _COMMON | {
    "num_key_value_heads": 4, "moe_intermediate_size": 64, "n_routed_experts": 12, "kv_lora_rank": 96,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "first_k_dense_replace": 1, "rms_norm_eps": 1e-6,
    "routed_scaling_factor": 1.7,
}  # fmt: skip
_QWEN4 = _COMMON | {
    "num_hidden_layers": 4, "head_dim": 64, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96,
    "num_experts": 10, "layer_types": ["linear_attention"] * 2 + ["full_attention"] * 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "hc_count": 3,
    "hc_lowrank": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16, "indexer_compress_ratio": 4,
    "indexer_n_heads": 24,  # so many that no two blocks tie at 0
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}  # fmt: skip
PUBLISHED = {
    "olmoe": _COMMON | {"model_type": "olmoe", "num_experts": 10, "num_key_value_heads": 4},
    "olmoe-clipped": _COMMON | {"model_type": "olmoe", "num_experts": 10, "clip_qkv": 1.2},
    "qwen2_moe": _COMMON
    | {"model_type": "qwen2_moe", "num_experts": 10, "moe_intermediate_size": 64}
    | {"shared_expert_intermediate_size": 160},
    "qwen4_exp": _QWEN4
    | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "ple_layer_ids": [2], "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 500, "split_ngram_parts": 4},
    "qwen4_moe": _QWEN4 | {"model_type": "qwen4_moe_text", "norm_topk_prob": False},
    "gpt_oss": _COMMON
    | {"model_type": "gpt_oss", "head_dim": 48, "num_local_experts": 10, "sliding_window": 11}
    | {"rope_parameters": _YARN | {"truncate": True}},
    "gpt_oss-clamped": _COMMON
    | {"model_type": "gpt_oss", "head_dim": 48, "num_local_experts": 10, "sliding_window": 11, "swiglu_limit": 0.9}
    | {"intermediate_size": 128, "swiglu_alpha": 1.3, "rope_parameters": _YARN | {"truncate": False}},
    "deepseek_v2": _LATENT
    | {"model_type": "deepseek_v2", "q_lora_rank": None, "n_shared_experts": 2}
    | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": _LATENT
    | {"model_type": "deepseek_v3", "q_lora_rank": 64, "n_group": 3, "topk_group": 2, "scoring_func": "sigmoid"}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _LATENT
    | {"model_type": "glm4_moe_lite", "q_lora_rank": 64, "v_head_dim": 64, "scoring_func": "sigmoid"},
}  # fmt: skip
BEYOND_LLAMA_CPP = ("olmoe-clipped", "qwen4_moe", "gpt_oss-clamped")

# As `moejax.init` takes them, for tests that need no peer.


def _config(family, **fields):
    sizes = {"vocabulary_size": 300, "hidden_size": 64, "layer_count": 2, "max_positions": 2048, "qk_norm": False}
    sizes |= {"head_count": 4, "key_head_count": 2, "head_size": 16}
    experts = {"expert_count": 6, "experts_per_token": 2, "expert_width": 32}
    return moejax.ModelConfig(family=family, **sizes | experts | fields)


_UNNORMALISED = moejax.RouterConfig(renormalise=False)
_DELTA = {"layers": [0], "key_head_count": 2, "value_head_count": 4, "key_size": 16, "value_size": 16}
_HYBRID = {"qk_norm": True, "rotary_size": 8, "shared_width": 32}
CONFIGS = {
    "qwen3moe": _config("qwen3moe", qk_norm=True),
    # A larger embedding would drown the layers, since the head is tied to it.
    "granitemoe": _config(
        "granitemoe",
        embedding_scale=0.1,
        residual_scale=0.5,
        attention_scale=0.2,
        tied_embeddings=True,
        logit_divisor=3,
    ),
    "qwen3next": _config("qwen3next", **_HYBRID, delta=moejax.DeltaNet(**_DELTA)),
    "qwen35moe": _config("qwen35moe", **_HYBRID, delta=moejax.DeltaNet(**_DELTA), rope_sections=(2, 1, 1)),
    "olmoe": _config("olmoe", qk_norm=True, router=_UNNORMALISED),
    "qwen2moe": _config("qwen2moe", router=_UNNORMALISED, shared_width=96),
    "qwen4exp": _config(
        "qwen4exp",
        **_HYBRID,
        rope_sections=(2, 1, 1),
        delta=moejax.DeltaNet(**_DELTA, gate="sigmoid"),
        streams=moejax.HyperConnections(count=3, rank=32),
        indexer=moejax.Indexer(head_count=24, head_size=16, budget=8),
        ngrams=moejax.NGrams(
            layer=0, multipliers=(2**44 + 1, 3**27, 5**18), head_rows=(101, 103), row_size=32, end_id=258
        ),
    ),
    "gpt-oss": _config("gpt-oss", window=moejax.SlidingWindow(size=7, layers=[0]), swiglu=moejax.ClampedSwiGLU()),
    "deepseek2": _config(
        "deepseek2",
        key_head_count=1,
        head_size=24,
        rotary_size=8,
        latents=moejax.Latents(size=32, value_size=16, query_rank=32),
        router=moejax.RouterConfig(scoring="sigmoid", biased=True, scale=1.5),
        dense_layers=(0,),
        dense_width=96,
        shared_width=32,
    ),
}


def _published(family, layers, hidden, heads, key_heads, head, experts, k, width, vocabulary, **fields):
    sizes = {"layer_count": layers, "hidden_size": hidden, "vocabulary_size": vocabulary, "max_positions": 1 << 17}
    sizes |= {"head_count": heads, "key_head_count": key_heads, "head_size": head}
    return _config(family, **sizes, expert_count=experts, experts_per_token=k, expert_width=width, **fields)


def _latent(*sizes, dense, value=128, query_rank=0, **fields):
    latents = moejax.Latents(size=512, value_size=value, query_rank=query_rank)
    return _published(
        "deepseek2", *sizes, rotary_size=64, latents=latents, dense_layers=(0,), dense_width=dense, **fields
    )


def flash_next(layers, table_rows=1_000_003):
    """Qwen3.8-Flash-Next, or its first layers. As published, each head has 20 million rows of the table."""
    recurrent = [layer for layer in range(layers) if layer % 4 < 3]
    heads = {"key_head_count": 16, "value_head_count": 48, "key_size": 128, "value_size": 128}
    hashing = {"multipliers": (2**44 + 1, 3**27, 5**18), "head_rows": range(table_rows, table_rows + 32, 2)}
    parts = {
        "delta": moejax.DeltaNet(layers=recurrent, **heads, gate="sigmoid"),
        "streams": moejax.HyperConnections(count=4, rank=320),
        "indexer": moejax.Indexer(head_count=4, head_size=128, budget=2048),
        "ngrams": moejax.NGrams(layer=1, **hashing, row_size=160, end_id=248044),
    }
    fields = {"qk_norm": True, "rotary_size": 64, "rope_sections": (11, 11, 10), "shared_width": 640}
    return _published("qwen4exp", layers, 2560, 24, 2, 256, 512, 10, 640, 248320, **fields, **parts)


def gpt_oss_20b(layers):
    parts = {"window": moejax.SlidingWindow(size=128, layers=range(0, layers, 2)), "swiglu": moejax.ClampedSwiGLU()}
    return _published("gpt-oss", layers, 2880, 64, 8, 64, 32, 4, 2880, 201088, **parts)


_GLM_ROUTER = moejax.RouterConfig(scoring="sigmoid", biased=True, scale=1.8)
PUBLISHED_SHAPES = {  # each from a number of layers
    "olmoe": lambda layers: _published(
        "olmoe", layers, 2048, 16, 16, 128, 64, 8, 1024, 50304, qk_norm=True, router=_UNNORMALISED
    ),
    "qwen1.5-moe": lambda layers: _published(
        "qwen2moe", layers, 2048, 16, 16, 128, 60, 4, 1408, 151936, shared_width=5632, router=_UNNORMALISED
    ),
    "flash-next": flash_next,
    "gpt-oss-20b": gpt_oss_20b,
    "v2-lite": lambda layers: _latent(
        layers, 2048, 16, 1, 192, 64, 6, 1408, 102400, dense=10944, shared_width=2816, router=_UNNORMALISED
    ),
    "glm-4.7-flash": lambda layers: _latent(
        layers, 2048, 20, 1, 256, 64, 4, 1536, 154880, dense=10240, value=256, query_rank=768, shared_width=1536,
        router=_GLM_ROUTER,
    ),
}  # fmt: skip


def random_model(config, **options):
    """Its weights are large enough that each of them matters, which those of `init` are not."""
    lm, rng = moejax.init(config, tokenizer="bytes", **options), np.random.default_rng(0)

    def values(label, shape):
        if label.endswith("bias") or len(shape) == 1:
            return -rng.uniform(0.1, 1, shape) if label.endswith("ssm_a") else rng.uniform(0.2, 0.8, shape)
        return rng.standard_normal(shape) * (1 if "embd" in label else shape[-1] ** -0.5)

    return lm.replace({label: values(label, tensor.shape) for label, tensor in named_tensors(lm.model).items()})

"""DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, some dense layers first, and shared experts without a gate.

They differ only in their routers. V2's is a softmax. The others' is a sigmoid, with a bias for choosing.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flax import nnx

from moejax import nn
from moejax.kernels import RouterConfig
from moejax.models.family import Family
from moejax.models.files import Fields, Has, Keys, Quirks
from moejax.models.qwen3_moe import Qwen3MoeLayer, Qwen3MoeModel
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import MAX_LAYERS, Latents
from moejax.roles import FEED_FORWARD
from moejax.settings import Settings, require_fixed

_GLM_VOCABULARY = 154880  # by which llama.cpp knows a file of GLM's that does not name its router


class DeepseekModel(Qwen3MoeModel):
    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        return Qwen3MoeLayer(config, index, nn.LatentAttention(config), partial(nn.SparseMoE, shared_gate=False))


def _assumed_by_both(config: ModelConfig) -> Fields:
    """Both formats store only the number of leading dense layers and the number of shared experts."""
    shared_width = config.shared_width - config.shared_width % max(1, config.expert_width)
    return {"dense_layers": tuple(range(len(config.dense_layers))), "shared_width": shared_width or config.expert_width}


@dataclass(frozen=True)
class _InJson(Keys):
    """The fields hold the defaults of transformers' config class."""

    is_v2: bool
    dense_layers: int
    query_rank: int
    shared_experts: int

    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        rotary, heads = settings.get("qk_rope_head_dim", int), fields["head_count"]
        head_size = settings.get("qk_nope_head_dim", int) + rotary
        fixed: dict[str, list[Any]] = {"rope_interleave": [True], "moe_layer_freq": [1], "qk_head_dim": [head_size]}
        fixed["num_key_value_heads"] = [heads]
        if self.is_v2:
            fixed["norm_topk_prob"] = [False]
        require_fixed(settings, fixed)
        # A null means that queries have no bottleneck, so only a missing key takes the default.
        query_rank = settings.get("q_lora_rank", int, 0 if "q_lora_rank" in settings.values else self.query_rank)
        dense = range(
            min(settings.get("first_k_dense_replace", int, self.dense_layers), fields["layer_count"], MAX_LAYERS)
        )
        kinds = settings.get_list("mlp_layer_types", str, [])
        return {
            "head_size": head_size,
            "rotary_size": rotary,
            "key_head_count": 1,
            "latents": Latents(
                size=settings.get("kv_lora_rank", int),
                value_size=settings.get("v_head_dim", int),
                query_rank=query_rank,
            ),
            "dense_layers": tuple([layer for layer, kind in enumerate(kinds) if kind != "sparse"] if kinds else dense),
            "shared_width": settings.get("n_shared_experts", int, self.shared_experts) * fields["expert_width"],
        }

    def write(self, config: ModelConfig) -> dict[str, Any]:
        assert config.latents
        router, method = config.router, "group_limited_greedy" if config.router.groups > 1 else "greedy"
        return dict.fromkeys(("head_dim", "decoder_sparse_step", "mlp_only_layers")) | {
            "num_key_value_heads": config.head_count,
            "qk_nope_head_dim": config.head_size - config._rotary_size,
            "qk_rope_head_dim": config._rotary_size,
            "v_head_dim": config.latents.value_size,
            "kv_lora_rank": config.latents.size,
            "q_lora_rank": config.latents.query_rank or None,
            "first_k_dense_replace": len(config.dense_layers),
            "n_shared_experts": config.shared_width // max(1, config.expert_width),
            "scoring_func": router.scoring,
            "topk_method": method if self.is_v2 else "noaux_tc",
            "n_group": router.groups,
            "topk_group": router.groups_per_token,
            "routed_scaling_factor": float(router.scale),
            "num_nextn_predict_layers": 0,
        }

    def assumed(self, config: ModelConfig) -> Fields:
        router = replace(config.router, scoring="sigmoid", biased=True, group_ranked_by=2)
        if self.is_v2:
            router = replace(router, scoring="softmax", biased=False, renormalise=False, group_ranked_by=1)
        return _assumed_by_both(config) | {"router": router, "rotary_size": config.rotary_size}


class _InGguf(Keys):
    judged = ("attention.value_length", "rope.dimension_count")

    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        """Newer files give the sizes of the cache under the usual keys, and those of a head under their own."""
        head_size, value_size = (
            settings.get(f"{key}_mla", int, settings.get(key, int))
            for key in ("attention.key_length", "attention.value_length")
        )
        router = replace(fields["router"], renormalise=settings.get("expert_weights_norm", bool, False))
        if not settings.get("expert_gating_func", int, 0) and fields["vocabulary_size"] == _GLM_VOCABULARY:
            router = replace(router, scoring="sigmoid")
        if router.scoring == "softmax" and router.groups > 1:  # as V2 has it, which files do not say
            router = replace(router, group_ranked_by=1)
        mscale, yarn = 10 * settings.get("rope.scaling.yarn_log_multiplier", float, 0), fields["yarn"]
        if yarn and mscale:
            require_fixed(settings, {"rope.scaling.attn_factor": [1]})
            yarn = replace(yarn, attention_factor=1.0, mscale_all_dim=round(mscale, 6))
        latents = Latents(
            size=settings.get("attention.kv_lora_rank", int),
            value_size=value_size,
            query_rank=settings.get("attention.q_lora_rank", int, 0),
        )
        return {
            "head_size": head_size,
            "rotary_size": settings.get("rope.dimension_count", int),
            "key_head_count": 1,
            "latents": latents,
            "shared_width": settings.get("expert_shared_count", int) * fields["expert_width"],
            "router": router,
            "yarn": yarn,
        }

    def write(self, config: ModelConfig) -> dict[str, Any]:
        assert config.latents
        router, yarn = config.router, config.yarn
        return {
            "attention.key_length": config.latents.size + config._rotary_size,
            "attention.value_length": config.latents.size,
            "attention.key_length_mla": config.head_size,
            "attention.value_length_mla": config.latents.value_size,
            "attention.kv_lora_rank": config.latents.size,
            "attention.q_lora_rank": config.latents.query_rank,
            "rope.dimension_count": config._rotary_size,
            "leading_dense_block_count": len(config.dense_layers),
            "expert_shared_count": config.shared_width // max(1, config.expert_width),
            "expert_gating_func": 1 if router.scoring == "softmax" else 2,
            "expert_weights_norm": router.renormalise,
            "expert_weights_scale": float(router.scale),
            "expert_group_count": router.groups,
            "expert_group_used_count": router.groups_per_token,
            "rope.scaling.yarn_log_multiplier": yarn and 0.1 * yarn.mscale_all_dim,
            "rope.scaling.attn_factor": None,
        }

    def assumed(self, config: ModelConfig) -> Fields:
        """llama.cpp takes YaRN's two factors to be equal, and ranks a group by its best two experts."""
        scoring, yarn = "softmax" if config.router.scoring == "softmax" else "sigmoid", config.yarn
        if yarn:
            yarn = replace(yarn, beta_fast=32, beta_slow=1, truncate=True, attention_factor=1.0)
            yarn = replace(yarn, mscale_all_dim=yarn.mscale_all_dim or 1)
        router = replace(config.router, scoring=scoring, group_ranked_by=2)
        if scoring == "softmax" and router.groups > 1:  # which would be read as V2's
            router = RouterConfig()
        return _assumed_by_both(config) | {"router": router, "yarn": yarn, "rotary_size": config.rotary_size}


def _family(model_type: str, class_name: str, in_json: _InJson, **defaults: Any) -> Family:
    return Family(
        name="deepseek2",  # GGUF does not tell them apart
        model=DeepseekModel,
        model_types={model_type: class_name},
        config_keys={"expert_width": "moe_intermediate_size"},
        defaults=defaults,
        _quirks=Quirks(
            gguf_keys={"expert_width": "expert_feed_forward_length"},
            expert_count_key="n_routed_experts",
            needs=("latents",),
            in_json=in_json,
            in_gguf=_InGguf(),
            published_paths={f"shared_{role}": f"mlp.shared_experts.{role}_proj.weight" for role in FEED_FORWARD},
            axes={"output": ("hidden_size", "value_width")},
            stock_code="modeling_deepseek",
        ),
    )


_SIGMOID = {"scoring_func": "sigmoid", "norm_topk_prob": True}
DEEPSEEK_V2 = _family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    _InJson(is_v2=True, dense_layers=0, query_rank=1536, shared_experts=2),
    topk_method="greedy",
)
DEEPSEEK_V3 = _family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    _InJson(is_v2=False, dense_layers=3, query_rank=1536, shared_experts=1),
    **_SIGMOID | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
)
GLM4_MOE_LITE = _family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    _InJson(is_v2=False, dense_layers=1, query_rank=768, shared_experts=1),
    **_SIGMOID | {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
)

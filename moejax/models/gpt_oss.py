"""OpenAI's gpt-oss: biases throughout, attention with sinks and in half the layers a window, and clamped experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from flax import nnx

from moejax import nn
from moejax.models.family import Family
from moejax.models.files import Fields, Has, Keys, Quirks
from moejax.models.qwen3_moe import Qwen3MoeLayer, Qwen3MoeModel
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import MAX_LAYERS, ClampedSwiGLU, SlidingWindow
from moejax.settings import Settings, require_fixed

_SLIDING, _FULL = "sliding_attention", "full_attention"


class GptOssModel(Qwen3MoeModel):
    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        attention = nn.Attention(config, bias=True, output_bias=True, window=config._window_in(index), sinks=True)
        return Qwen3MoeLayer(config, index, attention, partial(nn.SparseMoE, bias=True))


def _in_even_layers(size: int, layer_count: int) -> SlidingWindow:
    return SlidingWindow(size=size, layers=tuple(range(0, min(layer_count, MAX_LAYERS), 2)))


class _InJson(Keys):
    judged = ("layer_types",)

    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        count = fields["layer_count"]
        window = _in_even_layers(settings.get("sliding_window", int, 128), count)
        if kinds := settings.get_list("layer_types", str, []):
            if len(kinds) != count or set(kinds) - {_SLIDING, _FULL}:
                raise settings.error("layer_types", f"needs {_SLIDING} or {_FULL} for each of {count} layers")
            window = replace(window, layers=tuple(layer for layer, kind in enumerate(kinds) if kind == _SLIDING))
        require_fixed(settings, {"attention_bias": [True]})
        for key in ("experts_per_token", "initial_context_length"):  # only OpenAI's own code reads these
            settings.take(key)
        limit = settings.get("swiglu_limit", float, ClampedSwiGLU.limit)
        alpha = settings.get("swiglu_alpha", float, ClampedSwiGLU.alpha)
        return {"window": window, "swiglu": ClampedSwiGLU(limit=limit, alpha=alpha)}

    def write(self, config: ModelConfig) -> dict[str, Any]:
        assert config.swiglu
        return {
            "attention_bias": True,
            "sliding_window": config.window.size if config.window else config.max_positions,
            "layer_types": [_SLIDING if config._window_in(layer) else _FULL for layer in range(config.layer_count)],
            "swiglu_limit": float(config.swiglu.limit),
            "swiglu_alpha": float(config.swiglu.alpha),
        } | ({} if config.yarn else {"rope_scaling": {"rope_type": "default"}})


class _InGguf(Keys):
    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        """A file without `yarn_truncate` is taken to be a published model, whose YaRN is not truncated."""
        truncate = settings.get("rope.scaling.yarn_truncate", bool, False)
        return {
            "window": _in_even_layers(settings.get("attention.sliding_window", int), fields["layer_count"]),
            "swiglu": ClampedSwiGLU(),
            "yarn": fields["yarn"] and replace(fields["yarn"], truncate=truncate),
        }

    def write(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "attention.sliding_window": config.window.size if config.window else config.max_positions,
            "rope.scaling.yarn_truncate": config.yarn and config.yarn.truncate,
        }

    def assumed(self, config: ModelConfig) -> Fields:
        return {
            "window": _in_even_layers(self.write(config)["attention.sliding_window"], config.layer_count),
            "swiglu": ClampedSwiGLU(),
            "yarn": config.yarn and replace(config.yarn, beta_fast=32, beta_slow=1),
        }


GPT_OSS = Family(
    name="gpt-oss",
    model=GptOssModel,
    model_types={"gpt_oss": "GptOssForCausalLM"},
    config_keys={"expert_width": "intermediate_size"},
    defaults={
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    _quirks=Quirks(
        gguf_keys={"expert_width": "expert_feed_forward_length"},
        always_renormalises=True,
        fuses_experts=True,
        interleaves_gate_and_up=True,
        expert_count_key="num_local_experts",
        needs=("swiglu",),
        allows=("window",),
        in_json=_InJson(),
        in_gguf=_InGguf(),
        published_paths={"router": "mlp.router.weight", "router_logit_bias": "mlp.router.bias"},
        gguf_names={"feed_forward_norm": "post_attention_norm"},
    ),
)

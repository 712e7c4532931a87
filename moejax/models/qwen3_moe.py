"""Qwen3-MoE: 30B-A3B, 235B-A22B and their relatives.

Each layer is attention and then a feed-forward block, both behind an RMSNorm and added to the residual stream. In most
layers that block is a sparse mixture of experts, and in `config.dense_layers` it is one MLP.

The blocks are in `moejax/nn`. They only declare their weights, and so take no random key: a checkpoint fills the tree
by the attributes' names, which are transformers'. A weight may then be floats, packed or adapted, on one device or a
mesh, and nothing here depends on which.
"""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array
from jaxtyping import Float32

from moejax import nn
from moejax.decoder import Decoder
from moejax.models.family import Family
from moejax.models.files import Quirks
from moejax.nn.config import ModelConfig


class Qwen3MoeLayer(nn.Block):
    """Attention, and then a mixture of experts. A relative may pass its own `self_attn`, or class of `moe`."""

    def __init__(
        self, config: ModelConfig, index: int, self_attn: Any = None, moe: Callable[..., Any] = nn.SparseMoE
    ) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.self_attn = nn.Attention(config) if self_attn is None else self_attn
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        is_sparse = index in config.sparse_layers
        self.mlp = moe(config, index) if is_sparse else nn.MLP(config.hidden_size, config.dense_width)
        self.residual_scale = config.residual_scale  # 1, except in Granite

    def __call__(self, x: Float32[Array, "batch tokens hidden"], ctx: nn.Context) -> Array:
        """`ctx` brings the positions, the mask and this layer's KV cache to the blocks that need them.

        `ctx.tap` gives back its value, after `lm.trace` has read it or `lm.edit` has changed it. "Mixer" is the name
        that attention shares with the recurrent blocks of other families.
        """
        normed = ctx.tap("mixer_in", self.input_layernorm(x))
        x += self.residual_scale * ctx.tap("mixer_out", self.self_attn(normed, ctx))

        normed = ctx.tap("mlp_in", self.post_attention_layernorm(x))
        return x + self.residual_scale * ctx.tap("mlp_out", self.mlp(normed, ctx))

    def plain_form(self, config: ModelConfig) -> "Qwen3MoeLayer":
        """When it generates, a GPU may run a whole layer as one operation, if it is exactly this one."""
        return Qwen3MoeLayer(config, 0)


class Qwen3MoeModel(Decoder):
    """Qwen3-MoE. `Decoder` has its forward pass: the embedding, each of the `layers`, and then `unembed`."""

    def __init__(self, config: ModelConfig) -> None:
        self.embed_tokens = nn.Embed(config.vocabulary_size, config.hidden_size)
        self.rotary_emb = nn.RotaryEmbedding(config)
        self.layers = nnx.List(self.make_layer(config, index) for index in range(config.layer_count))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.lm_head = None if config.tied_embeddings else nn.Linear(config.hidden_size, config.vocabulary_size)

    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        """Returns one layer. Override it to make a family with other layers."""
        return Qwen3MoeLayer(config, index)

    def unembed(self, x: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        x = self.norm(x) / self.config.logit_divisor  # 1, except in Granite
        return self.tied_head(x) if self.lm_head is None else self.lm_head(x)


# How its checkpoints are recognised and read.
QWEN3_MOE = Family(
    name="qwen3moe",
    model=Qwen3MoeModel,
    model_types={"qwen3_moe": "Qwen3MoeForCausalLM"},
    config_keys={"expert_width": "moe_intermediate_size"},  # a field of `ModelConfig`, and its key in config.json
    defaults={"use_sliding_window": False},  # so a `sliding_window` alone turns nothing on
    qk_norm=True,
    _quirks=Quirks(gguf_keys={"expert_width": "expert_feed_forward_length"}),  # the same in GGUF
)

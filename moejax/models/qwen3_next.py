"""Qwen3-Next: most layers have Gated DeltaNet in place of attention, attention is gated, and one expert is shared."""

from flax import nnx
from jax import Array
from jaxtyping import Float32

from moejax import nn
from moejax.models.family import Family
from moejax.models.files import Quirks
from moejax.models.qwen3_moe import Qwen3MoeModel
from moejax.nn.config import ModelConfig


class Qwen3NextLayer(nn.Block):
    """A layer has either `linear_attn` or `self_attn`."""

    def __init__(self, config: ModelConfig, index: int, linear_attn: nn.GatedDeltaNet | None) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.linear_attn = linear_attn
        self.self_attn = nn.Attention(config, gated=True) if linear_attn is None else None
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        is_sparse = index in config.sparse_layers
        self.mlp = nn.SparseMoE(config, index) if is_sparse else nn.MLP(config.hidden_size, config.dense_width)
        self.residual_scale = config.residual_scale

    def __call__(self, x: Float32[Array, "batch tokens hidden"], ctx: nn.Context) -> Array:
        mixer = self.self_attn if self.linear_attn is None else self.linear_attn
        assert mixer is not None
        normed = ctx.tap("mixer_in", self.input_layernorm(x))
        x += self.residual_scale * ctx.tap("mixer_out", mixer(normed, ctx))

        normed = ctx.tap("mlp_in", self.post_attention_layernorm(x))
        return x + self.residual_scale * ctx.tap("mlp_out", self.mlp(normed, ctx))

    def plain_form(self, config: ModelConfig) -> "Qwen3NextLayer":
        """When it generates, a GPU may run a whole layer as one operation, if it is exactly this one."""
        if (mixer := self.linear_attn) is None:
            return Qwen3NextLayer(config, 0, None)
        options = {"joined": True} if mixer.joined else {"alternating": mixer.heads.alternate}
        return Qwen3NextLayer(config, 0, nn.GatedDeltaNet(config, **options))


class Qwen3NextModel(Qwen3MoeModel):
    def make_layer(self, config: ModelConfig, index: int) -> nnx.Module:
        is_recurrent = index in config.recurrent_layers
        return Qwen3NextLayer(config, index, nn.GatedDeltaNet(config, joined=True) if is_recurrent else None)


QWEN3_NEXT = Family(
    name="qwen3next",
    model=Qwen3NextModel,
    model_types={"qwen3_next": "Qwen3NextForCausalLM"},
    config_keys={"expert_width": "moe_intermediate_size", "shared_width": "shared_expert_intermediate_size"},
    defaults={"head_dim": 256, "norm_topk_prob": True, "partial_rotary_factor": 0.25},
    qk_norm=True,
    _quirks=Quirks(
        gguf_keys={"expert_width": "expert_feed_forward_length", "shared_width": "expert_shared_feed_forward_length"},
        hybrid=True,
        joins_projections=True,
        needs=("delta",),
        gguf_names={"feed_forward_norm": "post_attention_norm"},
    ),
)

"""Mixtral, defined outside moejax from its public names alone.

python experiments/own_family.py FOLDER 1 2 3

FOLDER is a Mixtral checkpoint as transformers writes it, and the numbers are token ids.
"""

from pathlib import Path

import cyclopts
import jax
from flax import nnx

import moejax
from moejax import models, nn


class MixtralMoE(nn.SparseMoE):
    """The stock router and experts, with Mixtral's rule written out: a softmax over the best logits alone."""

    def select_experts(self, logits: jax.Array, ctx: nn.Context) -> nn.ExpertChoice:
        ids = ctx.tap("expert_ids", jax.lax.top_k(logits, ctx.top_k)[1])
        is_chosen = ids >= 0  # padding, `route` and edits may leave a token fewer
        best = jax.numpy.take_along_axis(logits, ids, axis=-1)
        return nn.ExpertChoice(ids, jax.nn.softmax(best, where=is_chosen))


class MixtralLayer(nnx.Module):
    # With these names, which are transformers', the weights can be packed, adapted and sharded.
    def __init__(self, config: moejax.ModelConfig, index: int) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.self_attn = nn.Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = MixtralMoE(config, index)

    def __call__(self, x: jax.Array, ctx: nn.Context) -> jax.Array:
        x += ctx.tap("mixer_out", self.self_attn(self.input_layernorm(x), ctx))
        normed = ctx.tap("mlp_in", self.post_attention_layernorm(x))
        return x + ctx.tap("mlp_out", self.mlp(normed, ctx))


class MixtralModel(models.Decoder):
    def __init__(self, config: moejax.ModelConfig) -> None:
        self.embed_tokens = nn.Embed(config.vocabulary_size, config.hidden_size)
        self.rotary_emb = nn.RotaryEmbedding(config)
        self.layers = nnx.List(MixtralLayer(config, index) for index in range(config.layer_count))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.lm_head = None if config.tied_embeddings else nn.Linear(config.hidden_size, config.vocabulary_size)

    def unembed(self, x: jax.Array) -> jax.Array:
        x = self.norm(x)
        return self.tied_head(x) if self.lm_head is None else self.lm_head(x)


MIXTRAL = models.Family(
    name="mixtral",
    model=MixtralModel,
    model_types={"mixtral": "MixtralForCausalLM"},
    config_keys={"expert_width": "intermediate_size"},
    defaults={"norm_topk_prob": True, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    renames={".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."},
)


def main(folder: Path, *ids: int) -> None:
    models.register(MIXTRAL)
    lm = moejax.load(folder)
    print(lm)
    print("goes on with", lm.generate(list(ids), max_tokens=8, temperature=0).token_ids)


if __name__ == "__main__":
    cyclopts.run(main)

"""Qwen4 (Qwen3.8-Flash-Next): Qwen3.5's blocks on several residual streams, with sparse attention and n-grams.

Hyper-connections take the place of every norm. One early layer adds embeddings of each token's last few tokens.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float32

from moejax import nn
from moejax.decoder import Decoder
from moejax.models.files import Fields, Has, Keys
from moejax.models.qwen3_5 import QWEN35_MOE
from moejax.nn.batch import Batch
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import HyperConnections, Indexer, NGrams
from moejax.nn.streams import Streams
from moejax.settings import Settings, require_fixed


class Qwen4Layer(nn.Block):
    """A layer has either `linear_attn` or `self_attn`."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        is_recurrent, is_sparse = index in config.recurrent_layers, index in config.sparse_layers
        self.ple = nn.NGramInjection(config) if config.ngrams and config.ngrams.layer == index else None
        self.attn_hyper_connection = nn.HyperConnection(config)
        self.linear_attn = nn.GatedDeltaNet(config, alternating=True) if is_recurrent else None
        self.self_attn = None if is_recurrent else nn.Attention(config, gated=True)
        self.mlp_hyper_connection = nn.HyperConnection(config)
        self.mlp = nn.SparseMoE(config, index) if is_sparse else nn.MLP(config.hidden_size, config.dense_width)
        self.residual_scale = config.residual_scale

    def __call__(self, streams: Streams, ctx: nn.Context) -> Streams:
        mixer = self.self_attn if self.linear_attn is None else self.linear_attn
        assert mixer is not None
        if self.ple is not None:
            streams += self.ple(streams, ctx)

        x, gains = self.attn_hyper_connection(streams, ctx)
        output = ctx.tap("mixer_out", mixer(ctx.tap("mixer_in", x), ctx))
        streams = self.attn_hyper_connection.inject(streams, gains, self.residual_scale * output)

        x, gains = self.mlp_hyper_connection(streams, ctx)
        output = ctx.tap("mlp_out", self.mlp(ctx.tap("mlp_in", x), ctx))
        return self.mlp_hyper_connection.inject(streams, gains, self.residual_scale * output)


class Qwen4Model(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        self.embed_tokens = nn.Embed(config.vocabulary_size, config.hidden_size)
        self.rotary_emb = nn.RotaryEmbedding(config)
        self.layers = nnx.List(Qwen4Layer(config, index) for index in range(config.layer_count))
        self.hyper_connection_mixer = nn.HyperConnection(config, writes=False)
        self.lm_head = None if config.tied_embeddings else nn.Linear(config.hidden_size, config.vocabulary_size)

    def start(self, batch: Batch) -> tuple[Streams, Batch]:
        """Each stream begins as the embedding."""
        x, batch = super().start(batch)
        return jnp.tile(x, self.config._residual_width // self.config.hidden_size), batch

    def norm(self, streams: Streams) -> Float32[Array, "*tokens hidden"]:
        """Mixes the streams into the input of the head."""
        return self.hyper_connection_mixer(streams)[0]

    def unembed(self, x: Streams) -> Float32[Array, "*tokens vocabulary"]:
        x = self.norm(x) / self.config.logit_divisor
        return self.tied_head(x) if self.lm_head is None else self.lm_head(x)


# Its files.

_MULTIPLIERS, _OFFSETS, _HEAD_ROWS = _CONSTANTS = "layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"


def _constant_key(layer: int, name: str) -> str:
    return f"layers.{layer}.ple.ple_embedding.{name}"


def _only_layer(settings: Settings, key: str) -> int | None:
    if len(layers := set(settings.get_list(key, int, []))) > 1:
        raise settings.error(key, f"names {len(layers)} layers, and moejax supports n-grams in one")
    return next(iter(layers), None)


def _require_offsets(settings: Settings, key: str, ngrams: NGrams) -> NGrams:
    if settings.get_list(key, int) != ngrams._offsets:
        raise settings.error(key, "does not give each head the rows that follow those of the one before")
    return ngrams


class _InJson(Keys):
    judged = ("output_gate_type",)

    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        require_fixed(settings, {"indexer_kv_heads": [1]})
        gate = settings.look_up("output_gate_type", {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}, "silu")
        return {
            "delta": replace(fields["delta"], gate=gate),
            "streams": HyperConnections(count=settings.get("hc_count", int), rank=settings.get("hc_lowrank", int)),
            "indexer": Indexer(
                head_count=settings.get("indexer_n_heads", int),
                head_size=settings.get("indexer_head_dim", int),
                budget=settings.get("indexer_budget", int),
                block_size=settings.get("indexer_compress_ratio", int),
            ),
            "ngrams": self._ngrams(settings, fields, has),
        }

    def _ngrams(self, settings: Settings, fields: Fields, has: Has) -> NGrams | None:
        """The hash uses constants stored in the checkpoint. Keys that only say how those were drawn are ignored."""
        drawn_by = (
            "seed",
            "ngram_vocab_size_base",
            "make_ngram_vocab_size_divisible_by",
            "ngram_size",
            "heads_per_ngram",
        )
        for key in (*drawn_by, "split_ngram_parts", "number_of_conv_states"):
            settings.take(key)
        width = settings.get("ple_embed_dim", int, fields["hidden_size"])
        taps = settings.get("ple_conv_kernel_size", int, 4)
        number = _only_layer(settings, "ple_layer_ids")  # which counts from 1
        if number is None or not has(None, "embedding"):  # a config is also judged before its weights are fetched
            return None
        head_rows = settings.get_list(_constant_key(number - 1, _HEAD_ROWS), int)
        ngrams = NGrams(
            layer=number - 1,
            multipliers=settings.get_list(_constant_key(number - 1, _MULTIPLIERS), int),
            head_rows=head_rows,
            row_size=width // max(1, len(head_rows)),
            end_id=next(iter(settings.get_list("eos_token_id", int)), -1),
            taps=taps,
        )
        return _require_offsets(settings, _constant_key(number - 1, _OFFSETS), ngrams)

    def write(self, config: ModelConfig) -> dict[str, Any]:
        assert config.delta
        assert config.streams
        assert config.indexer
        keys: dict[str, Any] = {
            "output_gate_type": config.delta.gate,
            "hc_count": config.streams.count,
            "hc_lowrank": config.streams.rank,
            "indexer_n_heads": config.indexer.head_count,
            "indexer_kv_heads": 1,
            "indexer_head_dim": config.indexer.head_size,
            "indexer_budget": config.indexer.budget,
            "indexer_compress_ratio": config.indexer.block_size,
            "ple_layer_ids": [],
        }
        if (ngrams := config.ngrams) is None:
            return keys
        constants = zip(_CONSTANTS, (ngrams.multipliers, ngrams._offsets, ngrams.head_rows), strict=True)
        return keys | {
            "ple_layer_ids": [ngrams.layer + 1],
            "ple_embed_dim": ngrams._width,
            "ple_conv_kernel_size": ngrams.taps,
            "ngram_size": len(ngrams.multipliers),
            "heads_per_ngram": ngrams._heads_per_length,
            "ngram_vocab_size_base": ngrams.head_rows[0],
            "make_ngram_vocab_size_divisible_by": ngrams._rows,  # so that the table has just these rows
            "split_ngram_parts": 1,
            **{_constant_key(ngrams.layer, name): list(values) for name, values in constants},
        }

    def assumed(self, config: ModelConfig) -> Fields:
        return {"dense_layers": (), "delta": config.delta}


class _InGguf(Keys):
    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        ratios = settings.get_list("attention.compress_ratios", int)
        attending = {ratio for layer, ratio in enumerate(ratios) if layer not in fields["delta"].layers}
        if 0 in attending:
            raise settings.error(
                "attention.compress_ratios",
                "is 0 in a layer of attention, so the file has lost its sparse attention. llama.cpp's converter does "
                "that when transformers has renamed the layers; convert the model with moejax instead",
            )
        if len(attending) > 1:
            raise settings.error("attention.compress_ratios", "must be the same in every layer of attention")
        count, rank = (settings.get(f"hyper_connection.{key}", int) for key in ("count", "low_rank"))
        return {
            "delta": replace(fields["delta"], gate="sigmoid"),
            "streams": HyperConnections(count=count, rank=rank),
            "indexer": Indexer(
                head_count=settings.get("attention.indexer.head_count", int),
                head_size=settings.get("attention.indexer.key_length", int),
                budget=settings.get("attention.indexer.top_k", int),
                block_size=next(iter(attending), 1),
            ),
            "ngrams": self._ngrams(settings),
        }

    def _ngrams(self, settings: Settings) -> NGrams | None:
        if (layer := _only_layer(settings, "ple.layers")) is None:
            return None
        ngrams = NGrams(
            layer=layer,
            multipliers=settings.get_list("ple.layer_multipliers", int),
            head_rows=settings.get_list("ple.head_vocab_sizes", int),
            row_size=settings.get("embedding_length_per_layer_input", int),
            end_id=settings.get("ple.eos_token_id", int),
            taps=settings.get("ple.conv_kernel", int),
        )
        sizes = {"ple.ngram_size": [len(ngrams.multipliers)], "ple.heads_per_ngram": [ngrams._heads_per_length]}
        require_fixed(settings, sizes)
        return _require_offsets(settings, "ple.head_offsets", ngrams)

    def write(self, config: ModelConfig) -> dict[str, Any]:
        assert config.streams
        assert config.indexer
        ngrams, size = config.ngrams, config.indexer.block_size
        return {
            "hyper_connection.count": config.streams.count,
            "hyper_connection.low_rank": config.streams.rank,
            "attention.indexer.head_count": config.indexer.head_count,
            "attention.indexer.key_length": config.indexer.head_size,
            "attention.indexer.top_k": config.indexer.budget,
            "attention.compress_ratios": [size * (n not in config.recurrent_layers) for n in range(config.layer_count)],
            "embedding_length_per_layer_input": ngrams and ngrams.row_size,
            "ple.layers": ngrams and [ngrams.layer],
            "ple.ngram_size": ngrams and len(ngrams.multipliers),
            "ple.heads_per_ngram": ngrams and ngrams._heads_per_length,
            "ple.conv_kernel": ngrams and ngrams.taps,
            "ple.eos_token_id": ngrams and ngrams.end_id,
            "ple.layer_multipliers": ngrams and np.array(ngrams.multipliers, np.uint64),
            "ple.head_offsets": ngrams and np.array(ngrams._offsets, np.uint64),
            "ple.head_vocab_sizes": ngrams and np.array(ngrams.head_rows, np.uint64),
        }

    def assumed(self, config: ModelConfig) -> Fields:
        assert config.delta
        return {"delta": replace(config.delta, value_size=config.delta.key_size, gate="sigmoid")}


QWEN4 = replace(
    QWEN35_MOE,
    name="qwen4exp",
    model=Qwen4Model,
    model_types={
        "qwen4_exp_text": "Qwen4ExpForCausalLM",
        "qwen4_exp": "Qwen4ExpForConditionalGeneration",
        "qwen4_moe_text": "Qwen4MoeForCausalLM",
        "qwen4_moe": "Qwen4MoeForConditionalGeneration",
    },
    defaults={**QWEN35_MOE.defaults, "partial_rotary_factor": 1.0},
    _quirks=replace(
        QWEN35_MOE._quirks,
        always_renormalises=False,
        needs=("delta", "streams", "indexer"),
        allows=("ngrams",),
        in_json=_InJson(),
        in_gguf=_InGguf(),
        constants=_CONSTANTS,
    ),
)

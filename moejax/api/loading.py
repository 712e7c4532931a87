"""Making a `LanguageModel`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Int

from moejax.api.adapters import with_adapter_from
from moejax.api.assembly import Site
from moejax.api.language_model import LanguageModel
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.live import with_adapter
from moejax.checkpoints.mmproj.search import given_mmproj
from moejax.checkpoints.sources import approve_any
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.compress.on_load import outline_after_packing, read_weight
from moejax.errors import MoejaxError, require_integer, require_kind
from moejax.kernels.dispatch import FUSED_MAX_WIDTH
from moejax.media.encoders import Encoders
from moejax.model import ModelConfig
from moejax.model.outline import Outline
from moejax.model.weights import random_weight, weight_shapes
from moejax.paths import local_path
from moejax.text import Tokenizer


def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantize: str | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: Mapping[str, int] | None = None,
    placement: Int[ArrayLike, "*layers experts"] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    allow_mismatch: bool = False,
    mmproj: str | os.PathLike[str] | None = None,
    context: int | None = None,
    experts_per_token: int | None = None,
    fused: bool = True,
    fused_max_width: int = FUSED_MAX_WIDTH,
) -> LanguageModel:
    """Loads a GGUF file, a Hugging Face or saved folder, a hub id, "repo:Q4_K_M", or an alias such as "30b".

    Args:
        revision: a branch, tag or commit of a repository on the hub, as "repo@revision" also gives.
        quantize: a preset that needs no imatrix, such as "Q8_0" or "Q4_K_M", packs a float checkpoint as it loads.
        dtype: of activations; float32 on a CPU and bfloat16 on an accelerator unless given.
        backend: "auto", "reference", "cpu", "gpu" or "tpu". One asked for by name never falls back.
        mesh: the sizes of its axes, such as {"data": 1, "expert": 4}. Unless given, the model is on one device.
        placement: each expert's device on the `expert` axis, as from `balance_experts`; for all sparse layers or each.
        adapter: a LoRA, as llama.cpp's GGUF file or as PEFT's folder.
        allow_mismatch: use an adapter that was made for another model.
        mmproj: llama.cpp's file of encoders, in place of those that are in the checkpoint or beside it.
        experts_per_token: as `route` sets it, but checked before the weights are read.
        context: the limit on prompt plus reply. Unless given, it is the model's.
        fused: run each feed-forward layer as one operation, where it is no wider than `fused_max_width`.
    """
    site = Site.choose(backend, mesh, dtype, fused=fused, fused_max_width=fused_max_width)
    approve = approve_any if quantize else site.require_room_for_download
    checkpoint = open_checkpoint(source, approve, revision)
    if context is not None:
        require_integer("for this model, the context", context, 1, checkpoint.config.max_positions)
    if experts_per_token is not None:
        checkpoint.config._check_experts_per_token(experts_per_token)
    if mmproj is not None:
        checkpoint = replace(checkpoint, encoders=given_mmproj(local_path(mmproj), checkpoint))
    if adapter is not None:
        checkpoint = with_adapter_from(local_path(adapter), checkpoint, allow_mismatch)
    outline = outline_after_packing(checkpoint, quantize)
    model = site.assemble(outline, partial(read_weight, checkpoint, outline), str(checkpoint.path), placement, context)
    load_tokenizer = cache(checkpoint.load_tokenizer) if checkpoint.load_tokenizer else None
    lm = LanguageModel(
        with_adapter(model, checkpoint.adapter),
        context=context and int(context),
        _load_tokenizer=load_tokenizer,
        _end_ids=checkpoint.end_ids,
        _sampling=checkpoint.sampling,
        _draft=checkpoint.draft,
        _metadata=checkpoint.metadata,
        _files=frozenset(checkpoint.files),
        _encoders=Encoders(checkpoint.encoders, load_tokenizer, model.setup),
    )
    return lm.route(experts_per_token)


def _tokenizer(source: Tokenizer | str | os.PathLike[str]) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if source == "bytes":
        return byte_tokenizer()
    if not (load_tokenizer := open_checkpoint(source).load_tokenizer):
        raise MoejaxError(f"{source} has no tokenizer")
    return load_tokenizer()


def init(
    config: ModelConfig,
    seed: int = 0,
    *,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: Mapping[str, int] | None = None,
) -> LanguageModel:
    """A model with random float32 weights, the same on any mesh.

    Args:
        tokenizer: another model's; a checkpoint to take it from; or "bytes", with 259 tokens.
    """
    require_kind("the config", config, ModelConfig)
    chosen = None if tokenizer is None else _tokenizer(tokenizer)
    if chosen and chosen.size > config.vocabulary_size:
        raise MoejaxError(
            f"the tokenizer has {chosen.size:,} tokens, and the vocabulary only {config.vocabulary_size:,}"
        )
    require_integer("seed", seed, 0, 2**64 - 1)
    shapes = weight_shapes(config)
    outline, site = Outline(config, dict.fromkeys(shapes, "F32")), Site.choose(backend, mesh, dtype)
    model = site.assemble(outline, partial(random_weight, seed, shapes), "a float32 model of this config")
    return LanguageModel(model, _load_tokenizer=(lambda: chosen) if chosen else None)

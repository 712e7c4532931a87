"""A model from GGUF metadata."""

import json
import math
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.config_table import config_from_table
from moejax.checkpoints.draft.file import draft_of, read_draft
from moejax.checkpoints.draft.head import PUBLISHED, DraftHead
from moejax.checkpoints.generation import OWN_GENERATION, generation_in_gguf, read_generation
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.keys import judge_the_rest
from moejax.checkpoints.gguf.names import (
    END_KEYS,
    ONLY_FOR_US,
    OWN_DRAFT,
    OWN_END_IDS,
    OWN_SETTINGS,
    OWN_VERSION,
    tensor_name,
)
from moejax.checkpoints.gguf.vocabulary import tokenizer_from_gguf
from moejax.checkpoints.gguf.weights import gguf_weights
from moejax.checkpoints.settings import Settings, parse_json
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.unread_keys import require_fixed
from moejax.errors import CheckpointError
from moejax.kernels import RouterConfig
from moejax.models.family import Family, built_in_families
from moejax.nn.config import MAX_LAYERS, DeltaNet, ModelConfig, Yarn


def _router(model: Settings, biased: bool) -> RouterConfig:
    """By the keys that DeepSeek's files use."""
    return RouterConfig(
        scoring=model.look_up("expert_gating_func", {0: "softmax", 1: "softmax", 2: "sigmoid", 4: "sqrt_softplus"}, 0),
        renormalise=model.get("expert_weights_norm", bool, True),
        biased=biased,
        scale=model.get("expert_weights_scale", float, 0) or 1.0,
        groups=model.get("expert_group_count", int, 0) or 1,
        groups_per_token=model.get("expert_group_used_count", int, 0) or 1,
    )


def _yarn(model: Settings) -> Yarn | None:
    factor = model.get("rope.scaling.factor", float, 1) or 1
    # To llama.cpp, a factor without a type means linear scaling.
    if model.choice("rope.scaling.type", ["none", "yarn"], "none" if factor == 1 else "linear") == "none":
        require_fixed(model, {"rope.scaling.attn_factor": [1]})
        return None
    require_fixed(model, {"rope.scaling.yarn_ext_factor": [1, -1]})
    yarn = Yarn(
        factor,
        model.get("rope.scaling.original_context_length", int, 0) or model.get("context_length", int),
        model.get("rope.scaling.yarn_beta_fast", float, Yarn.beta_fast),
        model.get("rope.scaling.yarn_beta_slow", float, Yarn.beta_slow),
        model.get("rope.scaling.yarn_attn_factor", float, None),
    )
    extra = model.get("rope.scaling.attn_factor", float, 1)
    return yarn if extra == 1 else replace(yarn, attention_factor=extra * yarn._amplitude)


def _layer_count(model: Settings) -> int:
    blocks, drafts = model.get("block_count", int), model.get("nextn_predict_layers", int, 0)
    if drafts and not 0 < drafts < blocks:
        raise model.error("nextn_predict_layers", f"is {drafts}, of {blocks} blocks")
    return int(blocks - drafts)


def _delta(model: Settings, pool: TensorPool) -> DeltaNet:
    """The tensors say which layers are recurrent, since the keys that should may be absent or wrong."""
    layers, heads = range(min(_layer_count(model), MAX_LAYERS)), model.get("ssm.time_step_rank", int)
    return DeltaNet(
        layers=tuple(n for n in layers if any(tensor_name(n, role) in pool for role in ("delta_rate", "delta_output"))),
        key_head_count=model.get("ssm.group_count", int),
        value_head_count=heads,
        key_size=model.get("ssm.state_size", int),
        value_size=model.get("ssm.inner_size", int) // max(1, heads),
        taps=model.get("ssm.conv_kernel", int),
    )


def _experts(model: Settings, family: Family, pool: TensorPool) -> dict[str, Any]:
    layers = range(min(_layer_count(model), MAX_LAYERS))
    used = model.get("expert_used_count", int)
    keys = family._quirks.gguf_keys or {}
    width = model.get(keys["expert_width"], int, 0) or model.get("feed_forward_length", int) // max(1, used)
    # A layer that has lost its router but kept its experts is damaged, not dense.
    sparse = [tensor_name(layer, "router") in pool or tensor_name(layer, "down", True) in pool for layer in layers]
    return {
        "expert_count": model.get("expert_count", int),
        "experts_per_token": used,
        "expert_width": width,
        "shared_width": model.get(keys["shared_width"], int, 0) if "shared_width" in keys else 0,
        "router": _router(model, any(tensor_name(layer, "router_bias") in pool for layer in layers)),
        "dense_layers": tuple(layer for layer in layers if not sparse[layer]),
    }


def _multipliers(model: Settings, family: Family) -> dict[str, Any]:
    """To llama.cpp, a scale that is absent or 0 is off."""
    keys = {name: key for name, key in (family._quirks.gguf_keys or {}).items() if not name.endswith("width")}
    found = {name: model.get(key, float, 0) or getattr(ModelConfig, name) for name, key in keys.items()}
    return found | ({"logit_divisor": model.get(keys["logit_divisor"], float)} if "logit_divisor" in keys else {})


def _config(model: Settings, family: Family, pool: TensorPool) -> ModelConfig:
    hidden, heads = model.get("embedding_length", int), model.get("attention.head_count", int)
    head_size = model.get("attention.key_length", int, hidden // max(1, heads))
    turned = model.get("rope.dimension_count", int, head_size)
    for key in (
        ["attention.value_length"] if family._quirks.hybrid else ["attention.value_length", "rope.dimension_count"]
    ):
        if model.get(key, int, head_size) != head_size:
            raise model.error(key, f"must equal the head size, {head_size}")
    return ModelConfig(
        family=family.name,
        vocabulary_size=math.prod(pool.take(tensor_name(None, "embedding")).shape[:1]),
        hidden_size=hidden,
        layer_count=_layer_count(model),
        head_count=heads,
        key_head_count=max(model.get_list("attention.head_count_kv", int, [heads]), default=0),
        head_size=head_size,
        max_positions=model.get("context_length", int),
        dense_width=model.get("feed_forward_length", int, 0),
        qk_norm=family.qk_norm,
        tied_embeddings=tensor_name(None, "head") not in pool,
        norm_epsilon=model.get("attention.layer_norm_rms_epsilon", float),
        rope_theta=model.get("rope.freq_base", float, 10000.0),
        rotary_size=None if turned == head_size else turned,
        delta=_delta(model, pool) if family._quirks.hybrid else None,
        yarn=_yarn(model),
        rope_sections=tuple(model.get_list("rope.dimension_sections", int)[:3]) if family._quirks.multimodal else (),
        **(_experts(model, family, pool) if family._has_experts else {}),
        **_multipliers(model, family),
    )


def _with_own_settings(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Those that llama.cpp has no key for, or ignores in this family."""
    if not (text := settings.get(OWN_SETTINGS, str, "")):
        return config
    merged = {**asdict(config), **parse_json(settings.path, text).values}
    return config_from_table(parse_json(settings.path, json.dumps(merged)))  # which turns tuples into lists


def _by_part(model: Settings, family: Family, stored: list[RawTensor]) -> tuple[list[RawTensor], list[RawTensor]]:
    """The decoder's tensors, and the draft head's. Ollama's files also hold a vision encoder, which is neither."""
    first = _layer_count(model)
    blocks = range(first, min(model.get("block_count", int), first + MAX_LAYERS))
    of_the_head, of_ollama = (PUBLISHED, *(f"blk.{layer}." for layer in blocks)), ("v.",) * family._quirks.hybrid
    draft = [tensor for tensor in stored if tensor.name.startswith(of_the_head)]
    decoder = [tensor for tensor in stored if not tensor.name.startswith(of_the_head + of_ollama)]
    if draft and not any(tensor.name.startswith("blk.") for tensor in decoder):
        raise CheckpointError(f"{model.path} holds only a draft head; give the model's own file")
    return decoder, draft


def _draft_beside(settings: Settings) -> DraftHead | None:
    """A model may have been passed on without it."""
    path = settings.path.parent / Path(settings.get(OWN_DRAFT, str, "")).name
    return read_draft(path) if os.path.isfile(path) else None


def _heads_are_in_our_order(model: Settings, family: Family) -> bool:
    if family._quirks.alternates_heads:
        return model.get("ssm.v_head_reordered", bool, True)
    model.choice("ssm.v_head_reordered", [False], False)
    return True


def _family(settings: Settings) -> Family:
    families = {family.name: family for family in built_in_families()}
    name = settings.get("general.architecture", str).removeprefix(ONLY_FOR_US)
    return families.get(name) or settings.look_up("general.architecture", families)


def open_gguf(path: Path) -> Checkpoint:
    settings, stored = read_gguf(path)
    settings.require_version(1, OWN_VERSION, default=1)
    if (kind := settings.get("general.type", str, "model")) in ("adapter", "imatrix", "mmproj"):
        raise settings.error("general.type", f"is {kind!r}, so this is not a model; pass it with --{kind}")
    family = _family(settings)
    model = settings.under(f"{family.name}.")
    of_the_decoder, of_the_head = _by_part(model, family, stored)
    pool = TensorPool(path, of_the_decoder)
    with settings.blamed():
        config = _with_own_settings(_config(model, family, pool), settings)
    heads_in_our_order = _heads_are_in_our_order(model, family)
    judge_the_rest(settings, family)
    tensors = gguf_weights(config, pool, heads_in_our_order)
    vocabulary = settings.under("tokenizer.ggml.")
    end_ids = [id_ for name in (*END_KEYS, "eos_token_ids") for id_ in vocabulary.get_list(name, int, [])]
    end_ids += settings.get_list(OWN_END_IDS, int, [])
    load_tokenizer = partial(tokenizer_from_gguf, settings) if vocabulary.get("tokens", list, []) else None
    sampling, rest = read_generation(generation_in_gguf(settings), config.max_positions)
    metadata = {key: entry for key, entry in settings.typed.items() if key != OWN_GENERATION} | rest
    draft = draft_of(of_the_head, config.layer_count) or _draft_beside(settings)
    return Checkpoint(
        path, config, tensors, frozenset(end_ids), load_tokenizer, metadata, sampling=sampling, draft=draft
    )

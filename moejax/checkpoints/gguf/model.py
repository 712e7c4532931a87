"""A model from a GGUF file: its config, and its weights in any of their layouts."""

import json
import math
import os
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys

from moejax.checkpoints.checkpoint import Checkpoint, config_from_table
from moejax.checkpoints.draft.files import draft_of, read_draft
from moejax.checkpoints.draft.head import PUBLISHED, DraftHead
from moejax.checkpoints.generation import OWN_GENERATION, generation_in_gguf, read_generation
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.names import (
    END_KEYS,
    ONLY_FOR_US,
    OWN_DRAFT,
    OWN_END_IDS,
    OWN_SETTINGS,
    OWN_VERSION,
    label_of,
    latent_part_names,
    tensor_name,
)
from moejax.checkpoints.gguf.vocabulary import tokenizer_from_gguf
from moejax.checkpoints.tensors.published import Order, head_order, rows_when_joined
from moejax.checkpoints.tensors.regrouped import joined_latent_parts
from moejax.checkpoints.tensors.stored import (
    RawTensor,
    StoredTensor,
    TensorPool,
    take_activation_scales,
    warn_of_activations,
)
from moejax.checkpoints.tensors.table import gguf_table
from moejax.checkpoints.tensors.validation import MERGED, Found, Merged, validated_weights
from moejax.checkpoints.tensors.views import Mapped, Reordered
from moejax.errors import CheckpointError
from moejax.kernels import RouterConfig
from moejax.models.family import Family, built_in_families, family_of
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import MAX_LAYERS, DeltaNet, Yarn
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import TABLE, Shape, WeightName
from moejax.settings import Settings, judge_unread, parse_json, require_fixed

# The keys of a GGUF model that no field of ours holds: those that may have only one value, and the harmless.

OF_ANY_FILE = ("general.*", "split.*", "quantize.*", "training.*", "mradermacher.*", "unsloth*")
# A tensor would be missing, spare or misshapen if one of these mattered and were wrong.
_CONFIRMED_BY_TENSORS = (
    "vocab_size", "*feed_forward_length", "expert_count", "expert_used_count", "expert_shared_count",
    "leading_dense_block_count", "full_attention_interval", "attention.recurrent_layers",
)  # fmt: skip
_OF_THE_ENCODERS = ("n_deepstack_layers", "vision.*", "*_token_id")
# These may stay in a file when YaRN is off.
_OF_YARN = ("original_context_length", "finetuned", "yarn_*_factor", "yarn_beta_*", "yarn_truncate")
# llama.cpp's converter copies zeros from a config into these, and llama.cpp takes them to mean that a feature is off.
_OF_LLAMA_CPP = tuple(
    key.removeprefix("{arch}.")
    for group in (Keys.LLM, Keys.Attention, Keys.Rope, Keys.SSM)
    for key in vars(group).values()
    if isinstance(key, str) and key.startswith("{arch}.")
)


def judge_the_rest(settings: Settings, family: Family) -> None:
    """Checks the remaining keys, after the config is built. The tokenizer's are checked when it is loaded."""
    model = settings.under(f"{family.name}.")
    sections = model.get_list("rope.dimension_sections", int, [])
    if any(sections[3:]):
        raise model.error("rope.dimension_sections", f"is {sections!r:.60}, and moejax has only three axes")
    fixed: dict[str, list[Any]] = {
        "attention.causal": [True],
        "attention.layer_norm_epsilon": [model.take("attention.layer_norm_rms_epsilon")],
        "pooling_type": [0],
        "use_qk_norm": [family.qk_norm],
        "rope.scale_linear": [0, 1],
        # Ollama's spellings.
        "rope.mrope_interleaved": [True],
        "rope.mrope_section": [sections, sections[:3]],
        "mrope_sections": [sections, sections[:3]],
        "norm_top_k_prob": [model.get("expert_weights_norm", bool, True)],
    }
    if "logit_divisor" in family.config_keys:
        fixed["rope.scaling.finetuned"] = [True]  # for Granite, llama.cpp takes false to mean no RoPE
    else:
        fixed |= {key: [0, 1] for key in ("logit_scale", "embedding_scale", "residual_scale")}
    require_fixed(model, fixed)
    harmless = [*_CONFIRMED_BY_TENSORS, *_OF_THE_ENCODERS, *(f"rope.scaling.{key}" for key in _OF_YARN)]
    judge_unread(model, harmless, strict=["*"], off_at_zero=_OF_LLAMA_CPP)
    # No program reads the keys of another architecture than the file's.
    architectures = [f"{each.name}.*" for each in built_in_families()]
    judge_unread(settings, [*OF_ANY_FILE, *architectures, "tokenizer.*", "moejax.*"])


# Finding a model's weights among the tensors of a GGUF file, in any of their layouts.


def interleaved_order(family: Family, role: str, rows: int, head_size: int) -> Order | None:
    """Returns where each row lies in the file, or None if in order. Queries and keys move if RoPE pairs neighbours."""
    if not family._quirks.gguf_interleaves_rope or role not in ("query", "key"):
        return None
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()


def _take(pool: TensorPool, name: str) -> RawTensor:
    """Takes a tensor, together with the scale for each matrix that NVFP4 conversions add."""
    tensor, stem = pool.take(name), name.removesuffix("weight")
    if tensor.type_name not in FLOAT_TYPES and f"{stem}scale" in pool:
        return replace(tensor, extras={"multipliers": pool.take_multipliers(f"{stem}scale", tensor.shape)})
    return tensor


def _find(config: ModelConfig, pool: TensorPool, layer: int | None, role: str, shape: Shape) -> Found:
    for merged, roles in MERGED.items():
        if role in roles and (name := tensor_name(layer, merged, stacked=len(shape) == 3)) in pool:
            rows = rows_when_joined(config.delta, role) if config.delta and merged == "delta_joined" else None
            return Merged(_take(pool, name), roles, rows)
    name = label_of(config, (layer, role), shape)
    if role == TABLE:
        return gguf_table(pool, name, shape)
    if role == "latent_up" and (name not in pool or latent_part_names(layer)[0] in pool):
        if name in pool:  # some converters write both forms
            pool.take(name)
        return joined_latent_parts(config, *(_take(pool, part) for part in latent_part_names(layer)))
    if role == "delta_step_bias" and name.removesuffix(".bias") in pool:  # as Ollama has it
        name = name.removesuffix(".bias")
    tensor = _take(pool, name)
    return replace(tensor, shape=shape) if (1, *tensor.shape) == shape else tensor


def _decaying(tensor: StoredTensor, rates: np.ndarray) -> np.ndarray:
    if not (rates <= 0).all():
        raise tensor.error("must be negative, as -exp(A_log) is")
    return rates


def gguf_weights(config: ModelConfig, pool: TensorPool, heads_in_our_order: bool) -> dict[WeightName, StoredTensor]:
    tensors = validated_weights(config, partial(_find, config, pool))
    unused = take_activation_scales(pool)
    pool.require_all_taken()
    warn_of_activations(pool.origin, unused)
    for (layer, role), tensor in tensors.items():
        if role == "delta_rate":
            tensors[layer, role] = tensor = Mapped.of(tensor, partial(_decaying, tensor))
        if (order := interleaved_order(family_of(config), role, tensor.shape[0], config.head_size)) is not None:
            tensors[layer, role] = Reordered.of(tensor, order)
        elif not heads_in_our_order:
            tensors[layer, role] = head_order(config, role).of_tensor(tensor)
    return tensors


# A model from GGUF metadata.


def _router(model: Settings, biased: bool) -> RouterConfig:
    """Reads the router's settings, from the keys that DeepSeek's files use."""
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
        model.get("rope.scaling.yarn_truncate", bool, True),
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
    rotary_keys = [] if family._quirks.hybrid else ["rope.dimension_count"]  # a hybrid may rotate only part of a head
    for key in ("attention.value_length", *rotary_keys):
        if key not in family._quirks.in_gguf.judged and model.get(key, int, head_size) != head_size:
            raise model.error(key, f"must equal the head size, {head_size}")
    fields = dict(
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
    own = family._quirks.in_gguf.read(model, fields, lambda layer, role: tensor_name(layer, role) in pool)
    return ModelConfig(**fields | own)


def _with_own_settings(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Applies the settings that llama.cpp has no key for, or ignores in this family."""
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
    """Opens the head in its own file, if that is there. The model may have been passed on without it."""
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

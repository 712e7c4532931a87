"""A checkpoint as GGUF wants it: the inverse of `model`."""

import json
import warnings
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValue

from moejax.checkpoints.checkpoint import Checkpoint, config_as_table
from moejax.checkpoints.encoder_files import StoredEncoders
from moejax.checkpoints.generation import GGUF_SAMPLING, generation_as_gguf
from moejax.checkpoints.gguf.model import interleaved_order
from moejax.checkpoints.gguf.names import (
    END_KEYS,
    ONLY_FOR_US,
    OWN_END_IDS,
    OWN_SETTINGS,
    OWN_TOKENIZER,
    OWN_VERSION,
    family_in_gguf,
)
from moejax.checkpoints.gguf.vocabulary import tokenizer_as_gguf
from moejax.checkpoints.gguf.writer import typed
from moejax.checkpoints.mmproj import deepstack_in_llama_cpp
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Reordered
from moejax.errors import CheckpointError
from moejax.kernels import RouterConfig
from moejax.models.family import Family, built_in_families
from moejax.models.files import differing_fields
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import DeltaNet, Yarn
from moejax.roles import WeightName

_OF_THE_OLD_FILE = ("split.", "quantize.", "moejax.", "general.alignment", "general.architecture", "general.file_type")
_OF_THE_OLD_TENSORS = (
    "rope.dimension_count",
    "nextn_",
    "ssm.",
    "attention.recurrent_",
    "expert_shared_",
    "vision.",
    "mrope_sections",
    "rope.mrope_section",
    "norm_top_k_prob",
)


def _hybrid_keys(config: ModelConfig, delta: DeltaNet, draft_layers: int) -> dict[str, Any]:
    recurrent = [layer in delta.layers for layer in range(config.layer_count)]
    interval = [*recurrent, False].index(False) + 1
    regular = recurrent == [(layer + 1) % interval > 0 for layer in range(config.layer_count)]
    return {
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_size,
        "ssm.group_count": delta.key_head_count,
        "ssm.time_step_rank": delta.value_head_count,
        "ssm.inner_size": delta._value_width,
        "rope.dimension_count": config._rotary_size,
        "full_attention_interval": interval,
        "attention.recurrent_layers": None if regular else recurrent + [False] * draft_layers,
    }


def _standard_keys(config: ModelConfig, family: Family, draft_layers: int) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": config.layer_count + draft_layers,
        "nextn_predict_layers": draft_layers or None,
        "context_length": config.max_positions,
        "embedding_length": config.hidden_size,
        "vocab_size": config.vocabulary_size,
        "feed_forward_length": config.dense_width,
        "attention.head_count": config.head_count,
        "attention.head_count_kv": config.key_head_count,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": float(config.norm_epsilon),
        "rope.freq_base": float(config.rope_theta),
    }
    if family._has_experts:
        keys["expert_count"], keys["expert_used_count"] = config.expert_count, config.experts_per_token
        keys["expert_feed_forward_length"] = config.expert_width
    for name, key in (family._quirks.gguf_keys or {}).items():
        value = getattr(config, name) or None
        keys[key] = value if value is None or name.endswith("width") else float(value)
    if family._quirks.multimodal:
        every_pair = [len(range(axis, config._rotary_size // 2, 3)) for axis in range(3)]
        keys["rope.dimension_sections"] = [*(config.rope_sections or every_pair), 0]
    if config.delta:
        keys |= _hybrid_keys(config, config.delta, draft_layers)
    if yarn := config.yarn:
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", float(yarn.factor)
        keys["rope.scaling.original_context_length"] = yarn.original_positions
        keys["rope.scaling.attn_factor"] = yarn._amplitude / replace(yarn, attention_factor=None)._amplitude
    keys |= family._quirks.in_gguf.write(config)
    if config.indexer:  # a draft head's blocks attend too
        keys["attention.compress_ratios"] += [config.indexer.block_size] * draft_layers
    return {f"{family.name}.{key}": value for key, value in keys.items()}


def _beyond_llama_cpp(config: ModelConfig, family: Family) -> dict[str, Any]:
    assumed: dict[str, Any] = {"qk_norm": family.qk_norm}
    if family._has_experts:
        assumed |= {"router": RouterConfig(), "dense_layers": ()}
    scales = {"attention_scale": None, "embedding_scale": 1, "residual_scale": 1, "logit_divisor": 1}
    assumed |= {name: value for name, value in scales.items() if name not in family.config_keys}
    if not family._quirks.multimodal:
        assumed["rope_sections"] = ()
    if config.delta:
        assumed["delta"] = replace(config.delta, value_size=config.delta.key_size, gate="silu")
    else:
        assumed |= {"rotary_size": None} | ({} if "shared_width" in family.config_keys else {"shared_width": 0})
    if config.yarn:
        assumed["yarn"] = replace(config.yarn, beta_fast=Yarn.beta_fast, beta_slow=Yarn.beta_slow, truncate=True)
    assumed |= family._quirks.in_gguf.assumed(config)
    return {name: config_as_table(config).get(name) for name in differing_fields(config, assumed)}


def _tokenizer_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    keys: dict[str, Any] = {"tokenizer.ggml.model": "none"}
    if checkpoint.load_tokenizer:
        keys = tokenizer_as_gguf(checkpoint.load_tokenizer(), checkpoint.config)
    named = keys.get("tokenizer.ggml.eos_token_id")
    ends = sorted(checkpoint.end_ids) if named is None else [named, *sorted(checkpoint.end_ids - {named})]
    ends = [id_ for id_ in ends if id_ in range(checkpoint.config.vocabulary_size)]
    return keys | {f"tokenizer.ggml.{key}": id_ for key, id_ in zip(END_KEYS, ends, strict=False)}


def _still_true(checkpoint: Checkpoint, family: Family) -> dict[str, GGUFValue]:
    """Returns those keys of the old file that `replace` cannot have outdated."""
    old, tokens = checkpoint.metadata, checkpoint.metadata.get("tokenizer.ggml.tokens")
    stale = [*_OF_THE_OLD_FILE, GGUF_SAMPLING, *(f"{family.name}.{key}" for key in _OF_THE_OLD_TENSORS)]
    stale += [f"{family.name}.{key}" for key in family._quirks.in_gguf.write(checkpoint.config)]
    stale.append(f"{family.name}.rope.scaling.yarn_attn_factor")  # the new attn_factor includes it
    stale += [f"{other.name}." for other in built_in_families() if other.name != family.name]
    carried = {key: entry for key, entry in old.items() if not key.startswith(tuple(stale)) or key == OWN_TOKENIZER}
    if tokens and len(tokens.value) != checkpoint.config.vocabulary_size:
        return {key: entry for key, entry in carried.items() if not key.startswith(("tokenizer.", OWN_TOKENIZER))}
    return carried


def gguf_metadata(checkpoint: Checkpoint, draft_layers: int = 0) -> dict[str, GGUFValue]:
    """`draft_layers` are the blocks of a draft head that the file is to hold."""
    config, family = checkpoint.config, family_in_gguf(checkpoint.config)
    if config.expert_counts:
        raise CheckpointError(
            f"GGUF needs as many experts in every layer, and this model has {min(config.expert_counts)} to "
            f"{config.expert_count}; save it to a folder, with Orbax"
        )
    carried = _still_true(checkpoint, family)
    keys = _standard_keys(config, family, draft_layers) | (
        {} if "tokenizer.ggml.model" in carried else _tokenizer_keys(checkpoint)
    )
    keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    if len(checkpoint.end_ids) >= len(END_KEYS):
        keys |= {OWN_VERSION: 1, OWN_END_IDS: sorted(id_ for id_ in checkpoint.end_ids if id_ in range(2**31))}
    architecture = family.name
    if own := _beyond_llama_cpp(config, family):
        if barring := [name for name in own if name != "rope_sections"]:  # which no text depends on
            architecture = ONLY_FOR_US + architecture
            message = f"llama.cpp cannot express this model's {' and '.join(barring)}: only moejax will open the file"
            warnings.warn(message, stacklevel=2)
        own["dense_width"] = config.dense_width
        keys |= {OWN_VERSION: 1, OWN_SETTINGS: json.dumps(own, default=lambda number: number.item())}
    general = typed({"general.architecture": architecture, "general.type": "model"})
    return general | carried | generation_as_gguf(checkpoint.sampling, checkpoint.metadata) | typed(keys)


def keys_for_decoder(checkpoint: Checkpoint, encoders: StoredEncoders | None) -> dict[str, Any]:
    """What llama.cpp's decoder must know of the encoders."""
    family = family_in_gguf(checkpoint.config)
    if not encoders or not family._quirks.multimodal or family._quirks.hybrid:
        return {}
    return {f"{family.name}.n_deepstack_layers": len(deepstack_in_llama_cpp(encoders))}


def in_gguf_order(config: ModelConfig, name: WeightName, tensor: StoredTensor) -> StoredTensor:
    order = interleaved_order(family_in_gguf(config), name[1], tensor.shape[0], config.head_size)
    return tensor if order is None else Reordered.of(tensor, np.argsort(order))

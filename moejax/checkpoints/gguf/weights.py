"""Finding a model's weights among the tensors of a GGUF file, in any of their layouts."""

from dataclasses import replace
from functools import partial

import numpy as np

from moejax.checkpoints.gguf.names import label_of, tensor_name
from moejax.checkpoints.tensors.activation_scales import take_activation_scales, warn_of_activations
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.published import Order, head_order, rows_when_joined
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.validation import MERGED, Found, Merged, validated_weights
from moejax.checkpoints.tensors.views import Mapped, Reordered
from moejax.models.family import Family, family_of
from moejax.nn.config import ModelConfig
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import Shape, WeightName


def interleaved_order(family: Family, role: str, rows: int, head_size: int) -> Order | None:
    """Where each row lies in the file, if they move: a query's and a key's do where RoPE pairs neighbours."""
    if not family._quirks.gguf_interleaves_rope or role not in ("query", "key"):
        return None
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()


def _take(pool: TensorPool, name: str) -> RawTensor:
    """With the scale for each matrix that NVFP4 conversions add."""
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

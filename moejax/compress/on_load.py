"""Reading a checkpoint's weights into host memory, packing them if asked."""

from dataclasses import replace
from typing import Any

import numpy as np

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.live import in_memory
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.compress.queue import Job, run_queue
from moejax.compress.recipe import make_recipe
from moejax.models.family import Outline
from moejax.parallel import Shard
from moejax.quant import FORMATS, PackedWeight, Weight, dequantize
from moejax.quant.packed import FLOAT_TYPES, aligned_empty, stored_bytes
from moejax.roles import TABLE, WeightName


def outline_after_packing(checkpoint: Checkpoint, quantize: str | None) -> Outline:
    if quantize is None:
        return checkpoint.outline
    refusal = "only float checkpoints are packed as they load"
    base = replace(checkpoint, adapter={})  # an adapter stays apart
    base = replace(base, tensors={name: tensor for name, tensor in base.tensors.items() if name[1] != TABLE})
    return Outline(
        checkpoint.config, {**checkpoint.outline.types, **make_recipe(base, quantize, refusal=refusal).types}
    )


def outline_after_merging(checkpoint: Checkpoint, quantize: str | None) -> Outline:
    """Only the weights that the adapter changes get new types."""
    types = make_recipe(checkpoint, quantize or "F32").types
    return Outline(
        checkpoint.config, {**checkpoint.outline.types, **{name: types[name] for name in checkpoint.adapter}}
    )


def read_weight(checkpoint: Checkpoint, outline: Outline, name: WeightName, part: Shard | None) -> Weight:
    return read_as(checkpoint.tensors[name], outline.types[name], part)


def read_as(tensor: StoredTensor, type_name: str, part: Shard | None) -> Weight:
    if len(tensor.shape) == 1 or (type_name == "F32" and tensor.type_name != "F32"):
        weight = tensor.read(part)
        return np.asarray(dequantize(weight) if isinstance(weight, PackedWeight) else weight, np.float32)  # type: ignore[return-value]
    if type_name == tensor.type_name:
        return tensor.read(part)
    source = in_memory(tensor.name, tensor.read(part)) if part else tensor
    data: Any = aligned_empty((*source.shape[:-1], stored_bytes(type_name, source.shape[-1:])), np.uint8)

    def write(start: int, packed: np.ndarray) -> None:
        data.reshape(-1)[start : start + packed.size] = packed.reshape(-1)

    for _ in run_queue([Job(source, type_name, None, write)]):
        pass
    if type_name in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[type_name])
    return PackedWeight.from_bytes(data, FORMATS[type_name])

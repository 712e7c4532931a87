"""What LoRA adapters share, whether their files are llama.cpp's or PEFT's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.quant import LowRank, dequantize
from moejax.roles import WeightName

Adapter = Mapping[WeightName, LowRank]  # in host memory


def factor_values(tensor: StoredTensor, shape: tuple[int, ...]) -> Any:
    if tensor.shape != shape:
        pruned = len(shape) == 3 and tensor.shape[1:] == shape[1:]
        hint = "; it was made for another number of experts, as after pruning" if pruned else ""
        raise tensor.error(f"has shape {tensor.shape}, where this model needs {shape}{hint}")
    tensor.require_whole()
    if not np.isfinite(values := np.asarray(dequantize(tensor.read()))).all():
        raise tensor.error("has NaN or infinite values")
    return values

"""New LoRA adapters, which change nothing until they are trained."""

import math
import zlib
from typing import Any

import numpy as np

from moejax.checkpoints.named import factor_shapes, matching, named_tensors
from moejax.errors import require_integer, require_number
from moejax.model import Decoder
from moejax.model.weights import WeightName, is_matrix
from moejax.quant import AdaptedWeight, LowRank
from moejax.training.parameters import targeted
from moejax.training.settings import MAX_RANK, Training


def _low_rank(name: WeightName, shape: tuple[int, ...], rank: int, alpha: float, seed: int) -> LowRank:
    """Begun as PEFT's are."""
    shapes, rng = factor_shapes(shape, rank), np.random.default_rng([seed, zlib.crc32(repr(name).encode())])
    a: Any = (2 * rng.random(shapes["a"], np.float32) - 1) / math.sqrt(shape[-1])
    b: Any = np.zeros(shapes["b"], np.float32)
    return LowRank(a, b, alpha / rank)


def new_adapter(model: Decoder, settings: Training) -> dict[WeightName, LowRank]:
    """For the targets that have none.

    A router's is of full rank, with `b` fixed as the identity: all of it is trained, and still fits in an adapter.
    """
    if not (rank := settings.lora_rank):
        return {}
    weights, adapter = model.weights(), {}
    for name, shape in targeted(model.config, settings).items():
        if isinstance(weights[name], AdaptedWeight):
            continue
        if name[1] == "router":
            factors: Any = np.zeros(shape, np.float32), np.eye(shape[0], dtype=np.float32)
            adapter[name] = LowRank(factors[0], factors[1], 1.0)
        else:
            adapter[name] = _low_rank(name, shape, rank, settings.lora_alpha or 2 * rank, settings.seed)
    return adapter


def matched_adapter(model: Decoder, pattern: str, rank: int, alpha: float, seed: int) -> dict[WeightName, LowRank]:
    """For the matrices whose names match, and that have none."""
    require_integer("the rank", rank, 1, MAX_RANK)
    require_number("alpha", alpha, 1e-6, 1e6)
    require_integer("seed", seed, 0, 2**31 - 1)
    tensors = named_tensors(model)
    matrices = [label for label, tensor in tensors.items() if is_matrix(tensor.weight[1]) and not tensor.factor]
    bare = [tensors[label] for label in matching(pattern, matrices, "matrix") if f"{label}.lora_a" not in tensors]
    return {tensor.weight: _low_rank(tensor.weight, tensor.shape, rank, alpha, seed) for tensor in bare}

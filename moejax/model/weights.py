"""The names and shapes of a model's weights, known before any is read or allocated."""

import zlib
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float32

from moejax.model.config import ModelConfig
from moejax.parallel import Part

# A layer (None for the model's own weights) and a role.
WeightName = tuple[int | None, str]
SLOTS = "slots"  # the role of a layer's placement, which is no part of a checkpoint
_AXES = {
    "embedding": ("vocabulary_size", "hidden_size"),
    "norm": ("hidden_size",),
    "head": ("vocabulary_size", "hidden_size"),
    "mixer_norm": ("hidden_size",),
    "query": ("query_width", "hidden_size"),
    "key": ("key_width", "hidden_size"),
    "value": ("key_width", "hidden_size"),
    "output": ("hidden_size", "query_width"),
    "feed_forward_norm": ("hidden_size",),
    "query_norm": ("head_size",),
    "key_norm": ("head_size",),
    "router": ("expert_count", "hidden_size"),
    "router_bias": ("expert_count",),
    "gate": ("dense_width", "hidden_size"),
    "up": ("dense_width", "hidden_size"),
    "down": ("hidden_size", "dense_width"),
}
ROLES, OUTSIDE_LAYERS, FEED_FORWARD = tuple(_AXES), ("embedding", "norm", "head"), ("gate", "up", "down")


def axes_of(role: str, sparse: bool) -> tuple[str, ...]:
    if sparse and role in FEED_FORWARD:
        return "expert_count", *(axis.replace("dense", "expert") for axis in _AXES[role])
    return _AXES[role]


def axis_name(axis: str) -> str:
    """For a message that names the tensor too."""
    return "width" if axis.endswith("width") else axis.replace("_", " ")


def weight_shapes(config: ModelConfig) -> dict[WeightName, tuple[int, ...]]:
    sizes = {"query_width": config.head_count * config.head_size, "key_width": config.key_head_count * config.head_size}
    sizes, shapes = vars(config) | sizes, {}
    for layer in (None, *range(config.layer_count)):
        sizes["expert_count"] = experts = 0 if layer is None else config.experts_in(layer)
        present = {"head": not config.tied_embeddings, "query_norm": config.qk_norm, "key_norm": config.qk_norm}
        present |= {"router": bool(experts), "router_bias": bool(experts) and config.router.biased}
        for role in ROLES:
            if (role in OUTSIDE_LAYERS) == (layer is None) and present.get(role, True):
                shapes[layer, role] = tuple(sizes[axis] for axis in axes_of(role, bool(experts)))
    return shapes


def random_weight(
    seed: int, shapes: Mapping[WeightName, tuple[int, ...]], name: WeightName, part: Part | None
) -> Float32[np.ndarray, "..."]:
    """The initialisation of transformers: norms at 1, biases at 0, and all else normal with deviation 0.02."""
    shape = shapes[name]
    if len(shape) == 1:
        return np.full(shape, name[1] != "router_bias", np.float32)

    def matrix(index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, zlib.crc32(repr(name).encode()), index])
        return 0.02 * rng.standard_normal(shape[-2:], np.float32)

    if len(shape) == 2:
        return matrix(0).take(part.indices, part.axis) if part else matrix(0)
    experts = part.indices if part else range(shape[0])
    return np.stack([matrix(expert) if expert >= 0 else np.zeros(shape[1:], np.float32) for expert in experts])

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
_ENDS = {
    "embedding": ("vocabulary_size", "hidden_size"),
    "norm": ("hidden_size",),
    "head": ("vocabulary_size", "hidden_size"),
}
_ATTENTION = {
    "query": ("gated_query_width", "hidden_size"),
    "key": ("key_width", "hidden_size"),
    "value": ("key_width", "hidden_size"),
    "output": ("hidden_size", "query_width"),
    "query_norm": ("head_size",),
    "key_norm": ("head_size",),
}
_DELTA = {
    "delta_channels": ("channel_count", "hidden_size"),
    "delta_gate": ("delta_width", "hidden_size"),
    "delta_strength": ("value_head_count", "hidden_size"),
    "delta_step": ("value_head_count", "hidden_size"),
    "delta_strength_step": ("doubled_head_count", "hidden_size"),  # for each key head, those two of its value heads
    "delta_filters": ("channel_count", "tap_count"),
    "delta_rate": ("value_head_count",),  # of decay, and so negative
    "delta_step_bias": ("value_head_count",),
    "delta_norm": ("value_size",),
    "delta_output": ("hidden_size", "delta_width"),
}
_SHARED = {
    "shared_gate": ("shared_width", "hidden_size"),
    "shared_up": ("shared_width", "hidden_size"),
    "shared_down": ("hidden_size", "shared_width"),
    "shared_router": ("row_count", "hidden_size"),
}
_AXES = {
    **_ENDS,
    "mixer_norm": ("hidden_size",),
    **_ATTENTION,
    **_DELTA,
    "feed_forward_norm": ("hidden_size",),
    "router": ("expert_count", "hidden_size"),
    "router_bias": ("expert_count",),
    "gate": ("dense_width", "hidden_size"),
    "up": ("dense_width", "hidden_size"),
    "down": ("hidden_size", "dense_width"),
    **_SHARED,
}
ROLES, OUTSIDE_LAYERS, FEED_FORWARD = tuple(_AXES), tuple(_ENDS), ("gate", "up", "down")
MIXER_ROLES, DELTA_ROLES = (*_ATTENTION, *_DELTA), tuple(_DELTA)
DELTA_INPUTS = tuple(role for role, axes in _DELTA.items() if axes[1:] == ("hidden_size",))


def is_matrix(role: str) -> bool:
    """Or a stack of them: it is multiplied, and so can have an adapter."""
    return len(_AXES[role]) > 1 and role != "delta_filters"


def is_packable(role: str) -> bool:
    """The others are small, and stay floats: kernels for packed weights round their inputs."""
    return is_matrix(role) and not role.endswith("router")


def axes_of(role: str, sparse: bool) -> tuple[str, ...]:
    if sparse and role in FEED_FORWARD:
        return "expert_count", *(axis.replace("dense", "expert") for axis in _AXES[role])
    return _AXES[role]


def axis_name(axis: str) -> str:
    """For a message that names the tensor too."""
    return "width" if axis.endswith("width") else axis.replace("_", " ")


def _sizes(config: ModelConfig) -> dict[str, int]:
    queries, delta = config.head_count * config.head_size, config.delta
    sizes = vars(config) | {"query_width": queries, "gated_query_width": queries * (1 + config._attention_gate)}
    sizes |= {"key_width": config.key_head_count * config.head_size, "row_count": 1}
    if delta:
        sizes |= {"channel_count": delta._channels, "delta_width": delta._value_width, "value_size": delta.value_size}
        heads = delta.value_head_count
        sizes |= {"value_head_count": heads, "doubled_head_count": 2 * heads, "tap_count": delta.taps}
    return sizes


def _roles(config: ModelConfig, layer: int | None) -> list[str]:
    if layer is None:
        return [role for role in _ENDS if role != "head" or not config.tied_embeddings]
    sparse = layer in config.sparse_layers
    absent = {*_ENDS, *(_ATTENTION if layer in config.recurrent_layers else _DELTA)}
    absent |= {"delta_strength", "delta_step"} if config._traits.joins_projections else {"delta_strength_step"}
    present = {"query_norm": config.qk_norm, "key_norm": config.qk_norm, "router": sparse}
    present["router_bias"] = sparse and config.router.biased
    present |= dict.fromkeys(_SHARED, sparse and config.shared_width > 0)
    return [role for role in ROLES if role not in absent and present.get(role, True)]


def weight_shapes(config: ModelConfig) -> dict[WeightName, tuple[int, ...]]:
    sizes, shapes = _sizes(config), {}
    for layer in (None, *range(config.layer_count)):
        sizes["expert_count"] = experts = 0 if layer is None else config._experts_in(layer)
        for role in _roles(config, layer):
            shapes[layer, role] = tuple(sizes[axis] for axis in axes_of(role, bool(experts)))
    return shapes


def first_values(role: str, length: int) -> Float32[np.ndarray, " length"]:
    """Of a weight with one axis. The delta rule's heads remember from one token to hundreds."""
    if role == "delta_rate":
        return -np.geomspace(0.004, 4, length, dtype=np.float32)
    return np.full(length, not role.endswith("bias"), np.float32)


def random_weight(
    seed: int, shapes: Mapping[WeightName, tuple[int, ...]], name: WeightName, part: Part | None
) -> Float32[np.ndarray, "..."]:
    """Matrices are normal with deviation 0.02, as in transformers."""
    shape = shapes[name]
    if len(shape) == 1:
        return first_values(name[1], *shape)

    def matrix(index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, zlib.crc32(repr(name).encode()), index])
        return 0.02 * rng.standard_normal(shape[-2:], np.float32)

    if len(shape) == 2:
        return matrix(0).take(part.indices, part.axis) if part else matrix(0)
    experts = part.indices if part else range(shape[0])
    return np.stack([matrix(expert) if expert >= 0 else np.zeros(shape[1:], np.float32) for expert in experts])

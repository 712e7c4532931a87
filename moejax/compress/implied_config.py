"""The config that some weights' shapes imply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from moejax.errors import MoejaxError
from moejax.models.family import family_for, family_of, weight_shapes
from moejax.nn.config import DeltaNet, ModelConfig
from moejax.roles import WeightName, axes_of, axis_name

Shapes = Mapping[WeightName, tuple[int, ...]]
Naming = Callable[[WeightName, tuple[int, ...]], str]


def _sizes(shapes: Shapes, label: Naming) -> dict[tuple[str, int | None], int]:
    """By axis, and for the experts by layer. The first weight to have an axis decides."""
    sizes: dict[tuple[str, int | None], tuple[int, WeightName]] = {}
    for name, shape in shapes.items():
        for axis, size in zip(axes_of(name[1], len(shape) == 3), shape, strict=True):
            wanted, source = sizes.setdefault((axis, name[0] if axis == "expert_count" else None), (size, name))
            if size != wanted:
                raise MoejaxError(
                    f"{label(name, shape)} has shape {shape}, so its {axis_name(axis)} is {size}, "
                    f"and that of {label(source, shapes[source])} is {wanted}"
                )
    return {axis: size for axis, (size, _) in sizes.items()}


def _delta(old: DeltaNet, shapes: Shapes, sizes: Mapping[tuple[str, int | None], int]) -> DeltaNet:
    """No shape shows the size of a key."""
    layers = sorted({layer for layer, role in shapes if layer is not None and role == "delta_output"})
    heads, size = (
        sizes.get(("value_head_count", None), old.value_head_count),
        sizes.get(("value_size", None), old.value_size),
    )
    cues = sizes.get(("channel_count", None), old._channels) - heads * size
    return DeltaNet(
        layers=tuple(layers),
        key_head_count=max(1, cues // (2 * old.key_size)),
        value_head_count=heads,
        key_size=old.key_size,
        value_size=size,
        taps=sizes.get(("tap_count", None), old.taps),
    )


def _implied(config: ModelConfig, shapes: Shapes, label: Naming, experts_per_token: int | None) -> ModelConfig:
    sizes, roles = _sizes(shapes, label), {role for _, role in shapes}
    layers = range(1 + max((layer or 0 for layer, _ in shapes), default=0))
    counts = {layer: count for layer in layers if (count := sizes.get(("expert_count", layer)))}
    if counts and experts_per_token is None and not config.experts_per_token:
        raise MoejaxError("the model gains experts, so `replace` needs experts_per_token")
    if experts_per_token is None:
        experts_per_token = config.experts_per_token
    plain = "vocabulary_size", "hidden_size", "head_size", "expert_width", "dense_width"
    found: dict[str, Any] = {axis: sizes.get((axis, None), getattr(config, axis)) for axis in plain}
    for axis, width in {"head_count": "query_width", "key_head_count": "key_width"}.items():
        found[axis] = max(1, sizes.get((width, None), getattr(config, axis) * config.head_size) // found["head_size"])
    return replace(
        config,
        **found,
        family=family_for(family_of(config), bool(counts)).name,
        delta=config.delta and _delta(config.delta, shapes, sizes),
        shared_width=sizes.get(("shared_width", None), 0),
        layer_count=len(layers),
        expert_count=max(counts.values(), default=0),
        expert_counts=tuple(counts.values()) if len(set(counts.values())) > 1 else (),
        experts_per_token=experts_per_token if counts else 0,
        dense_layers=tuple(layer for layer in layers if counts and layer not in counts),
        router=replace(config.router, biased="router_bias" in roles),
        qk_norm="query_norm" in roles if "query" in roles else config.qk_norm,
        tied_embeddings="head" not in roles,
    )


def config_following(config: ModelConfig, shapes: Shapes, label: Naming, experts_per_token: int | None) -> ModelConfig:
    """All that shapes cannot say stays as in `config`. Where two disagree, the later one is blamed."""
    implied = _implied(config, shapes, label, experts_per_token)
    if experts_per_token is not None:
        implied._check_experts_per_token(experts_per_token)
    needed = weight_shapes(implied)
    for name, shape in needed.items():
        if name not in shapes:
            raise MoejaxError(f"{label(name, shape)} is missing: the other tensors call for one of shape {shape}")
        if shapes[name] != shape:
            raise MoejaxError(
                f"{label(name, shapes[name])} has shape {shapes[name]}, "
                f"where the other tensors call for {label(name, shape)} of shape {shape}"
            )
    for name in shapes.keys() - needed.keys():
        raise MoejaxError(f"{label(name, shapes[name])} has no place beside the other tensors")
    return implied

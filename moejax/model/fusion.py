"""Decoding a whole layer as one operation, where that changes nothing but the rounding."""

import inspect

from flax import nnx
from jax import Array
from jaxtyping import Int32

from moejax.kernels import RouterConfig
from moejax.kernels.decode_layer import OPERATION, LayerSettings, Places
from moejax.kernels.experts import FUSED
from moejax.model.cache import MixerState
from moejax.model.layers import Layer, Router, SwitchGLU
from moejax.model.mixers import Attention
from moejax.model.parts import Hidden, RMSNorm
from moejax.model.trip import Trip
from moejax.parallel import Partition

# The code that the operation stands for, noted on import, before anyone can have patched it.
_STOCK_METHODS: dict[type, dict[str, object]] = {
    module: {name: member for name, member in vars(module).items() if inspect.isfunction(member)}
    for module in (Layer, RMSNorm, Attention, Router, SwitchGLU)
}


def _is_unchanged(module: nnx.Module, norm_epsilon: float) -> bool:
    if isinstance(module, RMSNorm) and module.epsilon != norm_epsilon:
        return False
    return all(inspect.getattr_static(module, name) is method for name, method in _STOCK_METHODS[type(module)].items())


def _is_plain_qwen3_moe(layer: Layer) -> bool:
    config, modules = layer.setup.config, [module for _, module in nnx.iter_modules(layer)]
    return (
        config.router == RouterConfig(scale=config.router.scale)
        and not (config._attention_gate or config.rotary_size)
        and set(map(type, modules)) == set(_STOCK_METHODS)
        and all(_is_unchanged(module, config.norm_epsilon) for module in modules)
        and layer.feed_forward.path == FUSED
    )


def decode_fused(
    layer: Layer, x: Hidden, state: MixerState, trip: Trip, count: int, limits: Int32[Array, "batch tokens"]
) -> tuple[Hidden, MixerState] | None:
    """None if the layer must run as it is written."""
    config, kernels = layer.setup.config, layer.setup.kernels
    on_one_gpu = kernels.backend == "gpu" and type(layer.setup.partition) is Partition
    if not on_one_gpu or x.shape[1] != 1 or trip.slots is None:  # only the engine has slots, and it takes no gradient
        return None
    if not count or not _is_plain_qwen3_moe(layer):
        return None
    settings = LayerSettings(
        config.norm_epsilon, config._score_scale, config.residual_scale, config.router.scale, count
    )
    cos, sin = (turn[:, 0] for turn in trip.rotation)
    places = Places(cos, sin, trip.starts, trip.stops, trip.slots, limits.ravel())
    if not kernels.offers(OPERATION, *(operands := (x[:, 0], layer.weights(), state, places, settings))):
        return None
    hidden, state = kernels.run(OPERATION, *operands)
    return hidden[:, None], state

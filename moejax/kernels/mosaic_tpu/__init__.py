"""The `tpu` backend's support."""

import jax
import jax.numpy as jnp

from moejax.kernels.dispatch import Target
from moejax.quant import TPU_TILES, PackedWeight, Weight
from moejax.quant.converting import on_host, to_layout

_GENERATIONS = {
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
}


def generation(target: Target) -> str:
    return "v5e" if target.interpret else _GENERATIONS[target.device.device_kind]


def unavailable(target: Target) -> str | None:
    if not target.interpret and target.device.device_kind not in _GENERATIONS:
        return f"it needs a TPU v5e, v5p or v6e, not {target.device.device_kind}"
    return None


def label(target: Target) -> str:
    return "tpu (interpreted)" if target.interpret else "tpu"


def place(target: Target, weight: Weight) -> Weight:
    if isinstance(weight, PackedWeight):
        weight = to_layout(on_host(weight), TPU_TILES)
    elif weight.dtype == jnp.float16:  # which a TPU kernel cannot load
        weight = weight.astype(jnp.float32)
    return jax.block_until_ready(jax.device_put(weight, target.device))

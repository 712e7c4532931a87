"""The `tpu` backend's support."""

import jax
import jax.numpy as jnp

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.chips import CHIPS, chip_of
from moejax.quant import TPU_TILES, PackedWeight, Weight
from moejax.quant.converting import on_host, to_layout


def generation(target: Target) -> str:
    return chip_of(target).generation


def unavailable(target: Target) -> str | None:
    if not target.interpret and target.device.device_kind not in CHIPS:
        return f"it needs a TPU v4, v5e, v5p, v6e or 7x, not {target.device.device_kind}"
    return None


def label(target: Target) -> str:
    return "tpu (interpreted)" if target.interpret else "tpu"


def place(target: Target, weight: Weight) -> Weight:
    if isinstance(weight, PackedWeight):
        weight = to_layout(on_host(weight), TPU_TILES)
    elif weight.dtype == jnp.float16:  # which a TPU kernel cannot load
        weight = weight.astype(jnp.float32)
    return jax.block_until_ready(jax.device_put(weight, target.device))

"""The `gpu` backend's support. Its Pallas modules need JAX 0.11.2, so they are imported on first use."""

import jax

from moejax.kernels.dispatch import Target
from moejax.quant import GPU_TILES, PackedWeight, Weight
from moejax.quant.packed import to_layout

_OLDEST_JAX = (0, 11, 2)


def compute_capability(target: Target) -> float:
    """The interpreter emulates Hopper."""
    return 9.0 if target.interpret else float(target.device.compute_capability)


def generation(target: Target) -> str:
    """Only Hopper has wgmma. Every other card runs Ampere's instructions."""
    return "hopper" if compute_capability(target) == 9 else "ampere"


def unavailable(target: Target) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs JAX 0.11.2 or newer, and so Python 3.12; this is JAX {jax.__version__}"
    if not target.interpret and ("NVIDIA" not in target.device.device_kind.upper() or compute_capability(target) < 8):
        return f"it needs an NVIDIA card from Ampere on, not {target.device.device_kind}"
    return None


def label(target: Target) -> str:
    return "gpu (interpreted)" if target.interpret else "gpu"


def place(target: Target, weight: Weight) -> Weight:
    weight = jax.device_put(weight, target.device)
    return jax.block_until_ready(to_layout(weight, GPU_TILES)) if isinstance(weight, PackedWeight) else weight

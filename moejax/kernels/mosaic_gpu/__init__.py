"""The `gpu` backend's support. Its Pallas modules need JAX 0.11.2, so they are imported on first use."""

import jax

from moejax.kernels.dispatch import Target
from moejax.quant import GPU_TILES, PackedWeight, Weight
from moejax.quant.converting import to_layout

_OLDEST_JAX = (0, 11, 2)
# The tests compile for each. No other card is tried, since a compiler that lacks an instruction aborts the process.
CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "11.0", "12.0", "12.1")
_HOPPER = "9.0"


def capability(target: Target) -> str | None:
    """Pallas's interpreter stands for Hopper."""
    return _HOPPER if target.interpret else getattr(target.device, "compute_capability", None)


def generation(target: Target) -> str:
    """Only Hopper has wgmma. Every other card runs Ampere's instructions."""
    return "hopper" if capability(target) == _HOPPER else "ampere"


def unavailable(target: Target) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs JAX 0.11.2 or newer, and so Python 3.12; this is JAX {jax.__version__}"
    if capability(target) not in CAPABILITIES:
        wanted = f"an NVIDIA card of compute capability {', '.join(CAPABILITIES)}"
        return f"it needs {wanted}, not {target.device.device_kind}"
    return None


def label(target: Target) -> str:
    return "gpu (interpreted)" if target.interpret else "gpu"


def place(target: Target, weight: Weight) -> Weight:
    weight = jax.device_put(weight, target.device)
    return jax.block_until_ready(to_layout(weight, GPU_TILES)) if isinstance(weight, PackedWeight) else weight

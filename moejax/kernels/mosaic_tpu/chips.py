"""What the kernels must know of each kind of TPU."""

from dataclasses import dataclass

from moejax.kernels.dispatch import Target


@dataclass(frozen=True)
class Chip:
    generation: str
    vmem_bytes: int = 48 << 20  # what a kernel asks for. A v5p's or 7x's core has 64 MiB, and a v5e's or v6e's 128
    gathers_sublanes: bool = True


CHIPS = {
    "TPU v4": Chip("v4", vmem_bytes=16 << 20, gathers_sublanes=False),
    "TPU v5 lite": Chip("v5e"),
    "TPU v5e": Chip("v5e"),
    "TPU v5": Chip("v5p"),
    "TPU v5p": Chip("v5p"),
    "TPU v6 lite": Chip("v6e"),
    "TPU v6e": Chip("v6e"),
    "TPU7x": Chip("7x"),
}


def chip_of(target: Target) -> Chip:
    """On a device that is no TPU, the interpreter stands for a v5e."""
    kind = target.device.device_kind
    return CHIPS["TPU v5e" if target.interpret and kind not in CHIPS else kind]

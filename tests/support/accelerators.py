"""The kernels of an accelerator: on the device if it is there, or else on a CPU."""

from contextlib import contextmanager

import jax

from moejax.kernels import Kernels
from moejax.kernels.dispatch import Target
from tests.support.emulated_gpu import emulating
from tests.support.tpu_rules import watching_for_races

GPUS = {"gpu": "h100", "gpu-ampere": "a100"}
ACCELERATORS = [*GPUS, "tpu"]


@contextmanager
def accelerator(name, capfd):
    if jax.default_backend() == name:
        yield Kernels(name)
    elif name in GPUS:
        with emulating(GPUS[name]) as emulation:
            yield emulation.kernels
    else:
        with watching_for_races(capfd):
            yield Kernels("tpu", Target(jax.devices("cpu")[0], interpret=True))

"""Kernel tests are written once and run on every backend.

An absent GPU is emulated, as an H100 ("gpu") and as an A100 ("gpu-ampere"). An absent TPU is interpreted.
"""

import pytest

from moejax.kernels import Kernels
from moejax.kernels.native.library import choose_instruction_set, instruction_sets, library
from tests.support.accelerators import ACCELERATORS, accelerator

INSTRUCTION_SETS = instruction_sets(library())


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, *ACCELERATORS])
def kernels(request, capfd):
    if request.param in INSTRUCTION_SETS:
        choose_instruction_set(library(), request.param)
        yield Kernels("cpu")
        choose_instruction_set(library(), INSTRUCTION_SETS[-1])
    elif request.param in ACCELERATORS:
        with accelerator(request.param, capfd) as kernels:
            yield kernels
    else:
        yield Kernels("reference")


@pytest.fixture
def tolerance(kernels):
    """NMSE against float64: fast kernels round activations to 8 bits, or both operands to bfloat16."""
    return 1e-11 if kernels.backend == "reference" else 1e-4

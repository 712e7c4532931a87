"""The half of compiling for a TPU that JAX does itself. It checks block shapes and primitives, and needs no libtpu."""

from dataclasses import dataclass

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from moejax.api.assembly import Site
from moejax.kernels import Kernels
from moejax.kernels.dispatch import Target
from tests.support.full_size import operation, outline_of
from tests.support.weights import KINDS

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class AbsentTpu:
    device_kind: str = "TPU v5 lite"
    platform: str = "tpu"


@pytest.mark.parametrize(
    ("name", "mix", "tokens"),
    [
        *(("step", "Q4_K_M", tokens) for tokens in (1, 512)),
        *((gradient, "Q4_K_M", 512) for gradient in ("input_gradient", "weight_gradient")),
        *(("product", kind, tokens) for kind in [*KINDS, "BF16"] for tokens in (1, 512)),
    ],
)
def test_the_30b_shape_lowers_to_mosaic(name, mix, tokens):
    outline, kernels = outline_of("30b", mix), Kernels("tpu", Target(AbsentTpu()))
    function, operands, _ = operation(Site(kernels, None, None).partition(outline), outline, name, tokens)
    operands = jax.tree.map(lambda leaf: leaf.update(sharding=None), operands)  # no device to be on
    chip = AbstractDevice(AbsentTpu.device_kind, num_cores=1, platform="tpu")
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        lowered = jax.jit(function).trace(*operands).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()
    assert {label.split()[0] for label in kernels.used.values()} == {"tpu"}

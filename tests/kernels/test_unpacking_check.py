"""The self-check's trial of single weights: no honest kernel fails it, and every wrong bit does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax import BackendError
from moejax.kernels import Kernels, matmul
from moejax.kernels.check.comparing import compare
from moejax.kernels.check.self_check import SelfCheck
from moejax.kernels.check.unpacking_trial import Unpacking
from moejax.kernels.dispatch import Target
from moejax.quant import FORMATS
from moejax.quant.blocks import Number
from moejax.quant.decode import decode_terms
from tests.support.accelerators import GPUS
from tests.support.emulated_gpu import emulating
from tests.support.weights import KINDS, decode, every_type, random_weight

# The masked word is ORed into a pair of 128s, whose own bits a mask therefore cannot change.
MASK_BITS = [bit for bit in range(32) if not 0x43004300 >> bit & 1]


@pytest.mark.parametrize("kernels", GPUS, indirect=True)
@pytest.mark.parametrize("operation", ["matmul", pytest.param("input_gradient", marks=pytest.mark.rare)])
@pytest.mark.parametrize("kind", [n if n in KINDS else pytest.param(n, marks=pytest.mark.rare) for n in FORMATS])
def test_a_gpu_passes(kernels, operation, kind):
    assert compare(kernels.target, Unpacking(operation, kind).case()).fault is None


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["matmul", "input_gradient"])
@pytest.mark.parametrize("name", every_type(["Q4_K"], floats=False))
def test_a_tpu_passes(operation, name):
    target = Target(jax.devices()[0], interpret=True, backend="tpu")
    assert compare(target, Unpacking(operation, name).case()).fault is None


@pytest.mark.parametrize("name", every_type(KINDS, floats=False))
def test_the_exact_weights_pass(name):
    case = Unpacking("matmul", name).case()
    exact, (least, most) = decode(case.weights.planes[0], name), case.bounds
    assert np.isnan(exact).mean() < 0.01  # FP8 has a code for it, which kernels read as 480
    assert not ((exact < least) | (exact > most)).any()


def as_on_a_gpu(values, scales, offsets):
    def rounded(array):
        return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)

    return rounded(rounded(values * rounded(scales)) + rounded(offsets))


def as_on_a_tpu(values, scales, offsets):
    return jax.lax.reduce_precision(values * scales + offsets, exponent_bits=8, mantissa_bits=7)


@pytest.mark.slow
@pytest.mark.parametrize("name", every_type(["Q8_0"], floats=False))
def test_any_bit_of_a_block_that_a_kernel_loses_or_sets_is_noticed(name):
    """But for the last 15 bits of a float32 scale or offset, which a GPU rounds away before it uses it."""
    block_format, case = FORMATS[name], Unpacking("matmul", name).case()
    blocks = np.reshape(case.weights.planes[0], (-1, block_format.block_bytes))
    least, most = case.bounds

    @jax.jit
    def are_noticed(blocks):
        terms = decode_terms(block_format, blocks)
        found = (rounding(*terms).reshape(least.shape) for rounding in (as_on_a_gpu, as_on_a_tpu))
        return jnp.array([~((least <= weights) & (weights <= most)).all() for weights in found])

    assert not are_noticed(blocks).any()
    fields = block_format.fields.values()
    bits = {
        bit for field in fields for bit in field.positions[:, 15 * (field.number == Number.F32) :].ravel() if bit >= 0
    }
    missed = []
    for byte, shift in (divmod(int(bit), 8) for bit in sorted(bits)):
        faulty = [blocks.copy(), blocks.copy()]
        faulty[0][:, byte] &= 0xFF ^ 1 << shift
        faulty[1][:, byte] |= 1 << shift
        for stuck_at, each in enumerate(faulty):
            if not are_noticed(each).all():
                missed.append((byte, shift, stuck_at))
    assert not missed


@pytest.mark.slow
@pytest.mark.parametrize(
    "bit", [bit if bit in (0, 4, 19) else pytest.param(bit, marks=pytest.mark.exhaustive) for bit in MASK_BITS]
)
def test_one_wrong_bit_in_one_mask_of_the_compiled_code_is_refused(rng, tmp_path, monkeypatch, bit):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    weight, _ = random_weight(rng, (64, 256), "Q4_K")
    with emulating("h100") as emulation:
        emulation.spoil = lambda ptx: re.sub(str(0xF000F), str(0xF000F ^ 1 << bit), ptx, count=1)
        kernels = Kernels("gpu", emulation.kernels.target, inspector=SelfCheck())
        with pytest.raises(BackendError, match=r"wrong values|values that no rounding gives"):
            matmul(kernels, np.ones((1, 256), np.float32), [kernels.place(weight)])

"""Each check that stands in for the TPU's compiler and hardware catches a kernel that breaks it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.support.tpu_rules import broken_rules, lower, watching_for_races


def faults_of(body, dtype=jnp.int32, shape=(16, 256), chip="v5e", **options):
    def kernel(source, result, *scratch):
        result[...] = body(source[...])

    like = jax.ShapeDtypeStruct(shape, dtype)
    return broken_rules(chip, lower(chip, pl.pallas_call(kernel, like, **options), [like]))


def zipped(axis):
    return lambda x: jnp.stack(jnp.split(x, 2, axis), axis + 1).reshape(x.shape)


def gathered(axis):
    return lambda x: jnp.take_along_axis(x, x, axis)


@pytest.mark.parametrize(
    ("body", "options", "fault"),
    [
        (lambda x: x + x, {"dtype": jnp.float16}, "it holds float16"),
        (lambda x: x + x, {"dtype": jnp.bfloat16}, None),
        (lambda x: x >> 2, {"dtype": jnp.uint16}, "it shifts 16-bit integers"),
        (lambda x: x << 2, {"dtype": jnp.uint8}, "it shifts 8-bit integers"),
        (lambda x: x >> 2, {"dtype": jnp.uint32}, None),
        (gathered(1), {}, "it gathers among 256"),
        (gathered(0), {}, "it gathers among 16"),
        (gathered(1), {"shape": (8, 128)}, None),
        (gathered(0), {"shape": (8, 128)}, None),
        (zipped(1), {}, "it merges an axis of 2 into the lanes"),
        (zipped(0), {}, None),
    ],
)
def test_rules_for_operations(body, options, fault):
    assert faults_of(body, **options) == ({fault} if fault else set())


def test_a_v4_gathers_only_across_lanes():
    assert faults_of(gathered(0), shape=(8, 128), chip="v4") == {"it gathers across sublanes"}
    assert not faults_of(gathered(1), shape=(8, 128), chip="v4")


def test_a_kernel_cannot_ask_for_more_vmem_than_there_is():
    settings = pltpu.CompilerParams(vmem_limit_bytes=48 << 20)
    assert faults_of(abs, chip="v4", compiler_params=settings) == {"it asks for 48 MiB of VMEM, and there are 16"}
    assert not faults_of(abs, chip="7x", compiler_params=settings)


@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_half_of_vmem_is_spare(chip):
    scratch = {"scratch_shapes": [pltpu.VMEM((3072, 1024), jnp.float32)]}
    over = {"it takes 12.1 MiB of VMEM, over half of 16"} if chip == "v5e" else set()
    assert faults_of(abs, chip=chip, **scratch) == over
    assert not faults_of(abs, chip=chip, compiler_params=pltpu.CompilerParams(vmem_limit_bytes=48 << 20), **scratch)
    # A block and its result, each twice, with one column taking the room of 128.
    (fault,) = faults_of(abs, shape=(10240, 1), chip=chip)
    assert fault.startswith("it takes 20.0 MiB")


def test_lowering_refuses_an_indexed_table_and_a_ragged_block():
    with pytest.raises((NotImplementedError, ValueError, AssertionError), match=r"(?i)gather|shape"):
        faults_of(lambda x: x[0][x])
    ragged = pl.BlockSpec((16, 144), lambda step: (0, step))
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        faults_of(abs, shape=(16, 288), grid=(2,), in_specs=[ragged], out_specs=ragged)


@pytest.mark.parametrize("order", ["arbitrary", "parallel"])
def test_a_sum_over_two_cores_is_a_race(capfd, order):
    def add(source, total):
        total[...] = jnp.where(pl.program_id(0) == 0, 0, total[...]) + source[...]

    def run():
        blocks = {"in_specs": [pl.BlockSpec((8, 128), lambda step: (step, 0))]}
        settings = pltpu.CompilerParams(dimension_semantics=[order])
        with watching_for_races(capfd):
            call = pl.pallas_call(add, jnp.zeros((8, 128)), grid=(4,), compiler_params=settings, **blocks)
            return np.asarray(call(jnp.ones((32, 128))))

    if order == "arbitrary":
        assert (run() == 4).all()
    else:
        with pytest.raises(Exception, match=r"(?i)race"):
            run()

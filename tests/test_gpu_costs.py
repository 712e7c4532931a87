"""The counting behind `benchmarks.gpu_costs`, on programs whose costs can be worked out by hand."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import make_single_device_sharding

from benchmarks.gpu_costs import Call, mosaic_launch, routed
from benchmarks.hlo_costs import Instruction, launches
from tests.support.absent_devices import absent_gpus

# Without a device, JAX cannot load what it has cached, and compiles again.
pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")]
TABLE, ROWS, IDS = ((4096, 512), jnp.float32), ((16, 512), jnp.float32), ((16,), jnp.int32)
ROWS_BYTES = 16 * 512 * 4


def counted(function, *operands, donated=(), **options):
    sharding = make_single_device_sharding(absent_gpus("h100", 1)[0])
    shapes = [jax.ShapeDtypeStruct(*operand, sharding=sharding) for operand in operands]
    compiled = jax.jit(function, donate_argnums=donated).lower(*shapes).compile(options)
    return launches(compiled.as_text(), partial(mosaic_launch, 1, 1, 1))


def total(found, field):
    return sum(each.times * getattr(each, field) for each in found)


@pytest.mark.parametrize(
    ("function", "donated"),
    [
        (lambda table, rows, ids: 2 * table[ids], ()),
        (lambda table, rows, ids: 2 * lax.dynamic_slice_in_dim(table, ids[0], 16), ()),
        (lambda table, rows, ids: table.at[ids].set(rows, unique_indices=True), 0),
        (lambda table, rows, ids: lax.dynamic_update_slice_in_dim(table, rows, ids[0], 0), 0),
    ],
    ids=["gather", "slice", "scatter", "update"],
)
def test_only_the_rows_that_are_touched_count(function, donated):
    found = counted(function, TABLE, ROWS, IDS, donated=donated)
    assert total(found, "bytes") == pytest.approx(2 * ROWS_BYTES, rel=0.01)


@pytest.mark.parametrize("by_xla", [True, False], ids=["XLA", "cuBLAS"])
@pytest.mark.parametrize(("dtype", "peak"), [(jnp.bfloat16, 989e12), (jnp.float32, 67e12)])
def test_a_large_product_is_bound_by_its_types_peak(dtype, peak, by_xla):
    operands = ((2048, 4096), dtype), ((4096, 1024), dtype)
    (launch,) = counted(partial(jnp.dot, precision="highest"), *operands, xla_gpu_enable_triton_gemm=by_xla)
    assert launch.name.startswith("XLA" if by_xla else "cuBLAS")
    assert launch.bytes == (2048 * 4096 + 4096 * 1024 + 2048 * 1024) * jnp.dtype(dtype).itemsize
    assert launch.seconds == pytest.approx(2 * 2048 * 4096 * 1024 / peak)


def test_a_loop_counts_as_often_as_it_runs_and_a_condition_is_refused():
    def squared(x):
        return jnp.dot(x, x, precision="highest")

    square = (512, 512), jnp.float32
    assert total(counted(partial(lax.fori_loop, 0, 40, lambda _, x: squared(x)), square), "flops") == 40 * 2 * 512**3
    with pytest.raises(ValueError, match="no cost is known for a conditional"):
        counted(lambda x: lax.cond(x[0, 0] > 0, squared, jnp.negative, x), square)


def test_an_unknown_kernel_is_refused():
    call = Instruction("custom-call", [], [], 'metadata={op_name="jit(step)/new_kernel/mpmd_map"}')
    with pytest.raises(ValueError, match="new_kernel needs a line"):
        mosaic_launch(1, 1, 1, call, 1)


@pytest.mark.parametrize("tokens", [1, 20, 512])
def test_chosen_experts_and_live_tiles_are_those_of_random_routing(rng, tokens):
    chosen = rng.random((200, tokens, 128)).argsort(axis=-1) < 8
    loads = chosen.sum(axis=1)
    want = (loads > 0).sum(axis=1).mean(), np.ceil(loads / 16).sum(axis=1).mean()
    assert routed(Call([], [], [], tokens, tokens, 8), 128, 16) == pytest.approx(want, rel=0.01)


def test_decoding_moves_the_active_weights_and_the_cache_and_little_else():
    command = [sys.executable, "-m", "benchmarks.gpu_costs", "--rows", "decode", "--tokens", "16384"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    table = subprocess.check_output(command, env=os.environ | settings, text=True)
    moved = float(table.splitlines()[-1].split("|")[3]) * 1e9

    # Q4_K has 4.5 bits for a weight, and Q6_K 6.5625: in the head, and in half of the layers' values and downs.
    narrow, mixed = 2048 * (2 * 4096 + 512 + 8 * 2 * 768), 2048 * (512 + 8 * 768)
    weights = (48 * (4.5 * narrow + 5.53 * mixed + 32 * 2048 * 128) + 6.5625 * 2048 * 151936) / 8
    cache = 48 * 2 * 16384 * 4 * 128 * 2
    assert 1 < moved / (weights + cache) < 1.25

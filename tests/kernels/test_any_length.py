"""From shapes alone, since no interpreter shows a launch that is too large."""

import math

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from moejax.kernels import Kernels, chunks, matmul, mosaic_gpu
from moejax.kernels.dispatch import Target
from moejax.parallel import Partition
from tests.support.full_size import operation, outline_of
from tests.support.weights import nmse, random_weight


def launches(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("mpmd_map", "pallas_call"):
            yield equation
    for inner in subjaxprs(jaxpr):
        yield from launches(inner)


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
@pytest.mark.parametrize("tokens", [8191, 8192, 65536, 262144])
@pytest.mark.parametrize("name", ["experts", "product", "head", "input_gradient", "weight_gradient", "attention"])
def test_grids_and_offsets_fit(backend, name, tokens):
    target = Target(jax.devices("cpu")[0], interpret=True)
    if backend == "gpu" and (reason := mosaic_gpu.unavailable(target)):
        pytest.skip(reason)
    function, operands, _ = operation(Partition(Kernels(backend, target)), outline_of("235b", "Q4_K"), name, tokens)
    found = list(launches(jax.make_jaxpr(function)(*operands).jaxpr))
    assert found
    for launch in found:
        assert max(math.prod(variable.aval.shape) for variable in launch.invars + launch.outvars) < 2**31
        if backend == "gpu":
            (mesh,) = launch.params["meshes"]
            assert len(mesh.grid) == 1  # the only axis that may pass 65,535
            assert mesh.grid[0] < 2**31


def test_chunks_change_neither_results_nor_gradients(rng, kernels, tolerance, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_ASSIGNMENTS", 12)
    weight, values = random_weight(rng, (3, 16, 64), "F32")
    x, dy = rng.standard_normal((17, 64), np.float32), rng.standard_normal((17, 2, 16), np.float32)
    ids = rng.integers(0, 3, (17, 2), np.int32)
    y, backward = jax.vjp(jax.jit(lambda x, weight: matmul(kernels, x, [weight], ids)[0]), x, weight)
    to_x, to_weight = backward(dy)
    assert nmse(y, np.einsum("tc,tkrc->tkr", x, values[ids])) < tolerance
    assert nmse(to_x, np.einsum("tkr,tkrc->tc", dy, values[ids])) < tolerance
    assert nmse(to_weight, np.einsum("tkr,tc,tke->erc", dy, x, np.eye(3)[ids])) < tolerance

"""JAX's settings and the environment are the user's."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import moejax
from tests.support.models import LOPSIDED, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

pytestmark = pytest.mark.slow
SMALL = LOPSIDED | {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": 256}
IDS = list(range(9))

_IMPORT_EVERYTHING = """
import importlib, os, pathlib, jax
state = lambda: (dict(os.environ), dict(jax.config.values))
environment, settings = state()
import moejax
for path in (package := pathlib.Path(moejax.__file__).parent).rglob("*.py"):
    name = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    # The GPU's kernels need a newer JAX than the oldest, and lm-eval sets a variable of its own.
    if not any(word in name for word in ("__main__", "mosaic_gpu.", "harness")):
        importlib.import_module(name)
assert state()[0] == environment, state()[0].items() ^ environment.items()
assert {name: state()[1][name] for name in settings} == settings
jax.config.update("jax_num_cpu_devices", 3)  # which raises if a backend has been started
assert jax.device_count("cpu") == 3
"""


def test_importing_changes_nothing_and_starts_no_backend():
    bare = {name: os.environ[name] for name in ("PATH", "HOME", "JAX_PLATFORMS") if name in os.environ}
    subprocess.run([sys.executable, "-c", _IMPORT_EVERYTHING], env=bare, check=True)


_UNDER_SETTINGS = """
import sys, jax, moejax, numpy as np
from flax import nnx
jax.config.update("jax_default_device", jax.devices()[1])
before, ids = dict(jax.config.values), list(range(9))
lm = moejax.load(sys.argv[1], backend=sys.argv[2])
graph, lora, rest = nnx.split(lm.lora(2).model, nnx.LoRAParam, ...)
gradients = jax.jit(jax.grad(lambda lora, rest: nnx.merge(graph, lora, rest)(ids).logits.sum()))(lora, rest)
moejax.quantize(lm, sys.argv[3] + ".gguf", "Q4_0", imatrix=moejax.imatrix(lm, ids), allow_requantize=True)
np.savez(
    sys.argv[3],
    logits=lm.route(top_p=1).logits(ids),
    tokens=lm.generate(ids, max_tokens=2, temperature=0).token_ids,
    loss=moejax.finetune(lm, ids, steps=1).history.losses,
    loads=moejax.expert_stats(lm, ids).load,
    gradient=max(abs(leaf).max() for leaf in jax.tree.leaves(gradients)),
)
assert {name: jax.config.values[name] for name in before} == before
"""
UNUSUAL = {
    "JAX_ENABLE_X64": "1",
    "JAX_NUMPY_RANK_PROMOTION": "raise",
    "JAX_NUMPY_DTYPE_PROMOTION": "strict",
    "JAX_DEFAULT_MATMUL_PRECISION": "bfloat16",
    "JAX_DEFAULT_PRNG_IMPL": "rbg",
    "JAX_CHECK_TRACER_LEAKS": "1",
    "JAX_NUM_CPU_DEVICES": "2",
    "LC_ALL": "C",
}


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("small") / "model.gguf", SMALL, "Q4_K_M")


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.exhaustive)])
def test_everything_works_under_unusual_settings_and_leaves_them(small_file, tmp_path, backend):
    command = [sys.executable, "-c", _UNDER_SETTINGS, small_file, backend, tmp_path / "found"]
    subprocess.run(command, env=os.environ | UNUSUAL, check=True)
    got, want = np.load(tmp_path / "found.npz"), forward(SMALL, tensor_values(SMALL, "Q4_K_M"), IDS)
    assert got["logits"].dtype == np.float32
    assert np.median(nmse(got["logits"], want, axis=-1)) < 1e-3
    assert got["tokens"][0] == got["logits"][-1].argmax()
    losses = np.log(np.exp(want).sum(axis=1))[:-1] - want[range(8), IDS[1:]]
    assert got["loss"] == pytest.approx([losses.mean()], rel=0.01)
    assert got["loads"].tolist() == [[9, 9, 9]]
    assert 0 < got["gradient"] < np.inf


def test_under_set_mesh_of_the_models_own(small_file):
    lm = moejax.load(small_file, mesh={"expert": 2})
    with jax.set_mesh(lm.mesh):
        logits, reply = lm.logits(IDS), lm.generate(IDS, max_tokens=1, temperature=0)
    assert np.median(nmse(logits, forward(SMALL, tensor_values(SMALL, "Q4_K_M"), IDS), axis=-1)) < 1e-3
    assert reply.token_ids == [np.asarray(logits)[-1].argmax()]

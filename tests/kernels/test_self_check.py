"""A user may be the first to run a kernel. The accelerator here is an interpreted TPU."""

import json
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax import BackendError
from moejax.api import model_loader, starting
from moejax.kernels import Kernels, KeysAndValues, matmul, mosaic_gpu, native
from moejax.kernels.attention import pallas as attention
from moejax.kernels.attention.options import AttentionOptions
from moejax.kernels.check import comparing, self_check
from moejax.kernels.check.cases import Matrix
from moejax.kernels.check.product_trials import Products
from moejax.kernels.check.self_check import SelfCheck
from moejax.kernels.check.trials import trial_of
from moejax.kernels.dispatch import Target
from moejax.kernels.matmul import pallas
from moejax.kernels.tiles import plan_tiles
from moejax.parallel import Partition
from tests.support import jobs
from tests.support.faults import pretend_to_be_on_a_tpu, spoil
from tests.support.full_size import operation, outline_of
from tests.support.models import LOPSIDED, write_gguf
from tests.support.weights import nmse, random_weight

SMALL = LOPSIDED | {
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 256,
}
PROMPT = list(range(40, 49))
slow = pytest.mark.slow


def interpreted():
    return Target(jax.devices()[0], interpret=True, backend="tpu")


@pytest.fixture(autouse=True)
def checks(tmp_path, monkeypatch):
    """The folder of verdicts."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "moejax" / "checks"


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("small") / "model.gguf", SMALL, "BF16")


def tokens_of(lm):
    return lm.generate(PROMPT, max_tokens=6, temperature=0).token_ids


@pytest.fixture(scope="module")
def right_tokens(model_file):
    return tokens_of(moejax.load(model_file, backend="reference"))


@pytest.fixture
def on_a_tpu(right_tokens, monkeypatch):
    pretend_to_be_on_a_tpu(monkeypatch.setattr)
    monkeypatch.setattr(model_loader, "devices_for", lambda backend: jax.devices())
    monkeypatch.setattr(starting, "largest_chunk", lambda platform: 32)


@slow
@pytest.mark.parametrize("mesh", [None, {"expert": 4}], ids=["one device", "four"])
@pytest.mark.parametrize(
    ("broken", "fault", "cause"),
    [
        ("experts", "lowering", "does not compile .*unheard_of"),
        ("attention", "compiling", "does not compile .*unregistered"),
        ("experts", "values", r"gives wrong values \(NMSE 0\.01"),
    ],
)
def test_a_broken_kernel_is_replaced_or_refused(
    on_a_tpu, model_file, right_tokens, monkeypatch, mesh, broken, fault, cause
):
    spoil(monkeypatch.setattr, broken, fault)
    with pytest.warns(UserWarning, match=f"'tpu' cannot run {broken}: on .*{cause}.*reference instead") as caught:
        lm = moejax.load(model_file, mesh=mesh)
    assert len(caught) == 1
    assert not lm.kernels
    with warnings.catch_warnings(action="error"):
        assert tokens_of(lm) == right_tokens
    used = {name: lm.kernels[name] for name in ("attention", "experts", "matmul")}
    assert used == dict.fromkeys(used, "tpu (interpreted)") | {broken: "reference"}
    with pytest.raises(BackendError, match=f"'tpu' cannot run {broken}: on .*{cause}"):
        moejax.load(model_file, mesh=mesh, backend="tpu")


_ONE_HOST_IS_FAULTY = """
import os, sys
from moejax.cli import main
from moejax.api import model_loader, starting
from tests.support import faults
os.environ["XDG_CACHE_HOME"] += "/" + os.environ["JAX_PROCESS_ID"]
starting.largest_chunk = lambda platform: 32
faults.pretend_to_be_on_a_tpu(setattr)
if os.environ["JAX_PROCESS_ID"] == "1":
    faults.spoil(setattr, "experts", "nan")
main(sys.argv[1:])
"""


@pytest.mark.exhaustive
def test_all_hosts_do_without_a_kernel_that_fails_on_one(model_file):
    arguments = ["generate", model_file, "--raw", "--prompt", "hello", "--max-tokens", 4, "--temperature", 0, "--json"]
    (output, errors), _ = jobs.run(*[["-c", _ONE_HOST_IS_FAULTY, *arguments]] * 2)
    assert errors.count("warning: backend 'tpu' cannot run experts: in process 1, on BF16") == 1
    assert json.loads(output)["kernels"]["experts"] == "reference"
    assert (
        json.loads(output)["token_ids"]
        == moejax.load(model_file).generate("hello", max_tokens=4, temperature=0).token_ids
    )


@slow
def test_a_kernel_first_met_under_a_gradient_is_checked_there(rng, checks, monkeypatch):
    monkeypatch.setattr(pallas, "run", lambda target, x, *_: [jnp.zeros((len(x), 128))])
    kernels, x = Kernels("auto", interpreted(), inspector=SelfCheck()), rng.standard_normal((3, 256), np.float32)
    weight, values = random_weight(rng, (128, 256), "Q4_K")
    gradient = jax.jit(jax.grad(lambda x, weight: jnp.square(matmul(kernels, x, [weight])[0]).sum()))
    with pytest.warns(UserWarning, match="cannot run matmul: on Q4_K 128 x 256"):
        assert nmse(gradient(x, kernels.place(weight)), 2 * x @ values.T @ values) < 1e-4
    assert kernels.used == {"matmul": "reference", "input_gradient": "tpu (interpreted)"}
    assert len(list(checks.iterdir())) == 3  # the gradient has two trials, and the product fails its first


@pytest.mark.parametrize(
    "tokens",
    [1, 5, 300, 8192, *(pytest.param(count, marks=pytest.mark.exhaustive) for count in (4, 32, 512, 1024, 2048))],
)
@pytest.mark.parametrize("name", ["experts", "qkv", "head"])
def test_a_trial_has_the_models_widths_and_tiles_but_is_small(name, tokens):
    target = interpreted()
    _, (x, *rest), _ = operation(Partition(Kernels("tpu", target)), outline_of("235b", "Q4_K_M"), name, tokens)
    weights, ids = (rest[:3], jnp.zeros((tokens, 8), int)) if name == "experts" else (rest[0], None)
    trial = trial_of(target, "experts" if name == "experts" else "matmul", (x, weights, ids))
    assert (trial.tiling or plan_tiles(target, trial.tokens, None, weights)[1]) == plan_tiles(
        target, tokens, ids, weights
    )[1]
    assert trial.tokens < 300
    for (type_name, shape, _), weight in zip(trial.matrices, weights, strict=True):
        assert (type_name, shape[-1]) == (weight.format.name, weight.columns)
        assert shape[-2] == weight.rows or (name == "head" and shape[-2] % 256 == weight.rows % 256)
        assert np.prod(shape) < 2**27.1


def counting(*faults):
    """Gives each in turn, and no more."""
    return iter(faults).__next__


def test_a_verdict_is_paid_for_once_for_each_trial_and_version(checks, monkeypatch):
    find = counting(None, "it is wrong", None, None)
    assert [self_check.remembered(interpreted(), "first", find) for _ in range(2)] == [None, None]
    (fault,) = {self_check.remembered(interpreted(), "second", find) for _ in range(2)}
    assert fault.startswith(f"it is wrong; to check it again, delete {checks}")
    monkeypatch.setattr(jax, "__version__", "99")
    assert self_check.remembered(interpreted(), "second", find) is None
    monkeypatch.setattr(self_check, "_NVIDIA_DRIVER", driver := checks.parent / "version")
    driver.write_text("NVRM version: Open Kernel Module for x86_64  600.1.02  Release Build  (me@host)\nGCC 13.3\n")
    assert self_check.circumstances(interpreted())["driver"] == ["600.1.02"]
    self_check.remembered(interpreted(), "second", find)
    assert len(list(checks.iterdir())) == 4


def test_an_interrupted_check_or_a_damaged_file_is_no_verdict(checks):
    def interrupted():
        raise KeyboardInterrupt

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            self_check.remembered(interpreted(), "trial", interrupted)
    assert self_check.remembered(interpreted(), "trial", counting(None)) is None
    next(checks.iterdir()).write_bytes(b'{"fault": nu\xff')
    assert self_check.remembered(interpreted(), "trial", counting("wrong")).startswith("wrong")


def test_without_a_folder_the_check_still_runs(checks):
    checks.parent.touch()
    with pytest.warns(UserWarning, match="checked at every start"):
        assert self_check.remembered(interpreted(), "trial", counting("wrong")) == "wrong"


@slow
def test_a_kernel_that_has_ended_two_processes_is_not_tried_again():
    script = f"import os; from {__name__} import *; self_check.remembered(interpreted(), 'trial', lambda: os._exit(9))"
    assert [subprocess.run([sys.executable, "-c", script]).returncode for _ in range(2)] == [9, 9]
    assert self_check.remembered(interpreted(), "trial", counting()).startswith("it has ended the process 2 times")


def test_a_kernel_that_hangs_is_reported_and_then_avoided(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(self_check, "_MOST_SECONDS", 0.5)
    monkeypatch.setattr(self_check, "_find_fault", lambda *_: released.wait())
    operands = jnp.ones((1, 256)), [jnp.ones((8, 256))], None
    with pytest.raises(BackendError, match=r"cannot run matmul: .*did not finish in 0\.5 seconds.*start again"):
        SelfCheck().fault(interpreted(), "matmul", operands)
    released.set()
    assert "did not finish" in SelfCheck().fault(interpreted(), "matmul", operands)


def compared_on_the_cpu():
    case = Products("matmul", (Matrix("Q8_0", (32, 256)),), 2, 0, "float32").case()
    return comparing.compare(Target(jax.devices()[0], backend="cpu"), case)


@pytest.mark.parametrize(
    ("error", "is_a_verdict"),
    [
        (MemoryError(), False),
        (OSError(28, "No space left on device"), False),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes"), False),
        (RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"), True),
    ],
)
def test_a_lack_of_memory_is_no_verdict_unless_it_is_on_the_chip(monkeypatch, error, is_a_verdict):
    monkeypatch.setattr(native, "call_with_weights", mock.Mock(side_effect=error))
    if is_a_verdict:
        assert "vmem" in compared_on_the_cpu().fault
    else:
        with pytest.raises(type(error)):
            compared_on_the_cpu()


def test_wrong_repacking_has_no_fallback(monkeypatch):
    place = native.place
    monkeypatch.setattr(native, "place", lambda *given: jax.tree.map(lambda words: words ^ 64, place(*given)))
    with pytest.raises(BackendError, match="repacks weights wrongly"):
        compared_on_the_cpu()


@dataclass(frozen=True)
class Device:
    platform: str
    device_kind: str
    compute_capability: str | None = None


@pytest.mark.parametrize(
    "device",
    [
        Device("gpu", "Tesla T4", "7.5"),
        Device("gpu", "NVIDIA of the future", "13.0"),
        Device("gpu", "AMD Instinct MI300X", "gfx942"),
        Device("tpu", "TPU v3"),
        Device("METAL", "Metal"),
    ],
    ids=lambda device: device.device_kind,
)
def test_a_device_outside_the_table_is_not_tried(device, checks, monkeypatch):
    monkeypatch.setattr(mosaic_gpu, "_OLDEST_JAX", ())
    with pytest.warns(UserWarning, match=f"(not {device.device_kind}|no kernels for this device)\\. Using"):
        assert Kernels("auto", Target(device), inspector=SelfCheck()).backend == "reference"
    assert not checks.exists()


@slow
def test_packed_attention_has_a_check_of_its_own(monkeypatch):
    fresh, edges = jnp.zeros((1, 16, 2, 128)), np.zeros(1, np.int32)
    cache = KeysAndValues(*[jnp.zeros((1, 2, 16, 128), jnp.bfloat16)] * 2)
    operands = fresh, fresh, fresh, cache, edges, edges, None, 0.1
    run, plain = attention.run, AttentionOptions()
    assert SelfCheck().fault(interpreted(), "attention", (*operands, np.zeros((1, 16), np.int32), plain)) is None
    monkeypatch.setattr(attention, "run", lambda *operands: run(*operands[:-2], None, plain))
    fresh = jnp.zeros((1, 15, 2, 128))  # so that no verdict is remembered
    operands = fresh, fresh, fresh, *operands[3:]
    assert SelfCheck().fault(interpreted(), "attention", (*operands, None, plain)) is None
    assert SelfCheck().fault(interpreted(), "attention", (*operands, np.zeros((1, 15), np.int32), plain))

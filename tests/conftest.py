import gc
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

import moejax
from moejax.decoder import programs
from moejax.inference.sampling import Sampler
from moejax.models.family import FAMILIES
from moejax.quant import FORMATS
from tests.support.absent_devices import TPUS
from tests.support.accelerators import ACCELERATORS
from tests.support.hybrids import QWEN35, TINY, write_hybrid_gguf
from tests.support.models import SMALL, write_gguf

EXHAUSTIVE_SECONDS = 1800
OWN_CODE_ON_AMPERE = ("test_matmul", "test_attention")  # other kernels are built from the same inner loops

# A bucket's client looks for credentials at the cloud's metadata address. So no test can import one, and one that
# another process imports is told not to look. `tests.support.buckets` runs them where there is only loopback.
sys.modules.update(gcsfs=None, s3fs=None)
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

# Tracing makes objects so quickly that Python's usual rate of collecting takes a tenth of the tests' time.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_folder():
    """WikiText-2 and Qwen's vocabulary and templates, which are not ours to ship."""
    if not (folder := os.environ.get("MOEJAX_TEST_DATA")):
        pytest.skip("MOEJAX_TEST_DATA does not name the folder of reference data (see docs/testing.md)")
    assert Path(folder).is_dir(), f"MOEJAX_TEST_DATA names {folder}, which is not a folder"
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def program_cache(tmp_path_factory):
    """JAX finds a program by its whole text, the compiler's version and its flags, so none can be stale."""
    kept = os.environ.get("MOEJAX_TEST_CACHE")
    folder = str(Path(kept, "programs") if kept else tmp_path_factory.mktemp("programs"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Hundreds of tests' programs would use up a process's 65,530 memory maps, and the compiler would crash."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        programs._program.cache_clear()
        gc.collect()


@pytest.fixture(autouse=True)
def only_built_in_families():
    """Whatever a test registers is forgotten after it."""
    known = list(FAMILIES)
    yield
    FAMILIES[:] = known


@pytest.fixture(scope="session")
def packed_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("packed") / "model.gguf", mix="Q4_K_M")


@pytest.fixture(scope="session")
def lm(packed_file):
    """On the fast kernels."""
    return moejax.load(packed_file)


@pytest.fixture(scope="session")
def exact_lm(packed_file):
    return moejax.load(packed_file, backend="reference", dtype="float32")


@pytest.fixture(scope="session")
def small_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("small") / "model.gguf", SMALL)


@pytest.fixture(scope="session")
def small(small_file):
    return moejax.load(small_file)


@pytest.fixture(scope="session")
def hybrid_file(tmp_path_factory):
    return write_hybrid_gguf(tmp_path_factory.mktemp("hybrid") / "model.gguf", QWEN35 | TINY)


@pytest.fixture(scope="session")
def hybrid(hybrid_file):
    return moejax.load(hybrid_file)


@pytest.fixture(scope="session", params=["one device", pytest.param("a mesh", marks=pytest.mark.slow)])
def anywhere(request, small, small_file):
    """The mesh holds the experts out of order, and has spare places."""
    if request.param == "one device":
        return small
    return moejax.load(small_file, mesh={"data": 2, "expert": 4}, placement=[3, 0, 2, 1, 1, 0, 3, 2, 0, 1])


@pytest.fixture
def script(monkeypatch):
    """Makes every reply the given tokens, and then an end token."""
    begin, sample, said = Sampler.begin, Sampler.__call__, []

    def begin_script(self, slot, *request):
        vars(self).setdefault("scripts", {})[slot] = iter(said)
        begin(self, slot, *request)

    def follow_script(self, logits, slots, *allowed):
        forced = np.zeros(logits.shape, np.float32)
        for row, slot in enumerate(slots):
            forced[row, 0 if slot is None else next(self.scripts[slot], 258)] = 1e4
        return sample(self, jax.device_put(forced, logits.sharding), slots, *allowed)

    monkeypatch.setattr(Sampler, "begin", begin_script)
    monkeypatch.setattr(Sampler, "__call__", follow_script)
    return lambda tokens: said.__setitem__(slice(None), tokens)


def pytest_addoption(parser):
    parser.addoption("--libtpu", action="store_true", help="allow the tests that start the TPU compiler")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """An interpreter takes seconds over each case, and no choice of markers alone may start the TPU compiler."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("kernels") in ACCELERATORS:
            rare = item.get_closest_marker("rare") or given.get("name") in FORMATS.keys() - {"Q4_K", "Q6_K", "Q8_0"}
            rare = rare or (given["kernels"] == "gpu-ampere" and item.path.stem not in OWN_CODE_ON_AMPERE)
            item.add_marker(pytest.mark.exhaustive if rare else pytest.mark.slow)
        if item.get_closest_marker("compile") and str(given.get("device", given.get("devices")))[:3] in TPUS:
            item.add_marker(pytest.mark.libtpu)
        if item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.timeout(EXHAUSTIVE_SECONDS))
    if not config.getoption("libtpu"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("libtpu")])
        items[:] = [item for item in items if not item.get_closest_marker("libtpu")]

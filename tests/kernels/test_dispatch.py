import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax import BackendError, MoejaxError
from moejax.kernels import Kernels, matmul, mosaic_gpu, native
from moejax.kernels.dispatch import Target
from moejax.kernels.native.library import thread_count
from tests.support.weights import nmse, random_weight


def test_auto_records_what_ran_and_warns_once_on_the_reference(rng):
    kernels, x = Kernels(), jnp.ones((1, 256))
    weight, values = random_weight(rng, (32, 256), "Q4_K")
    with pytest.warns(UserWarning, match="not in the .pu layout") as caught:
        results = [matmul(kernels, x, [weight])[0] for _ in range(2)]
    assert len(caught) == 1
    assert kernels.used == {"matmul": "reference"}
    assert nmse(results[1], x @ values.T) < 1e-5


def test_a_backend_asked_for_by_name_fails_with_its_reason(rng):
    with pytest.raises(BackendError, match="'cpu' cannot run matmul: a Q4_K weight is not in the cpu layout"):
        matmul(Kernels("cpu"), jnp.ones((1, 256)), [random_weight(rng, (32, 256), "Q4_K")[0]])


def test_without_the_native_library(monkeypatch):
    monkeypatch.setattr(native.library, "_MODULE", "moejax.kernels.native._not_built")
    with pytest.raises(BackendError, match="not built"):
        Kernels("cpu")
    with pytest.warns(UserWarning, match="not built"):
        assert Kernels("auto", Target(jax.devices("cpu")[0])).backend == "reference"


def test_gpu_kernels_decline_an_old_jax(monkeypatch):
    monkeypatch.setattr(mosaic_gpu.jax, "__version_info__", (0, 10, 2))
    with pytest.raises(BackendError, match=r"JAX 0\.11\.2"):
        Kernels("gpu", Target(jax.devices()[0], interpret=True))


def test_an_unknown_backend():
    with pytest.raises(MoejaxError, match=r"'cuda' is not supported.*gpu"):
        Kernels("cuda")


@pytest.mark.parametrize("setting", ["0", "many", "-2", "100000"])
def test_a_bad_thread_count(monkeypatch, setting):
    monkeypatch.setenv("MOEJAX_THREADS", setting)
    with pytest.raises(MoejaxError, match="MOEJAX_THREADS"):
        thread_count()


@pytest.mark.parametrize("expert", [-2, 2])
def test_the_cpu_never_reads_an_expert_that_is_not_there(rng, expert):
    kernels = Kernels("cpu")
    weight = kernels.place(random_weight(rng, (2, 32, 256), "Q4_K")[0])
    with pytest.raises(Exception, match="expert id is out of range"):
        np.asarray(matmul(kernels, np.ones((1, 256), np.float32), [weight], np.int32([[expert]]))[0])

"""A step of 2,048 tokens, for devices that are not there. With -s, the figures are printed."""

import pytest

from benchmarks.training_costs import JOBS, costs_of
from tests.support.absent_devices import compile_for

pytestmark = [pytest.mark.compile, pytest.mark.exhaustive]


@pytest.mark.parametrize("device", ["h100", "v5e:2x2"])
def test_two_layers_compile_with_the_kernels(device):
    (step,) = compile_for(device, "30b", ["lora_step:Q4_K_M:2048"]).values()
    assert {label for name, label in step.kernels.items() if name != "exchange"} <= {"gpu", "tpu"}
    assert {"input_gradient", "attention_gradient"} <= step.kernels.keys()
    assert step.temporary_bytes < 2.5e9


@pytest.mark.parametrize(
    ("devices", "model", "gibibytes", "mixers"),
    [("a100", "30b", 39.4, 1), ("h100:4", "235b", 79.2, 1), ("h100", "3.5-35b", 79.2, 2)],
)
def test_the_whole_model_fits_in_what_jax_takes_by_default(devices, model, gibibytes, mixers):
    (step,) = compile_for(devices, model, ["whole_lora_step:Q4_K_M:2048"]).values()
    print(devices, model, step[1:5])
    assert step.bytes_per_device < 0.75 * gibibytes * 2**30
    # The two ends; for each mixer, the two layers of Q4_K_M forward and back, and three programs of the optimizer.
    assert step.programs == 2 + mixers * (2 * 2 + 3)


@pytest.mark.parametrize("job", JOBS)
def test_a_cluster_holds_and_exchanges_what_is_planned(job):
    step, plan = costs_of(job, 2048)
    assert {label for name, label in step.kernels.items() if name != "exchange"} == {"gpu"}
    assert plan.fits
    assert plan.bytes_per_device == pytest.approx(step.bytes_per_device, rel=0.05)
    assert plan.sent_over_expert + plan.sent_over_data == pytest.approx(sum(step.exchanged.values()), rel=0.05)

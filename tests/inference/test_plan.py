import json

import jax
import pytest

import moejax
from moejax.checkpoints.sources import open_outline
from moejax.cli import main
from moejax.inference.plan import make_plan
from moejax.quant.packed import offloaded_in, stored_bytes
from tests.support.models import write_gguf


@pytest.fixture
def plan(capsys):
    def command(*arguments):
        main(["plan", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return command


@pytest.mark.parametrize(("name", "gigabytes"), [("30b", 18.55), ("235b", 142.15)])
def test_the_presets_weigh_what_qwens_files_do(name, gigabytes):
    size = sum(stored_bytes(spec.type_name, spec.shape) for spec in open_outline(name).specs.values())
    assert size / 1e9 == pytest.approx(gigabytes, abs=0.01)


@pytest.mark.parametrize(
    ("devices", "fits"), [("h100:4", True), ("H100:2", False), ("v5e:4x4", True), ("v5e:2x4", False), ("v6e:2x4", True)]
)
def test_not_fitting_is_a_result(plan, devices, fits):
    assert plan("235b", "--devices", devices)["fits"] is fits


def test_the_cache_and_the_bound_on_speed(plan):
    got = plan("235b", "--devices", "h100:8", "--mesh", "data=2,expert=4", "--batch", 2, "--context", 4096)
    assert got["cache_bytes"] == 94 * 2 * 4096 * 128 * 2  # one key head of one sequence, in bfloat16
    active_bytes = 21.6e9 * 4.85 / 8  # without the embedding
    assert got["decode_bound_tokens_per_second"] == pytest.approx(2 * 3350e9 / (active_bytes / 4), rel=0.08)


@pytest.mark.parametrize(
    ("name", "gigabytes", "state", "per_token"),
    [
        ("next-80b", 48.5, 79e6, 24576),
        ("3.5-35b", 21.2, 66e6, 20480),
        ("3.5-122b", 74.2, 156e6, 24576),
        ("3.5-397b", 240.6, 195e6, 30720),
    ],
)
def test_a_hybrids_state_is_counted_for_each_sequence(plan, name, gigabytes, state, per_token):
    size = sum(stored_bytes(spec.type_name, spec.shape) for spec in open_outline(name).specs.values())
    assert size / 1e9 == pytest.approx(gigabytes, abs=0.1)
    alone, shared = (plan(name, "--devices", f"h100:{n}", "--batch", 3, "--context", 1000) for n in (1, 4))
    assert alone["cache_bytes"] == pytest.approx(3 * (state + 1000 * per_token), rel=0.006)
    assert shared["cache_bytes"] == pytest.approx(3 * (state / 4 + 1000 * per_token / 2), rel=0.006)  # two key heads


def test_a_header_is_enough(plan, tmp_path, packed_file):
    header = write_gguf(tmp_path / "header.gguf", mix="Q4_K_M", source=None)
    assert plan(header, "--devices", "v5e:2x2") == plan(packed_file, "--devices", "v5e:2x2")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_bytes_that_are_counted_are_those_that_a_device_holds(packed_file, backend):
    outline, model = open_outline(str(packed_file)), moejax.load(packed_file, backend=backend, mesh={"expert": 3}).model
    weights = model.weights()
    for name, size in outline.weight_bytes(backend, outline.splits(backend, 3)).items():
        assert size == sum(plane.addressable_shards[2].data.nbytes for plane in jax.tree.leaves(weights[name]))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"devices": "h100x4"}, "h100x4"),
        ({"devices": "v5e:4x"}, "as in h100:4"),
        ({"devices": "h100:0"}, "number of devices"),
        ({"mesh": {"expert": 8}}, "needs 8 devices, and there are 4"),
        ({"context": 50_000}, "context"),
        ({"batch": 0}, "batch"),
    ],
)
def test_mistakes(settings, complaint):
    with pytest.raises(moejax.MoejaxError, match=complaint):
        make_plan(open_outline("30b"), **{"devices": "h100:4", "mesh": None, "context": None, "batch": 1} | settings)


def test_what_does_not_fit_goes_to_the_host_and_then_to_the_disk(plan):
    assert plan("30b", "--devices", "h100")["offloading"] is None
    roomy, small = (plan("235b", "--devices", "h100", "--host-memory", size) for size in ("128GB", "32GB"))
    for got in (roomy, small):
        offloading = got["offloading"]
        assert not got["fits"]
        assert offloading["device_bytes"] + got["cache_bytes"] + got["temporary_bytes"] < got["available_bytes"]
        total = sum(offloading[f"{place}_bytes"] for place in ("device", "host", "disk"))
        assert total == pytest.approx(142.15e9, rel=0.04)
    assert roomy["offloading"]["disk_bytes"] == 0
    assert small["offloading"]["host_bytes"] == 0.9 * 32e9 - 2e9
    # A token takes a sixteenth of the experts, and the disk is by far the slowest.
    by_disk = 7e9 / (small["offloading"]["disk_bytes"] / 16)
    assert 0.85 * by_disk < small["offloading"]["decode_bound_tokens_per_second"] < by_disk


def test_a_cpu_is_planned_as_it_is_loaded(plan, packed_file):
    offloading = plan(packed_file, "--devices", "cpu", "--memory", "3MB")["offloading"]
    store = offloaded_in(moejax.load(packed_file, memory="3MB"))[0].store
    assert (offloading["host_bytes"], offloading["disk_bytes"]) == (store.budget, store.own_bytes - store.budget)
    assert plan("235b", "--devices", "cpu", "--host-memory", "4GB")["offloading"] is None

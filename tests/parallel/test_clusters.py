"""What a process makes of its cluster: its own GPUs, and a mesh of everyone's devices."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

import moejax
from moejax.checkpoints.sources import open_outline
from moejax.inference.plan import devices_and_mesh
from moejax.parallel.cluster import own_gpus
from moejax.parallel.mesh import make_mesh, slice_size
from tests.support.tiny import TINY

FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
SLURM = FOUR | {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2,1", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        (FOUR, None),
        (SLURM | {"SLURM_NODEID": "1"}, [1]),
        (SLURM | {"SLURM_NODEID": "2"}, [2, 3]),
        (SLURM | {"SLURM_NODEID": "3", "SLURM_LOCALID": "0"}, None),
        (SLURM | {"SLURM_NODEID": "2", "SLURM_GPUS_PER_TASK": "4"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "1"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": ""}, None),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
        (FOUR | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, [0, 1]),
    ],
)
def test_a_nodes_processes_share_out_its_gpus(variables, want):
    assert own_gpus(variables) == want


def test_gpus_that_cannot_be_shared_evenly_are_refused():
    with pytest.raises(moejax.MoejaxError, match="3 processes cannot share a node's 4 GPUs"):
        own_gpus(SLURM | {"SLURM_STEP_TASKS_PER_NODE": "3"})


@dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    slice_index: int
    platform: str = "gpu"
    device_kind: str = "a card"
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def dealt_across_two_nodes():
    """As by `srun --distribution cyclic`, with a process for each GPU."""
    return [Device(number, number, number % 2) for number in range(8)]


def two_slices():
    places = enumerate(product(range(2), range(4), range(4)))
    return [Device(n, n // 4, own, "tpu", "TPU v5 lite", (x, y, 0)) for n, (own, y, x) in places]


@pytest.mark.parametrize(("devices", "together", "expert"), [(dealt_across_two_nodes(), 4, 4), (two_slices(), 16, 8)])
def test_expert_lies_within_a_slice_and_data_across(devices, together, expert):
    assert slice_size(devices) == together
    arranged = make_mesh({"data": len(devices) // expert, "expert": expert}, devices).devices
    assert set(arranged.flat) == set(devices)
    assert all(len({device.slice_index for device in row}) == 1 for row in arranged)


@pytest.mark.parametrize(
    ("model", "devices", "want"),
    [
        ("30b", "h100", (1, 1)),
        ("30b", "h100:6", (3, 2)),  # six do not divide its 32 heads
        ("30b", "h100:64", (8, 8)),
        ("30b", "rtx4090:3", (1, 3)),  # one is too small for it
        ("235b", "h100:256", (32, 8)),
        ("235b", "rtx4090:32", (2, 16)),  # and so is a node
        ("235b", "v5e:16x16", (16, 16)),
        ("235b", "v5p:4x4x4", (8, 8)),
        ("235b", "v5e:2x2", (1, 4)),
    ],
)
def test_the_automatic_mesh(model, devices, want):
    assert devices_and_mesh(open_outline(model), devices, None)[1:] == want


def test_a_model_takes_the_automatic_mesh_of_the_devices_that_there_are(tmp_path):
    moejax.init(TINY).save(tmp_path / "model")
    for lm in (moejax.init(TINY, mesh="auto"), moejax.load(tmp_path / "model", mesh="auto")):
        assert dict(lm.mesh.shape) == {"data": 4, "expert": 2}  # it has two heads
    assert np.isfinite(lm.logits([1, 2])).all()

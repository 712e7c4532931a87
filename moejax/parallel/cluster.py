"""Which job a process belongs to, and which of its node's GPUs are its own. No service is ever asked."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from moejax.errors import MoejaxError, require_integer
from moejax.parallel.mesh import MAX_DEVICES

_DEFAULT_PORT = 8476
_ADDRESS = re.compile(r"(\[[\da-fA-F:]+\]|[\w.-]+)(?::(\d{1,5}))?")


class Job(NamedTuple):
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


def _number(variables: Mapping[str, str], name: str) -> int | None:
    if (text := variables.get(name, "").strip()) and not text.isdecimal():
        raise MoejaxError(f"{name} must be a whole number, not {text!r:.60}")
    return int(text) if text else None


def _announced(variables: Mapping[str, str]) -> Job:
    """The job as described by the first scheduler that has started several processes."""
    if (tasks := _number(variables, "SLURM_STEP_NUM_TASKS") or 1) > 1:  # set by srun, and not by sbatch alone
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
        port = 20000 + (_number(variables, "SLURM_JOB_ID") or 0) % 10000  # jobs may share a node
        return Job(f"{first}:{port}" if first else None, tasks, _number(variables, "SLURM_PROCID"))
    if (ranks := _number(variables, "OMPI_COMM_WORLD_SIZE") or 1) > 1:
        return Job(None, ranks, _number(variables, "OMPI_COMM_WORLD_RANK"))
    hosts, worker = variables.get("TPU_WORKER_HOSTNAMES", "").split(","), _number(variables, "TPU_WORKER_ID")
    if (slices := _number(variables, "MEGASCALE_NUM_SLICES") or 1) > 1:  # each lists, and numbers, only its own hosts
        first = variables.get("MEGASCALE_COORDINATOR_ADDRESS", "").partition(":")[0]  # its port is libtpu's
        own_slice = _number(variables, "MEGASCALE_SLICE_ID")
        if not hosts[0] or own_slice is None or worker is None:
            return Job(first or None)
        return Job(first or None, slices * len(hosts), own_slice * len(hosts) + worker)
    if len(hosts) > 1:
        return Job(hosts[0].strip().partition(":")[0], len(hosts), worker)
    return Job()


def find_job(given: Job, variables: Mapping[str, str]) -> Job | None:
    """Flags override JAX's variables, which override the scheduler's. None means that this process runs alone."""
    counts = (_number(variables, name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    sources = given, Job(variables.get("JAX_COORDINATOR_ADDRESS") or None, *counts), _announced(variables)
    job = Job._make(next((v for v in values if v is not None), None) for values in zip(*sources, strict=True))
    if job == Job() or job.processes == 1:
        return None
    if missing := [f"--{name.replace('_', '-')}" for name, value in job._asdict().items() if value is None]:
        raise MoejaxError(f"a job of several processes also needs {' and '.join(missing)}; --processes 1 runs alone")
    require_integer("the number of processes", job.processes, 1, MAX_DEVICES)
    require_integer(f"with {job.processes} processes, the process id", job.process_id, 0, (job.processes or 1) - 1)
    if not (address := _ADDRESS.fullmatch(job.coordinator or "")) or not 0 < int(address[2] or 1) < 1 << 16:
        raise MoejaxError(f"the coordinator must be HOST or HOST:PORT, not {job.coordinator!r:.80}")
    return job._replace(coordinator=f"{address[1]}:{address[2] or _DEFAULT_PORT}")


def _place_on_node(variables: Mapping[str, str]) -> tuple[int, int]:
    """This process's rank among those on its node, and how many they are."""
    if count := _number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE"):  # first, since to Slurm `mpirun` is one task a node
        return _number(variables, "OMPI_COMM_WORLD_LOCAL_RANK") or 0, count
    node = _number(variables, "SLURM_NODEID") or 0
    # "4(x2),3" is two nodes of four, and one of three.
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - int(nodes or 1)) < 0:
            return _number(variables, "SLURM_LOCALID") or 0, int(tasks)
    return 0, 1


def _visible_gpus(variables: Mapping[str, str]) -> int:
    if "CUDA_VISIBLE_DEVICES" in variables:
        return len([name for name in variables["CUDA_VISIBLE_DEVICES"].split(",") if name.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def own_gpus(variables: Mapping[str, str]) -> list[int] | None:
    """This process's equal share of the visible GPUs.

    None means that it takes them all, because it is alone on its node or the GPUs have been assigned already.
    """
    (rank, processes), gpus = _place_on_node(variables), _visible_gpus(variables)
    is_bound = variables.get("SLURM_GPUS_PER_TASK") or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")
    if variables.get("JAX_LOCAL_DEVICE_IDS") or is_bound or processes == 1 or gpus < processes:
        return None
    if gpus % processes:
        raise MoejaxError(f"{processes} processes cannot share a node's {gpus} GPUs evenly; set JAX_LOCAL_DEVICE_IDS")
    each = gpus // processes
    return list(range(rank * each, (rank + 1) * each))

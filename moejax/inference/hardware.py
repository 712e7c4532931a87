"""What the makers say of their devices."""

import os
import re
from functools import cache
from typing import NamedTuple

import jax

from moejax.errors import MoejaxError
from moejax.kernels.check.limits import measure_operations
from moejax.parallel import Partition

_GPU_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_GPUS_IN_A_NODE = 8


class Hardware(NamedTuple):
    backend: str
    kind: str  # a pattern for JAX's name of it
    gibibytes: float  # less what the runtime keeps
    gigabytes_per_second: float
    teraflops: float  # of dense products in bfloat16

    def available_bytes(self) -> int:
        """JAX takes three quarters of a GPU's memory unless it is told otherwise."""
        share = os.environ.get(_GPU_SHARE, "0.75") if self.backend == "gpu" else "1"
        if not re.fullmatch(r"0?\.\d+|1(\.0*)?", share):
            raise MoejaxError(f"{_GPU_SHARE} must be a number from 0 to 1, not {share!r:.60}")
        return int(float(share) * self.gibibytes * 2**30)

    def in_a_slice(self, count: int) -> int:
        """How many of `count` devices are taken to have fast links between them."""
        return _GPUS_IN_A_NODE if self.backend == "gpu" and count > _GPUS_IN_A_NODE else count


HARDWARE = {
    "v5e": Hardware("tpu", "TPU v5 lite|TPU v5e", 15.75, 819, 197),
    "v5p": Hardware("tpu", "TPU v5p?", 95, 2765, 459),
    "v6e": Hardware("tpu", "TPU v6 lite|TPU v6e", 31.25, 1640, 918),
    "a100": Hardware("gpu", "NVIDIA A100.*80GB.*", 79.2, 2039, 312),
    "a100-40": Hardware("gpu", "NVIDIA A100.*40GB.*", 39.4, 1555, 312),
    "h100": Hardware("gpu", "NVIDIA H100 80GB HBM3", 79.2, 3350, 989),
    "h200": Hardware("gpu", "NVIDIA H200", 139.8, 4800, 989),
    "rtx4090": Hardware("gpu", "NVIDIA GeForce RTX 4090", 23.6, 1008, 165),
}
# For planning, a host is taken to have two channels of DDR5-5600, and a disk four lanes of PCIe 4.
HOST_GIGABYTES_PER_SECOND, DISK_GIGABYTES_PER_SECOND = 89.6, 7
_measured = cache(measure_operations)


def peak_flops(partition: Partition) -> float | None:
    """The peak of all devices together. Unlisted devices are measured, but a CPU only with the cpu backend."""
    device, devices = partition.device, len(partition.replicated.device_set)
    if device.platform == "cpu":  # whose virtual devices share the host's cores
        hosts = jax.process_count() if partition.spans_processes else 1
        return hosts * _measured(device) if partition.kernels.backend == "cpu" else None
    listed = next((each for each in HARDWARE.values() if re.fullmatch(each.kind, device.device_kind)), None)
    return devices * (listed.teraflops * 1e12 if listed else _measured(device))

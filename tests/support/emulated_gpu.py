"""Running the `gpu` backend on a CPU: each launch is compiled by the real compiler, and its PTX is emulated.

The rest of a program is XLA's for the CPU. The compiler has a process of its own for each card, since the first
architecture that it compiles for sticks.
"""

import multiprocessing
import os
import re
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from jaxlib.xla_client import DeviceList

from moejax.kernels import Kernels, mosaic_gpu
from moejax.kernels.dispatch import Target
from tests.support.absent_devices import CARDS, absent_gpus, shared_bytes_of
from tests.support.ptx import run_kernel


@cache
def _absent(card):
    return absent_gpus(card, None)[0]


def _compile(card, module):
    """In the compiler's process. Gives the PTX and the host's code, which Mosaic only ever prints."""
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_HOST_LLVM="1")
    device, parsed = _absent(card), ir.Module.parse(module, make_ir_context())
    with tempfile.NamedTemporaryFile() as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
        device.client.compile(parsed, DeviceList((device,)), get_compile_options(1, 1))
        ptx, _, host_code = Path(printed.name).read_text().partition("; ModuleID")
    return ptx, host_code


def _end_with_parent():
    """A test that times out ends its process at once, and the compiler's would keep pytest's pipes open."""

    def watch():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@cache
def _compiler(card):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)


@cache
def _compiled(card, module):
    ptx, host_code = _compiler(card).submit(_compile, card, module).result()
    assert re.search(r"\.target sm_(\d+)", ptx)[1] == "{}{}".format(*CARDS[card][1])
    return ptx, host_code


@cache
def _plain_thread():
    """XLA's threads flush subnormal numbers to zero, as do any that they start. So this is started beforehand."""
    thread = ThreadPoolExecutor(1)
    thread.submit(int).result()
    return thread


def _wiring(module):
    """Which arguments the kernel takes, which of those its results start out as, and which results are returned."""
    (operands,) = re.findall(r"custom_call @mosaic_gpu\w*\((.*?)\)", module)
    aliases = re.findall(r"output_tuple_indices = \[(\d*)\], operand_index = (\d+)", module)
    returned = re.search(r"return (.*) :", module)[1].split(", ")
    return (
        [int(name.removeprefix("%arg")) for name in operands.split(", ")],
        {int(result or 0): int(operand) for result, operand in aliases},
        [int(re.fullmatch(r"%\d+(?:#(\d+))?", name)[1] or 0) for name in returned],
    )


@dataclass
class Emulation:
    card: str
    spoil: object = str  # changes each kernel's PTX, to seed a fault
    executed: dict = field(default_factory=lambda: defaultdict(Counter))  # by kernel and opcode, for each warp

    @property
    def kernels(self):
        return Kernels("gpu", Target(jax.devices("cpu")[0]))

    def call(self, launch, *operands):
        device = _absent(self.card)
        sharding = jax.sharding.SingleDeviceSharding(device)
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), operands)
        with jax.default_device(device):
            lowered = jax.jit(launch, keep_unused=True).lower(*shapes)
        results, structure = jax.tree.flatten(lowered.out_info)
        results = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results]
        start = partial(_plain_thread().submit, self._run, lowered.as_text(), results)

        def run(*arrays):
            return start(*map(np.asarray, arrays)).result()

        return structure.unflatten(
            jax.pure_callback(run, results, *jax.tree.leaves(operands), vmap_method="sequential")
        )

    def _run(self, module, results, *arrays):
        ptx, host_code = _compiled(self.card, module)
        taken, aliases, returned = _wiring(module)
        operands, results = [arrays[index] for index in taken], [results[at] for at in np.argsort(returned)]
        found, executed = run_kernel(self.spoil(ptx), host_code, operands, results, aliases, shared_bytes_of(self.card))
        self.executed[re.search(r"\.entry (\w+)_mosaic_gpu_kernel", ptx)[1]] += executed
        return [found[index] for index in returned]


@contextmanager
def emulating(card):
    emulation, capability = Emulation(card), "{}.{}".format(*CARDS[card][1])
    with mock.patch.object(mosaic_gpu, "capability", return_value=capability):
        if reason := mosaic_gpu.unavailable(Target(jax.devices("cpu")[0])):
            pytest.skip(reason)
        with mock.patch("moejax.kernels.mosaic_gpu.primitives.call_on_device", emulation.call):
            yield emulation

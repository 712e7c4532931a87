"""Compiles kernels to machine code for a GPU or TPU that is not there.

    python -m tests.support.absent_devices DEVICE MODEL OPERATION:MIX:TOKENS[:LAYERS] ...

DEVICE is such as h100 or v5e, or for a mesh h100:4 or v5e:4x4. With h100:64:8, only 8 of the 64 are on `expert`.
One process serves one device: the first architecture that JAX compiles for sticks. For a TPU, go through `compile_for`.
"""

import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import compiler
from jax.experimental import topologies
from jax.interpreters import mlir

from benchmarks.hlo_costs import sent_bytes
from moejax.api.model_loader import ModelLoader
from moejax.kernels import Kernels
from moejax.kernels.dispatch import Target
from moejax.parallel.mesh import make_mesh
from tests.support.checks import rehearse_checks
from tests.support.full_size import outline_of, rehearse_operation, whole_config

# Name, compute capability, multiprocessors, KiB of shared memory for a block.
CARDS = {
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 227),
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163),
    "rtx3090": ("NVIDIA GeForce RTX 3090", (8, 6), 82, 99),
    "b200": ("NVIDIA B200", (10, 0), 148, 227),
    "rtx5090": ("NVIDIA GeForce RTX 5090", (12, 0), 170, 99),
    "rtx4090": ("NVIDIA GeForce RTX 4090", (8, 9), 128, 99),
    "gb300": ("NVIDIA GB300", (10, 3), 152, 227),
    "thor": ("NVIDIA Thor", (11, 0), 20, 227),
    "gb10": ("NVIDIA GB10", (12, 1), 48, 99),
}
TPUS = {"v5e": "2x2", "v5p": "2x2x1", "v6e": "2x2"}  # the smallest slices
# Bytes that may spill. Registers are a little short with packed heads of 256, and with adapters on any card but Hopper.
_SPILLS = {"attention_cache_gradient": 16, "transposed_product": 56}
_DUMPS = "MOEJAX_TEST_DUMPS"
_COLLECTIVE = r" ((?:ragged-)?all-to-all|all-reduce|all-gather|reduce-scatter|collective-permute)(?:-start)?\("


def shared_bytes_of(card):
    """All cards but Hopper have the same kernels, which must therefore fit the smallest."""
    return (CARDS[card][3] if card == "h100" else min(kib for *_, kib in CARDS.values())) << 10


def absent_gpus(card, count):
    name, (major, minor), multiprocessors, shared_kib = CARDS[card]
    facts = {
        "core_count": multiprocessors, "fpus_per_core": 128, "clock_rate_ghz": 1.5, "threads_per_warp": 32,
        "threads_per_block_limit": 1024, "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535,
        "registers_per_core_limit": 2**16, "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 << 10, "shared_memory_per_block_optin": shared_kib << 10,
        "shared_memory_per_core": shared_kib + 1 << 10, "l2_cache_size": 40 << 20,
        "device_memory_size": 80 << 30, "memory_bandwidth": 2 * 10**12,
    }  # fmt: skip
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    description = (
        f'platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 minor: 10 }} '
        f"gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} "
        f"feature_extension: {extension} }} "
        'driver_version: "13.0.0" runtime_version: "13.0.0" '  # or no kernel of ours joins a CUDA graph
        + " ".join(f"{key}: {value}" for key, value in facts.items())
        + " }"
    )
    jax.devices()  # registers the CUDA plugin
    return topologies.get_topology_desc(card, "cuda", target_config=description, topology=f"1x1x{count or 1}").devices


def _absent_tpus(name, shape):
    # libtpu asks a cloud metadata address for its settings unless it is told not to. Hold it to that.
    if any(interface != "lo" for _, interface in socket.if_nameindex()) or os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        sys.exit("libtpu must run with TPU_SKIP_MDS_QUERY=1 under `unshare -n`")
    return topologies.get_topology_desc(f"{name}:{shape or TPUS[name]}", "tpu").devices


class Compiled(NamedTuple):
    log: str
    temporary_bytes: int
    bytes_per_device: int
    seconds: float
    programs: int
    collectives: dict[str, int]
    kernels: dict[str, str]
    launches: list[
        list[int]
    ]  # of each program, how many each of its CUDA graphs has. Alone, a launch is a graph of one
    exchanged: dict[str, float]  # bytes that a device sends, by the collective and the size of its groups


def compile_for(device, model, cases, **settings):
    command = ["-m", "tests.support.absent_devices", device, model, *cases]
    settings |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0", "PYTHONUNBUFFERED": "1"}
    if device.partition(":")[0] in TPUS:
        assert os.environ.get("MOEJAX_TPU_PYTHON"), "set MOEJAX_TPU_PYTHON (see docs/testing.md)"
        command = ["unshare", "-n" if os.geteuid() == 0 else "-rn", os.environ["MOEJAX_TPU_PYTHON"], *command]
        settings |= {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-4"}
        settings |= {"TPU_WORKER_HOSTNAMES": "localhost", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    else:
        command, settings = (
            [sys.executable, *command],
            settings | dict.fromkeys(["MOSAIC_GPU_DUMP_PTXAS", "MOSAIC_GPU_DUMP_HOST_LLVM"], "1"),
        )
    done = subprocess.run(
        command, env=os.environ | settings, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout[-3000:]
    reports = re.findall(r"^compiling (\S+)\n(.*?)^compiled ([^\n]+)", done.stdout, re.MULTILINE | re.DOTALL)
    assert [case for case, _, _ in reports] == list(cases)
    return {case: Compiled(log, **json.loads(facts)) for case, log, facts in reports}


def most_shared_bytes(log):
    """That any launch asks for. Without a device, the compiler lets every card have an H100's."""
    return max(map(int, re.findall(r"call .*@mosaic_gpu_\w*kernel\w*\(ptr %0(?:, i32 (\d+)){10}", log)))


def assert_compiles_well(devices, model, cases):
    config, device, results = whole_config(model), devices.partition(":")[0], compile_for(devices, model, cases)
    for case, (log, temporary_bytes, *_) in results.items():
        # A layer's experts take 6 bytes for each of these in bfloat16. Activations grow with the tokens.
        weights = config.expert_count * config.expert_width * config.hidden_size
        assert temporary_bytes < weights * (2 if int(case.split(":")[2]) > 128 else 0.25), case
        assert all(int(words) <= 2**20 for words in re.findall(r"copies packed words: (\d+)", log)), case
        if device in CARDS:
            major, minor = CARDS[device][1]
            assert set(re.findall(r"for '(sm_\d+)", log)) == {f"sm_{major}{minor}"}, case
            spills = re.findall(r"properties for (\w+)_mosaic_gpu_kernel\s.*? (\d+) bytes spill stores", log, re.DOTALL)
            assert spills, case
            assert all(int(size) <= _SPILLS.get(name, 0) for name, size in spills), (case, spills)
            assert most_shared_bytes(log) <= shared_bytes_of(device), case
            assert "Potential Performance Loss" not in log, case
            if case.startswith("experts:Q"):
                assert ("wgmma_product" in log) == (device == "h100"), case
    return results


def count_bundles(device, types):
    """For 16 tokens times a tile of 256 rows and 2,048 columns, in each type."""
    with tempfile.TemporaryDirectory() as folder:
        dump = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
        compile_for(device, "30b", [f"tile:{name}:16" for name in types], LIBTPU_INIT_ARGS=dump)
        reports = sorted(Path(folder).glob("*product*schedule-analysis_final_bundles.txt"))  # named by time
        counts = [int(re.search(r"total scheduled bundles: +(\d+)", report.read_text())[1]) for report in reports]
    return dict(zip(types, counts, strict=True))


def _loader(devices):
    name, shape, expert, *_ = *devices.split(":"), "", ""
    found = _absent_tpus(name, shape) if name in TPUS else absent_gpus(name, shape)
    peers = int(expert or len(found)) if shape else 1
    mesh = make_mesh({"data": len(found) // peers, "expert": peers}, found) if shape else None
    return ModelLoader(Kernels("tpu" if name in TPUS else "gpu", Target(found[0], peers=peers)), mesh, None)


@contextmanager
def _without_callbacks():
    """A call to the host is compiled as usual, but an absent card has no backend that could be given its function."""
    compile_and_load = compiler.backend_compile_and_load
    with (
        mock.patch.object(mlir.ModuleContext, "get_backend"),
        mock.patch.object(compiler, "backend_compile_and_load", lambda *given: compile_and_load(*given[:4], ())),
    ):
        yield


def _rehearse(loader, model, name, mix, tokens, layers=None):
    outline = outline_of(model, mix, layers=int(layers) if layers else None if name.startswith("whole") else 2)
    partition = loader.partition(outline)
    with jax.default_device(partition.device), _without_callbacks() if name == "offloaded_step" else nullcontext():
        if name in ("self_check", "report"):
            return rehearse_checks(partition, outline, name)
        return rehearse_operation(partition, outline, name, int(tokens))


def _launches(folder):
    """What XLA lists of its programs since it was last asked. A branch counts as one, whatever is inside."""
    found = []
    for listing in sorted(Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")) if folder else []:
        graphs = re.split(r"^\d+: ", listing.read_text(), flags=re.MULTILINE)[1:]
        found.append(
            [len(re.findall(r"^    \d+: ", g, re.MULTILINE)) if g.startswith("kCommandBuffer") else 1 for g in graphs]
        )
        listing.unlink()
    return found


def _exchanged(done, texts, peers, config):
    """Under uniform routing, a token needs a device unless all its experts are elsewhere."""
    elsewhere = config.expert_count - config.expert_count // peers
    needed = 1 - math.comb(elsewhere, config.experts_per_token) / math.comb(
        config.expert_count, config.experts_per_token
    )
    by_program, total = {key: sent_bytes(text, needed) for key, text in texts.items()}, Counter()
    for call in done.calls:
        total.update(by_program[id(call)])
    return total


def count_launches(device, model, cases):
    with tempfile.TemporaryDirectory() as folder:
        results = compile_for(device, model, cases, XLA_FLAGS=f"--xla_dump_to={folder}", **{_DUMPS: folder})
    return [result.launches for result in results.values()]


def main(devices, model, *cases):
    loader = _loader(devices)
    for case in cases:
        print("compiling", case, flush=True)
        start = time.perf_counter()
        done = _rehearse(loader, model, *case.split(":"))
        seconds, texts = time.perf_counter() - start, {id(program): program.as_text() for program in done.programs}
        for shape in re.findall(r"= u32\[([\d,]+)\]\S* (?:copy|reshape|transpose)\(", "".join(texts.values())):
            print("copies packed words:", math.prod(map(int, shape.split(","))))
        facts = {
            "temporary_bytes": done.temporary_bytes,
            "bytes_per_device": done.peak_bytes,
            "seconds": seconds,
            "programs": len(texts),
            "collectives": Counter(name for call in done.calls for name in re.findall(_COLLECTIVE, texts[id(call)])),
            "kernels": loader.kernels.used,
            "exchanged": _exchanged(done, texts, loader.kernels.target.peers, whole_config(model)),
            "launches": _launches(os.environ.get(_DUMPS)),
        }
        print("compiled", json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

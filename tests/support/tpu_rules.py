"""What can be said of a TPU kernel with jaxlib alone: that it lowers to Mosaic, and avoids what the compiler rejects.

The rules come from small kernels that the compiler was seen to reject, and for a v4 from what JAX's own tests skip.
A kernel that keeps them may still be rejected.
"""

import base64
import json
import math
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.mlir import ir, passmanager
from jax.interpreters.mlir import make_ir_context
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from jaxlib.mosaic.python import tpu

from moejax.kernels import Kernels
from moejax.kernels.dispatch import Target
from moejax.parallel import MeshPartition
from moejax.parallel.mesh import AXES

# The device's kind, and the VMEM that a kernel gets unasked. For a v4 and a 7x, that is taken to be the least seen.
CHIPS = {
    "v4": ("TPU v4", 16 << 20),
    "v5e": ("TPU v5 lite", 16 << 20),
    "v6e": ("TPU v6 lite", 32 << 20),
    "7x": ("TPU7x", 16 << 20),
}
SUBLANES, LANES = 8, 128


@dataclass(frozen=True)
class AbsentTpu:
    device_kind: str
    platform: str = "tpu"


def absent_kernels(chip, count=None):
    return Kernels("tpu", Target(AbsentTpu(CHIPS[chip][0]), peers=count or 1))


def absent_mesh(chip, count=None, data=1):
    sizes, names = ((data, count), AXES) if count else ((), ())
    device = AbstractDevice(CHIPS[chip][0], num_cores=1, platform="tpu")
    return AbstractMesh(sizes, names, (AxisType.Auto,) * len(names), abstract_device=device)


def _operations(root, *names):
    found = []

    def visit(operation):
        if not names or operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


def _vectors(operations):
    return [
        (op, op.results[0].type) for op in operations if op.results and isinstance(op.results[0].type, ir.VectorType)
    ]


def float16(kernel):
    if any(str(vector.element_type) == "f16" for _, vector in _vectors(_operations(kernel))):
        yield "it holds float16"


def narrow_shifts(kernel):
    for _, vector in _vectors(_operations(kernel, "arith.shli", "arith.shrsi", "arith.shrui")):
        if vector.element_type.width != 32:
            yield f"it shifts {vector.element_type.width}-bit integers"


def long_gathers(kernel):
    for gather in _operations(kernel, "tpu.dynamic_gather"):
        shape = gather.operands[0].type.shape
        reach = [SUBLANES] * (len(shape) - 1) + [LANES]
        yield from (f"it gathers among {shape[a]}" for a in gather.attributes["dimensions"] if shape[a] > reach[a])


def sublane_gathers(kernel):
    for gather in _operations(kernel, "tpu.dynamic_gather"):
        if list(gather.attributes["dimensions"]) != [gather.operands[0].type.rank - 1]:
            yield "it gathers across sublanes"


def interleaved_lanes(kernel):
    for reshape, vector in _vectors(_operations(kernel, "vector.shape_cast", "tpu.reshape")):
        last = math.prod(reshape.operands[0].type.shape[-1:])
        if last > 1 and last % LANES and math.prod(vector.shape[-1:]) > last:
            yield f"it merges an axis of {last} into the lanes"


def _buffer_bytes(value):
    """In whole registers."""
    if not isinstance(value.type, ir.MemRefType) or "vmem" not in str(value.type.memory_space):
        return 0
    shape = [1, 1, *value.type.shape]
    rows_in_register = SUBLANES * 32 // value.type.element_type.width
    return 4 * SUBLANES * LANES * math.prod(shape[:-2]) * -(-shape[-2] // rows_in_register) * -(-shape[-1] // LANES)


def vmem_bytes(kernel):
    """A lower bound, since it leaves out intermediate values. Blocks count twice: the next is fetched meanwhile."""
    (entry,) = (op for op in _operations(kernel, "func.func") if "scratch_operands" in op.attributes)
    buffers = list(map(_buffer_bytes, entry.regions[0].blocks[0].arguments))
    blocks = len(buffers) - entry.attributes["scratch_operands"].value
    scoped = sum(_buffer_bytes(op.results[0]) for op in _operations(kernel, "memref.alloca"))
    return 2 * sum(buffers[:blocks]) + sum(buffers[blocks:]) + scoped


def _vmem_capacity(chip):
    with use_abstract_mesh(absent_mesh(chip)):
        return pltpu.get_tpu_info().vmem_capacity_bytes


def _faults(settings, chip):
    with make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # as its operations are while they are serialized
        module = ir.Module.parse(base64.b64decode(settings["custom_call_config"]["body"]))
        passmanager.PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
        kernel = module.operation
        kernel.verify()
        rules = [float16, narrow_shifts, long_gathers, interleaved_lanes] + [sublane_gathers] * (chip == "v4")
        faults = {fault for rule in rules for fault in rule(kernel)}
        allowed = next((int(each["size"]) for each in settings.get("scoped_memory_configs", [])), CHIPS[chip][1])
        if allowed > (capacity := _vmem_capacity(chip)):
            faults.add(f"it asks for {allowed >> 20} MiB of VMEM, and there are {capacity >> 20}")
        if (needed := vmem_bytes(kernel)) > allowed / 2:
            faults.add(f"it takes {needed / 2**20:.1f} MiB of VMEM, over half of {allowed >> 20}")
    return faults


def lower(chip, function, operands, count=None):
    with use_abstract_mesh(absent_mesh(chip, count)):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("tpu",))


def lowered_programs(mesh, function):
    """Of all that `function()` would compile, and run on arrays that are only shapes."""
    lowered = []

    def lower_only(partition, program, fixed, *operands, shardings=None, donated=()):
        def shaped(like, sharding=None):
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding or partition.sharding_of(like))

        shardings = partition.replicated if shardings is None else shardings
        traced = jax.jit(lambda *all_: program(*all_), out_shardings=shardings).trace(
            *jax.tree.map(shaped, (fixed, *operands))
        )
        lowered.append(traced.lower(lowering_platforms=("tpu",)))

        def with_sharding(sharding, results):
            return jax.tree.map(lambda like: shaped(like, sharding), results)

        return lambda *_: jax.tree.map(
            with_sharding, shardings, lowered[-1].out_info, is_leaf=lambda node: node is None
        )

    anywhere = mock.patch.object(MeshPartition, "cache_sharding", return_value=None)  # `zeros` takes no abstract mesh
    with use_abstract_mesh(mesh), anywhere, mock.patch("moejax.decoder.programs.compile_program", lower_only):
        function()
    return lowered


def broken_rules(chip, lowered):
    calls = _operations(lowered.compiler_ir().operation, "stablehlo.custom_call")
    kernels = {
        c.attributes["backend_config"].value
        for c in calls
        if c.attributes["call_target_name"].value == "tpu_custom_call"
    }
    assert kernels, "there is no TPU kernel in it"
    return {fault for settings in kernels for fault in _faults(json.loads(settings), chip)}


@contextmanager
def watching_for_races(capfd):
    """Interprets kernels on two cores, with NaN in memory that was never written. Older JAX only prints a race."""
    try:
        with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)):
            yield
    finally:
        pltpu.reset_tpu_interpret_mode_state()
    assert "RACE DETECTED" not in capfd.readouterr().out, "two cores race"

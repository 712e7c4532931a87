"""Matrix products, and the loads and stores of their fragments.

A warp holds a matrix as tiles of 8 x 8. Of each tile, lane l has row l // 4, and the two columns from 2 * (l % 4).
"""

import ml_dtypes
import numpy as np

from tests.support.ptx.host import THREADS
from tests.support.ptx.memory import WARP
from tests.support.ptx.program import Fault, instruction
from tests.support.ptx.transfers import shared_address, swizzled

_FRAGMENTS = r"\.sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared(?:::cta)?\.b16"
_SWIZZLES = {1: 128, 2: 64, 3: 32}  # bytes, by a descriptor's top two bits


def _tiles(machine, registers, kind="bf16x2"):
    """[warps, registers, 8, 8]"""
    return np.stack([machine.read(register, kind).reshape(-1, 8, 8) for register in registers], axis=1)


def _left_operand(machine, registers):
    """[warps, 16, 16]. The tiles go down first, and then across."""
    return np.float32(_tiles(machine, registers)).reshape(-1, 2, 2, 8, 8).transpose(0, 2, 3, 1, 4).reshape(-1, 16, 16)


def _by_register(matrices):
    """From [warps, 16, columns] to [registers, threads]. A register has one column, and the tiles go down first."""
    split = matrices.reshape(len(matrices), 2, 8, -1, 4, 2)  # warp, half, row, tile, pair, column
    return split.transpose(3, 1, 5, 0, 2, 4).reshape(-1, len(matrices) * WARP)


def _row_addresses(machine, address, tiles):
    """The first lanes each name one row of a tile."""
    naming = machine.threads % WARP < 8 * tiles
    return machine.threads[naming], shared_address(machine, address)[naming]


@instruction(f"ldmatrix{_FRAGMENTS}", together=True)
def load_fragments(machine, results, address, transposed):
    rows = machine.shared.load(*_row_addresses(machine, address, len(results)), 2, 8)
    tiles = rows.view(ml_dtypes.bfloat16).reshape(-1, len(results), 8, 8)
    for index, register in enumerate(results):
        machine.write(register, "bf16x2", (tiles[:, index].mT if transposed else tiles[:, index]).ravel())


@instruction(f"stmatrix{_FRAGMENTS}", together=True)
def store_fragments(machine, address, sources, transposed):
    tiles = _tiles(machine, sources).view(np.uint16)
    rows = (tiles.mT if transposed else tiles).reshape(-1, 8)
    machine.shared.store(*_row_addresses(machine, address, len(sources)), rows)


@instruction(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", together=True)
def transpose_fragment(machine, result, source):
    machine.write(result, "bf16x2", _tiles(machine, [source]).mT.ravel())


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32", together=True)
def multiply_in_warps(machine, results, a, b, addends):
    right = np.float32(_tiles(machine, b)).mT.reshape(-1, 16, 8)
    sums = _by_register(_left_operand(machine, a) @ right) + [machine.read(addend, "f32") for addend in addends]
    for register, values in zip(results, sums, strict=True):
        machine.write(register, "f32", values)


def _from_descriptor(machine, descriptor, size, transposed):
    """[blocks, size, 16] from shared memory, where the 16 are summed over. They lie together unless `transposed`."""
    bits = machine.read(descriptor, "b64")[::THREADS, None, None]
    start, leading, stride = (((bits >> shift) % 2**14 << 4).astype(int) for shift in (0, 16, 32))
    if not (width := _SWIZZLES.get(int(bits.flat[0] >> 62))):
        raise Fault("only swizzled operands of wgmma are emulated")
    lines, along = np.ogrid[:16, : 2 * size : 16] if transposed else np.ogrid[:size, :32:16]  # along a line, in bytes
    addresses = swizzled(
        start + lines // 8 * stride + lines % 8 * width + along // width * leading + along % width, width
    )
    threads = machine.threads[::THREADS].repeat(addresses[0].size)
    values, places = machine.shared.hold(threads, addresses.ravel())
    machine.wgmma_operands.append((threads, machine.wgmma_groups[threads] + 1, places))
    matrices = np.float32(values.view(ml_dtypes.bfloat16)).reshape(*addresses.shape[:2], -1)
    return matrices.mT if transposed else matrices


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k16\.f32\.bf16\.bf16", together=True)
def multiply_in_blocks(machine, results, a, b, accumulates, sign_of_a, sign_of_b, *transposed, columns):
    if isinstance(a, tuple):
        left = _left_operand(machine, a).reshape(-1, 64, 16)
    else:
        left = _from_descriptor(machine, a, 64, transposed[0] == "1")
    right = _from_descriptor(machine, b, int(columns), transposed[-1] == "1").mT
    products = _by_register((int(sign_of_a) * int(sign_of_b) * left @ right).reshape(-1, 16, int(columns)))
    keeps, group = machine.read(accumulates, "pred"), machine.wgmma_groups[machine.threads] + 1
    for register, values in zip(results, products, strict=True):
        earlier = machine.bits(register).astype(np.uint32).view(np.float32)  # which another wgmma may still be writing
        machine.write(register, "f32", np.where(keeps, earlier + values, values))
        machine.mark_unfinished(register, group.copy())


@instruction(r"wgmma\.fence\.sync\.aligned", together=True)
def fence_registers(machine):
    """Writes to registers are never late here."""


@instruction(r"wgmma\.commit_group\.sync\.aligned", together=True)
def commit_products(machine):
    machine.wgmma_groups[machine.threads] += 1


@instruction(r"wgmma\.wait_group\.sync\.aligned", together=True)
def wait_for_products(machine, may_remain):
    own, left = machine.threads, []
    machine.finished_groups[own] = np.maximum(machine.finished_groups[own], machine.wgmma_groups[own] - int(may_remain))
    for threads, groups, places in machine.wgmma_operands:
        done = groups <= machine.finished_groups[threads]
        machine.shared.release(threads[done], places[done])
        if not done.all():
            left.append((threads[~done], groups[~done], places[~done]))
    machine.wgmma_operands = left

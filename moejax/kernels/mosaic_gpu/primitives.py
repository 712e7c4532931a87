"""Launching, loading and multiplying. The stand-ins are for what the interpreter of `moejax check` lacks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector
from jaxtyping import BFloat16, UInt32

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu import generation

ROWS = 64  # of a tensor-core product's left operand
STEP = 16  # columns that it sums over at once
LINE = 128  # elements of a vector that gives one to each thread of a block
BOTH_HALVES = 0x00010001
RESULT = plgpu.Layout.WGMMA  # also the layout of every left operand here
RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)
SWIZZLE_WIDTH = 64
SWIZZLED = plgpu.TilingTransform((8, SWIZZLE_WIDTH)), plgpu.SwizzleTransform(2 * SWIZZLE_WIDTH)  # type: ignore[abstract]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def call_on_device(launch: Callable[..., Any], *operands: Any) -> Any:
    """Every kernel starts here, as a function of arrays alone. The tests put their emulator in its place."""
    return launch(*operands)


def launch(
    target: Target,
    name: str,
    body: Callable[..., None],
    grid: Sequence[int],
    results: Any,
    scratch: Sequence[Any] = (),
    in_place: bool = False,
) -> Callable[..., Any]:
    """The body gets its place in the grid first. All of it is launched on one axis: only that one may pass 65,535.

    With `in_place` it may write to its first operand, which is given back after the results.
    """

    def start(*operands: Any) -> Any:
        changed = [jax.tree.map(jax.new_ref, operands[0])] if in_place else []

        def kernel(*refs: Any) -> None:
            rest, place = lax.axis_index("block"), []
            for size in reversed(grid):
                place.append(lax.rem(rest, size))
                rest = lax.div(rest, size)
            body(place[::-1], *changed, *refs)

        kernel.__name__ = name
        found = plgpu.kernel(
            kernel,
            out_type=results,
            scratch_types=scratch,
            grid=(math.prod(grid),),
            grid_names=("block",),
            interpret=plgpu.InterpretGPUParams() if target.interpret else None,
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True),
            kernel_name=name,
        )(*operands[len(changed) :])
        return (found, jax.tree.map(jax.freeze, changed[0])) if in_place else found

    return partial(call_on_device, start)


def load(ref: Any, layout: Any = RESULT) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _line_layout(length: int) -> Any:
    return plgpu.Layout.WG_STRIDED((length,), vec_size=math.gcd(4, length // LINE))


def load_line(ref: Any) -> Array:
    """A vector of whole lines, spread over the block's threads."""
    return load(ref, _line_layout(ref.shape[0]))


def summed_line(parts: Any, *where: Any) -> Array:
    """Loads and adds up the parts of a product that was split among blocks."""
    first, *rest = (load_line(parts.at[split, *where]) for split in range(parts.shape[0]))
    return sum(rest, first)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


def numbered_line(length: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=_line_layout(length))


def store(ref: Any, value: Array) -> None:
    """From JAX 0.12 on, an assignment refuses to write parts of sectors, as bfloat16 results do."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)


def load_transposed(ref: Any) -> Array:
    return plgpu.layout_cast(load(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED), RESULT)


def store_transposed(ref: Any, value: Array) -> None:
    store(ref.transpose((1, 0)), plgpu.layout_cast(value.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED))


def zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), RESULT)


def across(per_row: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (ROWS, columns), [0]), RESULT)


def down(per_column: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, (ROWS, len(per_column)), [1]), RESULT)


def mma(target: Target, total: Array, a: Array, b: Array) -> Array:
    if target.interpret:
        return total + jnp.dot(a, b, preferred_element_type=jnp.float32)
    left = plgpu.Layout.MMA_LHS(jnp.bfloat16)

    @plgpu.inline_mgpu(arg_types=(RESULT,), return_type=plgpu.ShapeDtypeStruct(a.shape, a.dtype, left))
    def as_left(_: Any, fragment: Any) -> Any:  # the two layouts hold the same registers, but Pallas has no such cast
        registers = fragment.registers.reshape(left.to_mgpu().registers_shape(a.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=left.to_mgpu(), _is_signed=None)

    return plgpu.mma(total, as_left(a), b)


def wgmma(target: Target, total: Any, a: Array, b: Any) -> None:
    if not target.interpret:
        plgpu.wgmma(total, a, b)
        return

    def through_shared_memory(staged: Any) -> None:  # the interpreter takes no operand from registers
        staged[...] = a
        plgpu.commit_smem()
        plgpu.wgmma(total, staged, b)
        plgpu.wgmma_wait(0)

    pl.run_scoped(through_shared_memory, plgpu.SMEM(a.shape, a.dtype))


def stage(target: Target, shared: Any, value: Array) -> None:
    """Stores a value in swizzled shared memory, as an operand of `add_product`."""
    shared[...] = value
    if generation(target) == "hopper":
        plgpu.commit_smem()


def add_product(target: Target, total: Array, a: Any, shared: Any) -> Array:
    """`total + a @ shared` on any card. `a` is in registers, or in shared memory too."""
    if target.interpret:
        return mma(target, total, a[...], shared[...])
    if generation(target) == "hopper":
        return pl.run_state(lambda sums: plgpu.wgmma(sums, a, shared))(plgpu.ACC.init(total))
    if isinstance(a, Array):
        return mma(target, total, a, load(shared, RIGHT))
    width = min(a.shape[1], LINE)  # of more, the compiler would load too much at once for the registers

    def add_line(line: Array, total: Array) -> Array:
        own = pl.ds(pl.multiple_of(line * width, width), width)
        return mma(target, total, load(a.at[:, own]), load(shared.at[own], RIGHT))

    return lax.fori_loop(0, a.shape[1] // width, add_line, total)


def window(shape: Sequence[int | None], index: Callable[..., Any], swizzled: bool = True) -> Any:
    """What each step of a pipeline has fetched into shared memory."""
    transforms = SWIZZLED if swizzled else ()
    return plgpu.BlockSpec(shape, index, transforms=transforms, oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def swizzled_space(columns: int) -> Any:
    return plgpu.SMEM((ROWS, columns), jnp.bfloat16, transforms=SWIZZLED)


def look_up(target: Target, table: Any, indices: UInt32[Array, "64 8"]) -> UInt32[Array, "64 8"]:
    """A gather from shared memory, which Pallas has no operation for."""
    if target.interpret:
        return table[...][indices]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), RESULT), return_type=plgpu.ShapeDtypeStruct(indices.shape, jnp.uint32, RESULT)
    )
    def gather(_: Any, words: Any, fragment: Any) -> Any:
        registers = fragment.registers.copy()
        for at, column in np.ndindex(registers.size, 2):
            index = arith.index_castui(ir.IndexType.get(), vector.extract(fragment.registers.flat[at], [], [column]))
            registers.flat[at] = vector.insert(memref.load(words, [index]), registers.flat[at], [], [column])
        return mgpu.FragmentedArray(_registers=registers, _layout=fragment.layout, _is_signed=False)

    return gather(table, indices)


class MaskedBits(NamedTuple):
    words: UInt32[Array, "64 8"]
    mask: int  # for each half of a word


def as_pairs(target: Target, base: float, parts: Sequence[MaskedBits]) -> BFloat16[Array, "64 16"]:
    """ORs the parts into the bits of `base`, and reads each word as two numbers.

    Pallas has no cast that changes width, and compiles the mask and the OR to two instructions
    where one will do, so this is MLIR.
    """
    base_bits = int(np.array(base, jnp.bfloat16).view(np.uint16)) * BOTH_HALVES
    if target.interpret:
        words = sum(part.words & jnp.uint32(part.mask * BOTH_HALVES) for part in parts) | jnp.uint32(base_bits)
        by_thread = lax.bitcast_convert_type(words, jnp.bfloat16).reshape(ROWS, 4, 2, 2)
        return by_thread.swapaxes(1, 2).reshape(ROWS, STEP)

    @plgpu.inline_mgpu(
        arg_types=(RESULT,) * len(parts), return_type=plgpu.ShapeDtypeStruct((ROWS, STEP), jnp.bfloat16, RESULT)
    )
    def merge(_: Any, *fragments: Any) -> Any:
        i32, pairs = ir.IntegerType.get_signless(32), []
        for column, row in np.ndindex(2, 2):
            word = mgpu.c(base_bits, i32)
            for part, fragment in zip(parts, fragments, strict=True):
                bits = vector.extract(fragment.registers.flat[row], [], [column])
                instruction = f"lop3.b32 $0, $1, {part.mask * BOTH_HALVES}, $2, 0xEA;"
                word = llvm.inline_asm(i32, [bits, word], instruction, "=r,r,r")
            pairs.append(mgpu.utils.bitcast(word, ir.VectorType.get((2,), ir.BF16Type.get())))
        registers = np.array(pairs, object).reshape(RESULT.to_mgpu().registers_shape((ROWS, STEP)))
        return mgpu.FragmentedArray(_registers=registers, _layout=RESULT.to_mgpu(), _is_signed=None)

    return merge(*(part.words for part in parts))

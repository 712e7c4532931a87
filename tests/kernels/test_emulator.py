"""The emulator of PTX must notice what would go wrong on a card. Each test seeds a fault in a real kernel's code."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from moejax.kernels.check.cases import Matrix
from moejax.kernels.check.comparing import compare
from moejax.kernels.check.mixer_trials import Attention
from moejax.kernels.check.product_trials import Products
from moejax.kernels.tiles import Tiling
from tests.support.emulated_gpu import emulating

pytestmark = pytest.mark.slow
# Both go round their pipelines more often than those have stages.
PRODUCT = Products("matmul", (Matrix("Q4_K", (2, 64, 1280)),), 2, 1, tiling=Tiling(8, 1, stages=2))
TRANSPOSED = Products("input_gradient", (Matrix("Q4_K", (2, 256, 256)),), 5, 1)
ATTENTION = Attention(1, 8, 8, 1, 128, 128)
TRIALS = {"product": PRODUCT, "transposed": TRANSPOSED, "attention": ATTENTION}
MASK = str(0x000F000F)


def without(pattern):
    return lambda ptx: re.sub(rf"(@\S+\s+)?{pattern}[^;]*;", "", ptx)


def changed(old, new):
    return lambda ptx: re.sub(old, new, ptx, count=1)


def moved(opcode, offset):
    return changed(rf"({opcode}[^;]*\[%\w+)[^\]]*", rf"\1+{offset}")


def complaint(card, trial, spoil):
    """The emulator's, or else how far off the results are."""
    with emulating(card) as emulation:
        case, kernels = trial.case(), emulation.kernels
        kernels.target = replace(kernels.target, tiling=trial.tiling)
        emulation.spoil = spoil
        try:
            weights = jax.tree.map(kernels.place, case.weights, is_leaf=lambda node: hasattr(node, "planes"))
            jax.block_until_ready(
                jax.jit(lambda *operands: case.function(kernels, 0, *operands))(weights, *case.operands)
            )
        except jax.errors.JaxRuntimeError as error:
            return str(error).rpartition("Fault: ")[2]


@pytest.mark.parametrize(
    ("card", "trial", "spoil", "message"),
    [
        ("h100", "product", str, None),
        ("h100", "product", changed(r"lop3\.b32", "lop4.b32"), "unknown instruction lop4.b32"),
        ("h100", "product", changed(r"cvt\.rn\.", "cvt.rz."), "unknown instruction cvt.rz."),
        ("h100", "product", without(r"bar\.sync"), "with no barrier in between"),
        ("h100", "product", without(r"wgmma\.wait_group"), "before the wait for a wgmma"),
        (
            "h100",
            "product",
            changed(r"mbarrier\.try_wait\S* (\w+)[^;]*", r"setp.eq.b32 \1, 0, 0"),
            "before the wait for a copy",
        ),
        ("h100", "product", changed(r"(mbarrier\.arrive[^;]*), %r\d+;", r"\1, 1;"), "a hang"),
        (
            "h100",
            "product",
            moved("ld.global", 64),
            "global memory is out of bounds",
        ),
        ("h100", "product", moved("ld.global", 1), "misaligned"),
        (
            "h100",
            "product",
            moved("ld.shared", 240000),
            "shared memory is out of bounds",
        ),
        ("h100", "product", lambda ptx: ptx.replace("%ctaid.x", "0"), "one block touches global memory that another"),
        ("h100", "transposed", without(r"fence\.proxy\.async"), "no fence.proxy.async"),
        ("h100", "attention", without(r"wgmma\.wait_group"), "is read before the wait for the wgmma"),
        ("a100", "attention", str, None),
        ("a100", "attention", without(r"cp\.async\.wait_group"), "before the wait for a copy"),
        ("a100", "attention", without(r"bar\.sync"), "with no barrier in between"),
        ("a100", "transposed", without(r"bar\.sync"), "with no barrier in between"),
    ],
)
def test_a_seeded_fault_is_named(card, trial, spoil, message):
    found = complaint(card, TRIALS[trial], spoil)
    assert found is None if message is None else message in str(found)


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_a_wrong_bit_in_a_mask_changes_the_result(card):
    with emulating(card) as emulation:
        target, tiling = emulation.kernels.target, PRODUCT.tiling if card == "h100" else None
        honest = compare(target, PRODUCT.case(), tiling).nmse
        emulation.spoil = changed(MASK, str(int(MASK) - 8))
        assert compare(target, PRODUCT.case(), tiling).nmse > 20 * honest


@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.parametrize("name", ["Q4_K", pytest.param("Q8_0", marks=pytest.mark.exhaustive)])
def test_the_transposed_product_takes_about_as_many_instructions_as_the_forward_one(card, name):
    """Counted as they run, for 64 tokens. The difference between two sizes leaves out a block's start and end."""

    def instructions(operation, rows, columns):
        with emulating(card) as emulation:
            trial = Products(operation, (Matrix(name, (1, rows, columns)),), 64, 1)
            tiling = Tiling(64, 2, stages=2 if card == "h100" else 0)
            assert compare(emulation.kernels.target, trial.case(), tiling).fault is None
        return sum(counts.total() for counts in emulation.executed.values())

    forward = instructions("matmul", 128, 1536) - instructions("matmul", 128, 1024)
    backward = instructions("input_gradient", 512, 256) - instructions("input_gradient", 256, 256)
    print(card, name, *(np.round(32 * count / (128 * 512), 2) for count in (forward, backward)))
    assert backward <= 1.3 * forward

"""Compiling all that the self-check or a report would run, both kernel and reference, for a device that is absent."""

import time
from dataclasses import replace
from functools import partial
from unittest import mock

import jax

from moejax.api.starting import check_kernels
from moejax.kernels import Kernels
from moejax.kernels.check import self_check
from moejax.kernels.check.comparing import Outcome, program_of
from moejax.kernels.check.suite import shape_for, tiling_checks, unpacking_checks, weightless_checks
from moejax.kernels.tiles import expert_tiling, neighbours
from moejax.quant import GPU_TILES, PackedWeight
from moejax.quant.converting import to_layout
from tests.support.full_size import abstract_model
from tests.support.rehearsal import Rehearsal


def _compile(rehearsal, partition, target, case, tiling=None, turns=1):
    def is_packed(node):
        return isinstance(node, PackedWeight)

    def tiled(weight):
        return jax.eval_shape(partial(to_layout, layout=GPU_TILES), weight) if is_packed(weight) else weight

    arms = [
        (Kernels("reference", target), case.weights, 1),
        (Kernels("gpu", replace(target, tiling=tiling)), jax.tree.map(tiled, case.weights, is_leaf=is_packed), turns),
    ]
    for kernels, weights, count in arms:
        start = time.perf_counter()
        operands = jax.tree.map(
            lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=partition.replicated),
            (weights, *case.operands),
        )
        with jax.default_device(target.device):
            rehearsal.calls.append(program_of(kernels, case, count).lower(*operands).compile())
        print(f"checked {kernels.backend} in {time.perf_counter() - start:.1f} s", flush=True)
    return Outcome(0, None)


def rehearse_checks(partition, outline, name):
    rehearsal, target = Rehearsal(), partition.kernels.target
    compile_ = partial(_compile, rehearsal, partition)
    with jax.default_device(jax.devices()[0]):  # on which random weights are made
        if name == "self_check":
            kernels = Kernels("gpu", target, inspector=self_check.SelfCheck())
            with mock.patch.multiple(self_check, compare=compile_, remembered=lambda _, __, find: find()):
                check_kernels(abstract_model(replace(partition, kernels=kernels), outline))
            return rehearsal
        shape = shape_for(target)
        for check in (
            *unpacking_checks("gpu", shape, "Q4_K"),
            *tiling_checks("gpu", shape, "Q4_K"),
            *weightless_checks(shape),
        ):
            compile_(target, case := check.make(), None, case.turns)
        for tokens in (1, 128, 2048):
            for tiling in neighbours(target, expert_tiling(target, tokens * shape.k, shape.experts)):
                compile_(target, case := shape.layer("Q4_K", tokens).case(), tiling, case.turns)
    return rehearsal

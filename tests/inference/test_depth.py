"""What is compiled does not grow with the layers, and nothing copies their weights."""

import jax
import pytest

from moejax.kernels import Kernels
from moejax.parallel import Partition
from tests.support.full_size import CONTEXT, outline_of, rehearse_operation

MB = 10**6


def rehearsed(name, tokens, *depths):
    partition = Partition(Kernels("cpu"))
    return [rehearse_operation(partition, outline_of("30b", "Q4_K_M", layers), name, tokens) for layers in depths]


def test_prefill_has_a_program_for_each_mix_of_types_and_two_for_the_ends():
    shallow, deep = rehearsed("step", 512, 2, 48)
    assert len(deep.programs) == len(shallow.programs) == 4
    assert deep.temporary_bytes < 80 * MB  # the smallest stack of experts has 113


def test_decoding_copies_neither_weights_nor_cache():
    usual, deeper = rehearsed("step", 1, 48, 192)
    assert len(deeper.programs) == len(usual.programs) == 3
    assert len(usual.calls) == 4
    assert usual.temporary_bytes < MB / 2  # the smallest matrix has 0.6
    outline = outline_of("30b", "Q4_K_M", 48)
    weights = sum(outline.weight_bytes("cpu", outline.splits("cpu", 1)).values())
    assert usual.peak_bytes < weights + 48 * 2 * 4 * CONTEXT * 128 * 2 + 2 * MB


@pytest.mark.slow
def test_training_has_a_forward_and_a_backward_program_for_each_mix_of_types():
    shallow, deep = rehearsed("lora_step", 64, 2, 48)
    assert len(deep.programs) == len(shallow.programs) == 9
    assert deep.temporary_bytes == shallow.temporary_bytes < 150 * MB  # most of it for 64 tokens' logits
    results = [leaf for program in deep.programs for leaf in jax.tree.leaves(program.out_info)]
    assert not any(leaf.dtype == "uint32" for leaf in results)  # as packed words are

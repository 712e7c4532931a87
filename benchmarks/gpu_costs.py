"""Bytes moved, FLOPs and launches on an H100, and the time that they bound, from the compiler alone.

python -m benchmarks.gpu_costs [--model 30b] [--rows decode lora-decode prefill train] [--tokens 2048 16384] [--kernels]

The model is whole and in Q4_K_M, with one sequence, and its routing is taken to be uniformly random. Nothing is run.
Needs the `cuda` and `test` extras, and JAX_PLATFORMS=cpu.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import dropwhile
from typing import Annotated, Literal, NamedTuple, get_args

import cyclopts
import jax
import numpy as np
from scipy.stats import binom

from benchmarks.hlo_costs import Instruction, Launch, Shape, launches
from moejax.inference.runner import largest_chunk
from moejax.models.family import Outline
from moejax.quant.layouts import SPAN
from moejax.training.parameters import trainable
from moejax.training.settings import Training
from tests.support import full_size
from tests.support.absent_devices import _loader
from tests.support.rehearsal import rehearse

Row = Literal["decode", "lora-decode", "prefill", "train"]


class Call(NamedTuple):
    """Of a Mosaic kernel: its shapes, and what they do not tell."""

    operands: list[Shape]
    results: list[Shape]
    aliased: list[Shape]  # those of the operands that are results too
    tokens: int  # that it works on
    context: int  # the sequence's length, with those tokens
    experts_per_token: int


def _bytes(shapes: Iterable[Shape]) -> float:
    return sum(shape.bytes for shape in shapes)


def routed(call: Call, experts: int, tile_size: int) -> tuple[float, float]:
    """How many experts are chosen and how many tiles are live, on average. An expert's load is binomial."""
    chance = call.experts_per_token / experts
    needs_another_tile = binom.sf(np.arange(0, call.tokens, tile_size), call.tokens, chance)
    return experts * needs_another_tile[0], experts * needs_another_tile.sum()


def _weights_per_expert(plane: Shape) -> int:
    if plane.dtype != "u32":
        return math.prod(plane.dims[1:])
    if len(plane.dims) != 5:  # these are codes. A packed weight is counted by its one plane of fields
        return 0
    _, row_tiles, spans, _, tile_rows = plane.dims
    return row_tiles * tile_rows * spans * SPAN


def _product(call: Call) -> tuple[float, float]:
    """Takes each tile's expert, the tiles, and weights that lead with their experts. A dense weight has one."""
    owners, x, *rest = call.operands
    rest = list(dropwhile(lambda shape: (shape.dtype, shape.dims[:2]) == (x.dtype, x.dims[:2]), rest))  # more tiles
    (tiles,), tile_size, experts = owners.dims, x.dims[1], rest[0].dims[0]
    weights = [shape for shape in rest if len(shape.dims) >= 3 and shape.dims[0] == experts]
    chosen, live = (1, tiles) if experts == 1 else routed(call, experts, tile_size)
    activations = _bytes(call.operands + call.results) - _bytes(weights)
    moved = _bytes(weights) * chosen / experts + activations * live / tiles
    return moved, 2 * live * tile_size * sum(map(_weights_per_expert, weights))


def _outer_products(call: Call) -> tuple[float, float]:
    (tiles, tile_size, _), (experts, rows, columns) = call.operands[1].dims, call.results[0].dims
    _, live = routed(call, experts, tile_size)
    return _bytes(call.operands) * live / tiles + _bytes(call.results), 2 * live * tile_size * rows * columns


def _attention(call: Call) -> tuple[float, float]:
    """Each key is read once. A query makes two products with each key up to its own."""
    queries, keys, values = call.operands[3:6]
    unread = _bytes([keys, values]) * (1 - call.context * queries.dims[1] / keys.dims[0])
    mean_keys = call.context - (call.tokens - 1) / 2
    return _bytes(call.operands + call.results) - unread, 4 * queries.size * mean_keys


def _attention_gradient(products: int, call: Call) -> tuple[float, float]:
    """Of a whole sequence. A query makes so many products with each key up to its own."""
    return _bytes(call.operands + call.results), products * call.operands[0].size * (call.tokens + 1)


def _recurrence(call: Call) -> tuple[float, float]:
    """Each chunk's keys make two products with the memory."""
    before, updates = call.results[:2]
    return _bytes(call.operands + call.results), 4 * before.size * updates.dims[-1]


def _permuting(call: Call) -> tuple[float, float]:
    """Of the tiles, which are its largest array, it touches one row for each assignment."""
    tiled = max(call.operands + call.results, key=lambda shape: shape.dims[0])
    untouched = 1 - call.tokens * call.experts_per_token / tiled.dims[0]
    return _bytes(call.operands + call.results) - untouched * tiled.bytes, 0


def _whole(call: Call) -> tuple[float, float]:
    return _bytes(call.operands + call.results), 0


def _small(call: Call) -> tuple[float, float]:
    """Of the cache, which it changes in place, it touches next to nothing."""
    return _bytes(call.operands + call.results) - 2 * _bytes(call.aliased), 0


# By name, what gives a kernel's bytes and its FLOPs, which are all in bfloat16. Padding within a live tile counts.
MOSAIC_KERNELS: dict[str, Callable[[Call], tuple[float, float]]] = {
    "wgmma_product": _product,
    "mma_product": _product,
    "transposed_product": _product,
    "outer_products": _outer_products,
    "flash_attention": _attention,
    "attention_query_gradient": partial(_attention_gradient, 3),
    "attention_cache_gradient": partial(_attention_gradient, 4),
    "carry_memory": _recurrence,
    "permute": _permuting,
    "combine": _permuting,
    "unpack_matrix": _whole,
    "convolve": _whole,
    "delta_step": _whole,
    "merge_attention": _small,
    "add_and_norm": _small,
    "prepare_heads": _small,
    "choose_experts": _small,
}


def mosaic_launch(tokens: int, context: int, experts_per_token: int, instruction: Instruction, times: float) -> Launch:
    """A kernel within a loop takes a share of the step's tokens each time."""
    name = instruction.attribute(r'op_name="[^"]*?(\w+)/\w+"')
    if name not in MOSAIC_KERNELS:
        raise ValueError(f"the Mosaic kernel {name} needs a line in MOSAIC_KERNELS")
    operands = [operand.results[0] for operand in instruction.operands]
    aliased = [operands[int(index)] for index in re.findall(r"\{\d*\}: \((\d+), \{\}\)", instruction.attributes)]
    call = Call(operands, instruction.results, aliased, math.ceil(tokens / times), context, experts_per_token)
    return Launch(name, *MOSAIC_KERNELS[name](call))


def _programs(outline: Outline, row: Row, step: int, capacity: int) -> list[jax.stages.Compiled]:
    """Those that one step of so many tokens calls, in turn."""
    partition = _loader("h100").partition(outline)
    with jax.default_device(partition.device):
        model = full_size.abstract_model(partition, outline)
        if row in ("lora-decode", "train"):
            model = full_size._adapted(model, outline)
        if row != "train":
            return rehearse(partition, partial(full_size._infer, step), model, full_size._cache(model, capacity)).calls
        calls = rehearse(partition, partial(full_size._train, step), model).calls
        return calls[len(trainable(model, Training())) :]  # the first ones make the optimizer's state, once in a run


def count(outline: Outline, row: Row, tokens: int) -> list[Launch]:
    """For decoding, `tokens` is the context."""
    step = {"prefill": min(tokens, largest_chunk("gpu")), "train": tokens}.get(row, 1)
    if tokens % step:
        raise ValueError(f"prefill is counted in whole steps of {step} tokens")
    contexts = range(step, tokens + 1, step) if row == "prefill" else [tokens]
    programs, found = _programs(outline, row, step, tokens), []
    for program in dict.fromkeys(programs):
        text, calls = program.as_text(), programs.count(program)
        assert text
        for context in contexts:
            of_mosaic = partial(mosaic_launch, step, context, outline.config.experts_per_token)
            found += [each._replace(times=each.times * calls) for each in launches(text, of_mosaic)]
    return found


def _seconds(found: Sequence[Launch]) -> float:
    return sum(each.times * each.seconds for each in found)


def _line(label: str, tokens: int, found: Sequence[Launch]) -> str:
    moved, flops, times = np.sum([each.times * np.array([each.bytes, each.flops, 1]) for each in found], axis=0)
    figures = f"{moved / 1e9:,.2f} | {flops / 1e12:,.3f} | {times:,.0f} | {_seconds(found) * 1e3:,.2f}"
    return f"| {label} | {tokens:,} | {figures} |"


def main(
    model: str = "30b",
    rows: Annotated[tuple[Row, ...], cyclopts.Parameter(consume_multiple=True)] = get_args(Row),
    tokens: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (2048, 16384),
    kernels: bool = False,
) -> None:
    """With `kernels`, each row is followed by its parts, the slowest first."""
    outline = full_size.outline_of(model, "Q4_K_M", layers=None)
    print("| Work | Tokens | GB moved | TFLOP | Launches | H100 bound, ms |\n|---|---|---|---|---|---|")
    for row in rows:
        for length in tokens:
            found, by_name = count(outline, row, length), defaultdict(list)
            print(_line(f"**{row}**" if kernels else row, length, found), flush=True)
            for each in found if kernels else ():
                by_name[each.name].append(each)
            for own in sorted(by_name.values(), key=_seconds, reverse=True):
                print(_line(own[0].name, length, own), flush=True)


if __name__ == "__main__":
    cyclopts.run(main)

"""Repacking weights for the C++ kernels, and describing them in a call."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from moejax.kernels.dispatch import Target
from moejax.kernels.native.library import kernel
from moejax.kernels.native.on_host import repack
from moejax.quant import CPU_TILES, AdaptedWeight, AnyWeight, PackedWeight, Weight
from moejax.quant.blocks import BlockFormat, Field
from moejax.quant.layouts import spacing, tiled_span
from moejax.quant.packed import aligned_empty, type_name, weight_of, wrong_layout

_STORAGE = {"F32": 1, "BF16": 2, "F16": 3}  # `Storage` in loops.h, where 0 is packed
_DESCRIPTION_WORDS = 63


def place(target: Target, weight: Weight) -> Weight:
    if isinstance(weight, PackedWeight) and weight.layout is None:
        tiled: Any = weight_of(weight.format.name, weight.shape, CPU_TILES, aligned_empty)
        repack(weight.format, np.ascontiguousarray(weight.planes[0]), tiled.planes[0])
        weight = replace(weight, planes=tiled.planes, layout=CPU_TILES)
    return jax.device_put(weight, target.device)


def unsupported(weights: Sequence[Weight]) -> str | None:
    for weight in weights:
        if not isinstance(weight, PackedWeight) and type_name(weight) not in _STORAGE:
            return f"it has no product for {weight.dtype} weights"
    return wrong_layout(weights, CPU_TILES)


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _describe_field(span: BlockFormat, field: Field | None) -> list[int]:
    if field is None:
        return [0] * 6
    return [*spacing(span, field), field.count, field.zero_point, field.number, _bits_of(field.step)]


def _describe_bytes(span: BlockFormat) -> list[int]:
    """How many bits an unpacked weight takes, its zero point, and the table that gives it if there is one."""
    if span.codebook:
        levels = np.resize(span.codebook.levels, 8)
        values = np.concatenate([levels, -levels] if span.codes else [levels + 1, levels - 1])
    elif span.table:
        values = np.array(span.table)
    else:
        return [span.code_bits or 2, span.codes.zero_point if span.codes else 1, 0, 0, 0, 0]
    table = (values - values.min()).astype(np.uint8)
    return [int(table.max()).bit_length(), -values.min(), *table.view(np.int32)]


def describe(weight: Weight) -> list[int]:
    """The words of a `Description` in loops.h, followed by those of any codebook."""
    shape = [math.prod(weight.shape[:-2]), *weight.shape[-2:]]
    if not isinstance(weight, PackedWeight):
        return [_STORAGE[type_name(weight)], *shape] + [0] * (_DESCRIPTION_WORDS - 4)
    span = tiled_span(weight.format, CPU_TILES)
    book = span.codebook.words.view(np.int32).tolist() if span.codebook else []
    for multipliers in filter(None, (span.sub_scales, span.sub_offsets)):  # as `spread_factors` reads them
        first, stride = spacing(span, multipliers)
        assert (first % 32, span.scales.count, stride in (4, 8)) == (0, 1, True)
    for field in filter(None, (span.scales, span.offsets, span.zero_points)):  # likewise
        assert field.count < 8 or spacing(span, field).first % 32 == 0
    sizes = [span.code_bits, span.group_size, weight.planes[0].shape[-2], len(book)]
    fields = (
        span.scales,
        span.sub_scales,
        span.offsets,
        span.sub_offsets,
        span.indices,
        span.high_indices,
        span.nudges,
        span.zero_points,
    )
    places = [number for field in fields for number in _describe_field(span, field)]
    return [0, *shape, span.coding, *sizes, *_describe_bytes(span), *places, *book]


def _describe_adapted(weight: AnyWeight) -> list[int]:
    """After the base's description comes whether it has an update, and then that one's scale and factors."""
    if not isinstance(weight, AdaptedWeight):
        return [*describe(weight), 0]
    update = weight.update
    return [*describe(weight.base), 1, _bits_of(update.scale), *describe(update.a), *describe(update.b)]


def describe_all(weights: Sequence[AnyWeight]) -> np.ndarray:
    return np.array([word for weight in weights for word in _describe_adapted(weight)], np.int32)


def call_with_weights(
    handler: str, results_like: Sequence[Array], *operands: Array, weights: Sequence[AnyWeight]
) -> list[Array]:
    descriptions = describe_all(weights)
    return list(kernel(handler, results_like)(*operands, *jax.tree.leaves(weights), descriptions=descriptions))

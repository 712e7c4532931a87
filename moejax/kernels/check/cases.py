"""What `moejax check` runs. Each function takes the kernels, the number of the repeat, and its operands."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.kernels import ExpertChoice, KeysAndValues, RouterConfig, attention, choose_experts, experts, matmul
from moejax.kernels.dispatch import Kernels, Target
from moejax.kernels.input_gradient import input_gradient
from moejax.kernels.router import reference as reference_router
from moejax.kernels.tiles import tile_by_expert
from moejax.kernels.weight_gradient import weight_gradient
from moejax.quant import FORMATS, Weight, dequantize
from moejax.quant.packed import FLOAT_TYPES
from moejax.quant.synthetic import random_packed

TYPES = [*FORMATS, *FLOAT_TYPES]
_DECODE_REPEATS = 16
_ROUTERS = {
    "softmax": RouterConfig(),
    "softmax_raw": RouterConfig(renormalise=False),
    "softmax_biased": RouterConfig(biased=True),
    "sigmoid": RouterConfig(scoring="sigmoid", biased=True),
    "sqrt_softplus": RouterConfig(scoring="sqrt_softplus", biased=True),
    "grouped": RouterConfig(scoring="sigmoid", biased=True, groups=2),
}


class Shape(NamedTuple):
    experts: int
    k: int
    width: int
    hidden: int
    tokens: int  # in prefill
    keys: int  # in the cache
    key_heads: int
    dtype: Any = jnp.bfloat16  # of activations


def shape_for(target: Target) -> Shape:
    """A layer of Qwen3-30B-A3B; with fewer experts on a CPU, and far smaller in an interpreter."""
    if target.interpret:
        return Shape(4, 2, 256, 256, 12, 128, 1)
    return (
        Shape(32, 8, 768, 2048, 128, 2048, 4, jnp.float32)
        if target.device.platform == "cpu"
        else Shape(128, 8, 768, 2048, 2048, 8192, 4)
    )


class Case(NamedTuple):
    kernel: str
    type: str
    function: Callable[..., Array]
    operands: tuple[Any, ...]
    bytes: float  # the least that it must move
    operations: float = 0
    repeats: int = 1  # with other experts each time, so that they come from memory and not from a cache
    exact_operands: tuple[Any, ...] | None = None
    exact_function: Callable[..., Array] | None = None


def _turned(ids: Array, turn: Array, weight: Weight) -> Array:
    return (ids + turn * ids.shape[1]) % weight.shape[0]


def _product(kernels: Kernels, turn: Array, x: Array, ids: Array, weight: Weight) -> Array:
    return matmul(kernels, x, [weight], _turned(ids, turn, weight))[0]


def _dense(kernels: Kernels, _: Array, x: Array, *weights: Weight) -> Array:
    return jnp.hstack(matmul(kernels, x, weights))


def _layer(kernels: Kernels, turn: Array, x: Array, ids: Array, *weights: Weight) -> Array:
    gate, up, down = weights
    return experts(kernels, x, gate, up, down, ExpertChoice(_turned(ids, turn, gate), jnp.ones(ids.shape, jnp.float32)))


def _input_gradient(kernels: Kernels, _: Array, dy: Array, ids: Array, weight: Weight) -> Array:
    return input_gradient(kernels, dy, weight, ids)


def _weight_gradient(expert_count: int, kernels: Kernels, _: Array, x: Array, dy: Array, ids: Array) -> Array:
    return weight_gradient(kernels, x, dy, ids, expert_count)


def _attention(kernels: Kernels, _: Array, *operands: Any) -> Array:
    queries, keys, values, cache, starts = operands
    mixed, cache = attention(kernels, queries, keys, values, cache, starts, starts + queries.shape[1], 0.1)
    written = jax.lax.dynamic_slice_in_dim(cache.keys + cache.values, starts[0], queries.shape[1], axis=2)
    return jnp.append(mixed, written / 16)  # scaled to about the result's size


def _permute(_: Kernels, __: Array, x: Array, ids: Array, shares: Array) -> Array:
    tiles = tile_by_expert(ids, shares.shape[1], 16)
    by_expert = tiles.permute(x) * (1 + tiles.experts[:, None, None])
    return tiles.combine(jax.lax.optimization_barrier(by_expert), shares[:, : ids.shape[1]])


def _without_permuting(_: Kernels, __: Array, x: Array, ids: Array, shares: Array) -> Array:
    return x * ((1 + ids) * shares[:, : ids.shape[1]]).sum(axis=1, keepdims=True)


def _route(
    choose: Callable[..., ExpertChoice], config: RouterConfig, k: int, _: Kernels, __: Array, logits: Array, bias: Array
) -> Array:
    ids, weights = choose(logits, k, config, bias if config.biased else None)
    return weights * (1 + ids)


def _inputs(shape: Shape) -> tuple[Callable[..., np.ndarray], np.ndarray]:
    """A source of normal values, and each token's experts."""
    rng = np.random.default_rng(0)
    ids = np.argsort(rng.random((shape.tokens, shape.experts)))[:, : shape.k].astype(np.int32)
    return lambda *size: rng.standard_normal(size, np.float32), ids


def _random_weight(seed: int, shape: tuple[int, int, int], type_name: str) -> Any:
    rng, deviation = np.random.default_rng(seed), shape[-1] ** -0.5
    if type_name in FORMATS:
        return random_packed(rng, shape, FORMATS[type_name], deviation)
    rows = (deviation * rng.standard_normal((4096, shape[-1]), np.float32)).astype(FLOAT_TYPES[type_name])
    return rows[rng.integers(0, len(rows), shape[:-1])]


def cases_for(kernels: Kernels, shape: Shape, type_name: str, first: bool) -> Iterator[Case]:
    normal, ids = _inputs(shape)
    inward, outward = (shape.experts, shape.width, shape.hidden), (shape.experts, shape.hidden, shape.width)
    stored = [_random_weight(seed, size, type_name) for seed, size in enumerate([inward, inward, outward])]
    placed = [kernels.place(weight) for weight in stored]
    # From the file's bytes, so that a fault in repacking shows too.
    exact = [dequantize(jax.device_put(weight, kernels.target.device)) for weight in stored]
    expert_bytes = sum(plane.nbytes for plane in jax.tree.leaves(stored[0])) / shape.experts
    x, dy = normal(shape.tokens, shape.hidden).astype(shape.dtype), normal(*ids.shape, shape.width)
    kinds: list[tuple[str, Any, np.ndarray, int]] = [
        ("indexed_product", _product, x[:1], 1),
        ("grouped_product", _product, x, 1),
        ("fused_decode", _layer, x[:1], 3),
        ("fused_prefill", _layer, x, 3),
        ("input_gradient", _input_gradient, dy, 1),
    ]
    if first:  # these differ from the above in their tiles, and not in how they unpack
        kinds += [(f"fused_{count}_tokens", _layer, x[:count], 3) for count in (32, 128, 256) if count < len(x)]
        for kernel, rows in [("dense_decode", x[:1]), ("dense_prefill", x)]:
            fast, plain = (jax.tree.map(lambda plane: plane[0], weights[:2]) for weights in (placed, exact))
            work = 2 * expert_bytes, 4 * rows.size * shape.width
            yield Case(kernel, type_name, _dense, (rows, *fast), *work, exact_operands=(rows, *plain))
    for kernel, function, rows, matrices in kinds:
        chosen = ids[: len(rows)]
        yield Case(
            kernel,
            type_name,
            function,
            (rows, chosen, *placed[:matrices]),
            bytes=matrices * len(np.unique(chosen)) * expert_bytes,
            operations=2 * matrices * chosen.size * shape.width * shape.hidden,
            repeats=_DECODE_REPEATS if len(rows) == 1 else 1,
            exact_operands=(rows, chosen, *exact[:matrices]),
        )


def common_cases(shape: Shape) -> Iterator[Case]:
    normal, ids = _inputs(shape)
    x, dy, matrix = normal(shape.tokens, shape.hidden), normal(*ids.shape, shape.width), shape.width * shape.hidden
    function = partial(_weight_gradient, shape.experts)
    yield Case("weight_gradient", "F32", function, (x, dy, ids), 4 * shape.experts * matrix, 2 * ids.size * matrix)

    cache = KeysAndValues(*normal(2, 1, shape.key_heads, shape.keys, 128).astype(jnp.bfloat16))
    for kernel, tokens in [("attention_decode", 1), ("attention_prefill", shape.tokens)]:
        queries, fresh = normal(1, tokens, 8 * shape.key_heads, 128), normal(2, 1, tokens, shape.key_heads, 128)
        operands = (queries, *fresh, cache, np.array([shape.keys - tokens - 3], np.int32))
        yield Case(
            kernel, "BF16", _attention, operands, 2 * cache.keys.nbytes, 4 * queries.size * (shape.keys - tokens / 2)
        )

    logits, bias = normal(shape.tokens, shape.experts), 0.1 * normal(shape.experts)
    yield Case(
        "permute", "F32", _permute, (x, ids, logits), 2 * (1 + shape.k) * x.nbytes, exact_function=_without_permuting
    )
    for name, config in _ROUTERS.items():
        function, exact = (
            partial(_route, choose, config, shape.k) for choose in (choose_experts, reference_router.run)
        )
        yield Case(f"router_{name}", "F32", function, (logits, bias), logits.nbytes, exact_function=exact)

"""What `moejax check` runs: trials at the size of a real layer, and the operations that are XLA's on every backend."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from moejax.kernels import ExpertChoice, Heads, Kernels, RouterConfig, choose_experts
from moejax.kernels.check.cases import Case, Matrix
from moejax.kernels.check.layer_trial import DecodeLayer
from moejax.kernels.check.mixer_trials import Attention, DeltaRule
from moejax.kernels.check.product_trials import Products
from moejax.kernels.check.trials import Gradient
from moejax.kernels.check.unpacking_trial import Unpacking
from moejax.kernels.decode_layer import SHARED_EXPERT, LayerSettings
from moejax.kernels.dispatch import Target
from moejax.kernels.router import reference as reference_router
from moejax.kernels.tiles import tile_by_expert
from moejax.quant import FORMATS
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import FEED_FORWARD, MIXER_ROLES, is_packable

TYPES = [*FORMATS, *FLOAT_TYPES]
_HEAD, _GROUP = 128, 8
_RANK = 8
_WIDE_HEAD = 256  # of Qwen3-Next and Qwen3.5, which have half as many
_ROUTERS = {
    "softmax": RouterConfig(),
    "softmax_raw": RouterConfig(renormalise=False),
    "softmax_biased": RouterConfig(biased=True),
    "sigmoid": RouterConfig(scoring="sigmoid", biased=True),
    "sqrt_softplus": RouterConfig(scoring="sqrt_softplus", biased=True),
    "grouped": RouterConfig(scoring="sigmoid", biased=True, groups=2),
}


class Check(NamedTuple):
    kernel: str
    type: str
    make: Callable[[], Case]
    exact_function: Callable[..., Any] | None = None  # in place of the same function on the reference
    tiling: Any = None


class Shape(NamedTuple):
    experts: int
    k: int
    width: int
    hidden: int
    tokens: int  # in prefill
    keys: int  # in the cache
    key_heads: int
    dtype: str = "bfloat16"  # of activations

    @property
    def recurrent(self) -> Heads:
        return Heads(4 * self.key_heads, 2, _HEAD, _HEAD, alternate=True)

    def stacks(self, type_name: str) -> tuple[Matrix, ...]:
        inward, outward = (self.experts, self.width, self.hidden), (self.experts, self.hidden, self.width)
        return tuple(Matrix(type_name, shape) for shape in (inward, inward, outward))

    def layer(self, type_name: str, tokens: int) -> Products:
        return Products("experts", self.stacks(type_name), tokens, self.k, self.dtype)


def shape_for(target: Target) -> Shape:
    """A layer of Qwen3-30B-A3B; with fewer experts on a CPU, and far smaller in an interpreter."""
    if target.interpret:
        return Shape(4, 2, 256, 256, 12, 128, 1)
    if target.device.platform == "cpu":
        return Shape(32, 8, 768, 2048, 128, 2048, 4, "float32")
    return Shape(128, 8, 768, 2048, 2048, 8192, 4)


def unpacking_checks(backend: str, shape: Shape, type_name: str) -> Iterator[Check]:
    """Each kernel that unpacks this type in its own way."""
    gate = shape.stacks(type_name)[:1]
    trials: dict[str, Products | Unpacking] = {
        "fused_decode": shape.layer(type_name, 1),
        "fused_prefill": shape.layer(type_name, shape.tokens),
        "indexed_product": Products("matmul", gate, 1, shape.k, shape.dtype),
        "grouped_product": Products("matmul", gate, shape.tokens, shape.k, shape.dtype),
        "input_gradient": Products("input_gradient", gate, shape.tokens, shape.k),
    }
    if backend != "cpu" and type_name in FORMATS:  # a CPU's kernels round the activations, and not the weights
        trials["single_weights"] = Unpacking("matmul", type_name)
        trials["single_weights_transposed"] = Unpacking("input_gradient", type_name)
    return (Check(kernel, type_name, trial.case) for kernel, trial in trials.items())


def decode_layer_trial(shape: Shape, type_name: str, rows: int) -> DecodeLayer:
    keys, hidden = shape.key_heads * _HEAD, shape.hidden
    sizes = {"query": (_GROUP * keys, hidden), "key": (keys, hidden), "value": (keys, hidden)}
    weights = {role: Matrix(type_name, size) for role, size in (sizes | {"output": sizes["query"][::-1]}).items()}
    weights |= zip(("gate", "up", "down"), shape._replace(experts=shape.k).stacks(type_name), strict=True)
    floats = {"mixer_norm": (hidden,), "feed_forward_norm": (hidden,), "query_norm": (_HEAD,), "key_norm": (_HEAD,)}
    weights |= {role: Matrix("F32", size) for role, size in (floats | {"router": (shape.experts, hidden)}).items()}
    settings = LayerSettings(1e-6, _HEAD**-0.5, 1.0, 1.0, shape.k)
    return DecodeLayer(tuple(weights.items()), rows, _HEAD, shape.keys // 2, _HEAD // 2, settings)


def hybrid_layer_trial(shape: Shape, type_name: str, rows: int, recurrent: bool) -> DecodeLayer:
    """Either kind of Qwen3.5's layers."""
    plain, hidden, heads = decode_layer_trial(shape, type_name, rows), shape.hidden, shape.recurrent
    weights = {role: matrix for role, matrix in plain.weights if role not in MIXER_ROLES}
    packed = {shared: weights[role].shape[1:] for shared, role in zip(SHARED_EXPERT, FEED_FORWARD, strict=True)}
    floats: dict[str, tuple[int, ...]] = {"shared_router": (1, hidden)}
    if recurrent:
        count = heads.count * heads.group
        packed |= {"delta_channels": (heads.channels, hidden), "delta_gate": (count * _HEAD, hidden)}
        packed |= {"delta_output": (hidden, count * _HEAD), "delta_strength": (count, hidden)}
        floats |= {"delta_step": (count, hidden), "delta_filters": (heads.channels, 4), "delta_norm": (_HEAD,)}
        floats |= {"delta_rate": (count,), "delta_step_bias": (count,)}
    else:
        keys = -(-shape.key_heads // 2) * _WIDE_HEAD
        packed |= {"query": (2 * _GROUP * keys, hidden), "key": (keys, hidden), "value": (keys, hidden)}
        packed["output"] = hidden, _GROUP * keys
        floats |= {"query_norm": (_WIDE_HEAD,), "key_norm": (_WIDE_HEAD,)}
    weights |= {role: Matrix(type_name if role in packed else "F32", size) for role, size in (packed | floats).items()}
    settings = replace(plain.settings, attention_scale=_WIDE_HEAD**-0.5, gated=True, delta=heads if recurrent else None)
    return replace(plain, weights=tuple(weights.items()), head=_WIDE_HEAD, pairs=_WIDE_HEAD // 8, settings=settings)


def with_adapters(trial: DecodeLayer, rank: int = _RANK) -> DecodeLayer:
    weights = ((role, matrix._replace(rank=rank * is_packable(role))) for role, matrix in trial.weights)
    return replace(trial, weights=tuple(weights))


def tiling_checks(backend: str, shape: Shape, type_name: str) -> Iterator[Check]:
    """These unpack as `unpacking_checks` do, if at all, so one type will do."""
    for count in (32, 128, 256):
        if count < shape.tokens:
            yield Check(f"fused_{count}_tokens", type_name, shape.layer(type_name, count).case)
    pair = (Matrix(type_name, (shape.width, shape.hidden)),) * 2
    for kernel, tokens in [("dense_decode", 1), ("dense_prefill", shape.tokens)]:
        yield Check(kernel, type_name, Products("matmul", pair, tokens, 0, shape.dtype).case)
    if backend == "gpu" and type_name in FORMATS:
        yield Check("decode_layer", type_name, decode_layer_trial(shape, type_name, 1).case)
        for kernel, recurrent in [("decode_layer_gated", False), ("decode_layer_delta", True)]:
            yield Check(kernel, type_name, hybrid_layer_trial(shape, type_name, 1, recurrent).case)
        yield Check("decode_layer_adapted", type_name, with_adapters(decode_layer_trial(shape, type_name, 1)).case)
        adapted = tuple(matrix._replace(rank=_RANK) for matrix in shape.stacks(type_name))
        yield Check("fused_gradient", type_name, Gradient(Products("experts", adapted, shape.tokens, shape.k)).case)
    if backend != "cpu":
        attending = Attention(
            1, shape.tokens, _GROUP * shape.key_heads, shape.key_heads, _HEAD, shape.keys, slotted=False
        )
        yield Check("attention_gradient", "BF16", Gradient(attending).case)
        yield Check(
            "delta_rule_gradient", "F32", Gradient(DeltaRule(1, shape.tokens, shape.recurrent, slotted=False)).case
        )


def _permute(_: Kernels, __: Array, ___: Any, x: Array, ids: Array, shares: Array) -> list[Array]:
    tiles = tile_by_expert(ids, shares.shape[1], 16)
    by_expert = tiles.permute(x) * (1 + tiles.experts[:, None, None])
    return [tiles.combine(jax.lax.optimization_barrier(by_expert), shares[:, : ids.shape[1]])]


def _without_permuting(_: Kernels, __: Array, ___: Any, x: Array, ids: Array, shares: Array) -> list[Array]:
    return [x * ((1 + ids) * shares[:, : ids.shape[1]]).sum(axis=1, keepdims=True)]


def _route(choose: Callable[..., ExpertChoice], config: RouterConfig, k: int, *operands: Any) -> list[Array]:
    *_, logits, bias = operands
    ids, weights = choose(logits, k, config, bias if config.biased else None)
    return [weights * (1 + ids)]


def _kinds_of_attention(shape: Shape) -> dict[str, Attention]:
    def with_heads(key_heads: int, head: int, **options: Any) -> Attention:
        return Attention(1, 1, _GROUP * key_heads, key_heads, head, shape.keys, **options)

    fewer = -(-shape.key_heads // 2)
    return {
        "attention": with_heads(shape.key_heads, _HEAD),
        "attention_256": with_heads(fewer, _WIDE_HEAD),
        "attention_window": with_heads(shape.key_heads, 64, window=shape.keys // 16, sinks=True),
        "attention_latent": with_heads(1, 64, latent=512),
        "attention_sparse": with_heads(fewer, _WIDE_HEAD, blocks=(shape.keys // 16, 4)),
    }


def weightless_checks(shape: Shape) -> Iterator[Check]:
    gradient = Products("weight_gradient", shape.stacks("F32")[:1], shape.tokens, shape.k, "float32")
    yield Check("weight_gradient", "F32", gradient.case)
    for kernel, trial in _kinds_of_attention(shape).items():
        for step, tokens in [("decode", 1), ("prefill", shape.tokens)]:
            yield Check(f"{kernel}_{step}", "BF16", replace(trial, tokens=tokens).case)
    yield Check("delta_rule_decode", "F32", DeltaRule(1, 1, shape.recurrent).case)
    yield Check("delta_rule_prefill", "F32", DeltaRule(-(-shape.tokens // 32), 32, shape.recurrent).case)
    normal: Any = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, logits, bias = normal((shape.tokens, shape.hidden)), normal((shape.tokens, shape.experts)), normal(shape.experts)
    operands = x, np.argsort(logits)[:, : shape.k].astype(np.int32), logits
    yield Check(
        "permute", "F32", partial(Case, _permute, (), operands, 2 * (1 + shape.k) * x.nbytes), _without_permuting
    )
    for name, config in _ROUTERS.items():
        fast, exact = (partial(_route, choose, config, shape.k) for choose in (choose_experts, reference_router.run))
        yield Check(f"router_{name}", "F32", partial(Case, fast, (), (logits, bias / 10), logits.nbytes), exact)

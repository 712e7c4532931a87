"""What `moejax check` runs: trials at the size of a real layer, each compared and timed."""

import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.errors import MoejaxError, require_one_of
from moejax.kernels import ExpertChoice, Heads, Kernels, RouterConfig, choose_experts
from moejax.kernels.check.cases import Case, Matrix
from moejax.kernels.check.comparing import compare
from moejax.kernels.check.layer_trial import DecodeLayer
from moejax.kernels.check.mixer_trials import Attention, DeltaRule
from moejax.kernels.check.product_trials import Products
from moejax.kernels.check.trials import Gradient
from moejax.kernels.check.unpacking_trial import Unpacking
from moejax.kernels.decode_layer import SHARED_EXPERT, LayerSettings
from moejax.kernels.dispatch import Target
from moejax.kernels.native.library import library
from moejax.kernels.router import reference as reference_router
from moejax.kernels.tiles import tile_by_expert
from moejax.quant import FORMATS
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import FEED_FORWARD, MIXER_ROLES, is_packable

# What a device can do at best, measured on it.

_MEBIBYTES = 1024  # past any cache
_SIDE = 8192
_ROUND_SECONDS = 0.1
_MOST_CALLS = 30


class Limits(NamedTuple):
    """Per second. Operations are on bfloat16, or on a CPU on 8-bit integers."""

    bytes: float
    operations: float


def best_time(call: Callable[[], Any], rounds: int = 3) -> float:
    """In seconds. Calls are queued together, which hides most of the time that starting one takes."""
    times, start = [], time.perf_counter()
    jax.block_until_ready(call())
    calls = min(_MOST_CALLS, math.ceil(_ROUND_SECONDS / (time.perf_counter() - start)))
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            last = call()
        jax.block_until_ready(last)
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def _on_cpu() -> Limits:
    memory, native = np.ones(_MEBIBYTES << 20, np.uint8), library()
    read = best_time(
        lambda: native.moejax_read_mebibytes(ctypes.c_void_p(memory.ctypes.data), ctypes.c_int64(_MEBIBYTES))
    )
    operations = native.moejax_spin_dot_products(pieces := ctypes.c_int64(256))
    return Limits(memory.size / read, operations / best_time(lambda: native.moejax_spin_dot_products(pieces)))


def measure_limits(target: Target) -> Limits:
    if target.device.platform == "cpu":
        return _on_cpu()
    with jax.default_device(target.device):
        memory = jnp.ones(_MEBIBYTES << 18, jnp.float32)
        square = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE), jnp.bfloat16)
    jax.block_until_ready((-memory, square @ square))  # compiles them
    copying, multiplying = best_time(lambda: -memory), best_time(lambda: square @ square)
    return Limits(2 * memory.nbytes / copying, 2 * _SIDE**3 / multiplying)


# What `moejax check` runs: trials at the size of a real layer, and the operations that are XLA's on every backend.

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


def weightless_checks(shape: Shape) -> Iterator[Check]:
    gradient = Products("weight_gradient", shape.stacks("F32")[:1], shape.tokens, shape.k, "float32")
    yield Check("weight_gradient", "F32", gradient.case)
    heads = [("attention", shape.key_heads, _HEAD), ("attention_256", -(-shape.key_heads // 2), _WIDE_HEAD)]
    for kernel, key_heads, head in heads:
        for step, tokens in [("decode", 1), ("prefill", shape.tokens)]:
            trial = Attention(1, tokens, _GROUP * key_heads, key_heads, head, shape.keys)
            yield Check(f"{kernel}_{step}", "BF16", trial.case)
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


# The checks of `moejax check`, each compared and timed.


@dataclass(frozen=True)
class Result:
    kernel: str
    type: str
    backend: str
    nmse: float | None  # None if the kernel did not run, or gave NaN
    passed: bool
    fault: str | None
    microseconds: float | None = None  # None if interpreted
    share_of_limit: float | None = None
    limit: str | None = None  # "bandwidth" or "arithmetic": the one that allows less


def chosen_types(names: Sequence[str]) -> list[str]:
    """Those named, or else all, the usual ones first."""
    for name in (names := [name.upper() for name in names]):
        require_one_of("type", name, TYPES)
    return list(dict.fromkeys(names or ["Q4_K", "Q6_K", *TYPES]))


class Checker:
    def __init__(self, backend: str, interpret: bool = False) -> None:
        if interpret:
            require_one_of("with --interpret, backend", backend, ("gpu", "tpu"))
            self.kernels = Kernels(backend, Target(jax.local_devices(backend="cpu")[0], interpret=True))
        elif backend == "reference":
            raise MoejaxError("the reference is what the other backends are checked against; name one of those")
        else:
            self.kernels = Kernels(jax.local_devices()[0].platform if backend == "auto" else backend)
        self.target, self.shape = self.kernels.target, shape_for(self.kernels.target)

    @cached_property
    def limits(self) -> Limits:
        return measure_limits(self.target)

    def every_kernel(self, type_name: str) -> list[Check]:
        """For one type, and those that take no weights."""
        own = (
            check
            for kind in (unpacking_checks, tiling_checks)
            for check in kind(self.target.backend, self.shape, type_name)
        )
        return [*own, *weightless_checks(self.shape)]

    def checks(self, types: Sequence[str]) -> list[Check]:
        others = (check for name in types[1:] for check in unpacking_checks(self.target.backend, self.shape, name))
        return [*self.every_kernel(types[0]), *others]

    def run(self, check: Check) -> Result:
        case, timed = check.make(), not self.target.interpret
        nmse, fault, again = compare(self.target, case, check.tiling, timed, check.exact_function)
        assert self.kernels.support
        label, finite = self.kernels.support.label(self.target), nmse if math.isfinite(nmse) else None
        result = partial(Result, check.kernel, check.type, label, finite, not fault, fault)
        if not (timed and again):
            return result()
        seconds, limits = best_time(again) / case.turns, self.limits
        floor, limit = max(
            (case.bytes / limits.bytes, "bandwidth"), (case.operations / limits.operations, "arithmetic")
        )
        return result(seconds * 1e6, floor / seconds, limit)

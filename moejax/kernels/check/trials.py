"""A trial describes one call of an operation, and makes random operands for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.errors import counted
from moejax.kernels import NO_EXPERT, DeltaInputs, DeltaState, ExpertChoice, Heads, Kernels, KeysAndValues
from moejax.kernels.attention import CACHE_BLOCK
from moejax.kernels.decode_layer import OPERATION, LayerSettings, Places
from moejax.kernels.decode_layer import reference as reference_layer
from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import MOST_TOKENS_UNSORTED, Tiling, dense_tiling, expert_tiling
from moejax.quant import FORMATS, Weight
from moejax.quant.packed import type_name
from moejax.quant.synthetic import random_weight

_DECODE_TURNS = 16
# Of NMSE. Fast kernels round their operands to 8 bits, which gives about 1e-5 to 1e-4. A wrong one gives 1e-2 or more.
_TOLERANCE = 5e-4
_LAYER_TOLERANCE = 1.5e-3  # where the roundings of seven products add up, and pass through a softmax


class Matrix(NamedTuple):
    """Or a stack of them, or a norm's vector."""

    type_name: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, weight: Weight) -> "Matrix":
        return cls(type_name(weight), weight.shape)


class Case(NamedTuple):
    """`function(kernels, turn, weights, *operands)` gives a list of arrays. Each turn takes other experts."""

    function: Callable[..., Sequence[Array]]
    weights: Any  # as a file has them
    operands: tuple[Any, ...]
    bytes: float = 0  # the least that it must move
    operations: float = 0
    turns: int = 1  # when it is timed, so that weights come from memory and not from a cache
    tolerance: float = _TOLERANCE


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@lru_cache(maxsize=3)
def _weight(seed: int, matrix: Matrix, gain: float = 1) -> Weight:
    if len(matrix.shape) == 1:
        return gain * (1 + _normal(seed, *matrix.shape) / 4)  # type: ignore[return-value]
    return random_weight(np.random.default_rng(seed), matrix.shape, matrix.type_name, gain * matrix.shape[-1] ** -0.5)


forget_weights = _weight.cache_clear


@dataclass(frozen=True)
class Products:
    """For `matmul`, `experts` and the two gradients."""

    operation: str
    matrices: tuple[Matrix, ...]
    tokens: int
    k: int  # 0 if they are dense
    dtype: str = "bfloat16"
    shared: bool = True  # a token has one input for all its experts
    gaps: bool = False  # an assignment has no expert
    tiling: Tiling | None = None

    def __str__(self) -> str:
        matrices = ", ".join(dict.fromkeys(f"{name} {rows} x {columns}" for name, (*_, rows, columns) in self.matrices))
        return f"{matrices}, for {counted(self.tokens, 'token')}"

    def _run(self, kernels: Kernels, turn: Array, weights: Any, x: Array, dy: Array, ids: Any, shares: Array) -> Any:
        experts = self.matrices[0].shape[0]
        if ids is not None:
            ids = jnp.where(ids == NO_EXPERT, ids, (ids + turn * self.k) % experts)
        operands = {
            "matmul": (x, weights, ids),
            "experts": (x, weights, None if ids is None else ExpertChoice(ids, shares)),
            "input_gradient": (dy, *weights, ids),
            "weight_gradient": (x, dy, ids, experts),
        }
        return jax.tree.leaves(kernels.run(self.operation, *operands[self.operation]))

    def case(self) -> Case:
        *experts, rows, columns = self.matrices[0].shape
        each, ids = (self.tokens, self.k) if self.k else (self.tokens,), None
        if self.k:
            order = np.argsort(_normal(0, self.tokens, max(self.k, *experts)))
            ids = (order[:, : self.k] % experts).astype(np.int32)
            ids[-1, 1:2] = NO_EXPERT if self.gaps else ids[-1, 1:2]
        x = _normal(1, *each[: 1 if self.shared else 2], columns).astype(self.dtype)
        operands = x, _normal(2, *each, rows), ids, 1 + _normal(3, *each) / 4
        weights = () if self.operation == "weight_gradient" else tuple(map(_weight, range(9), self.matrices))
        moved = sum(plane.nbytes for plane in jax.tree.leaves(weights)) or 4 * experts[0] * rows * columns
        moved *= 1 if ids is None else len(np.unique(ids)) / experts[0]
        work = 2 * int(np.prod(each)) * sum(shape[-2] * shape[-1] for _, shape in self.matrices)
        return Case(self._run, weights, operands, moved, work, _DECODE_TURNS if self.k and self.tokens == 1 else 1)


def _cache_before(starts: np.ndarray, key_heads: int, capacity: int, head: int) -> KeysAndValues:
    """Rows have their slots in reverse. What lies past a sequence must not matter. Values average out to about 1/2."""
    filled = np.arange(capacity)[:, None] < starts[::-1, None, None, None]
    keys, values = np.where(filled, _normal(4, 2, len(starts), key_heads, capacity, head), np.nan)
    return KeysAndValues(keys.astype(jnp.bfloat16), (values * starts[0] ** 0.5 / 3).astype(jnp.bfloat16))


def _cached(cache: KeysAndValues, starts: Array, stops: Array) -> list[Array]:
    """The old apart from the new, which they would outweigh."""
    places = jnp.arange(cache.keys.shape[2])[:, None]
    old, live = (places < edges[::-1, None, None, None] for edges in (starts, stops))
    return [jnp.where(part, half, 0) for half in cache for part in (old, live & ~old)]


def _places(rows: int, tokens: int, capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Starts, stops and slots. The first row starts a block near the end of its slot, the others a little earlier."""
    first, numbers = max(0, capacity - tokens) // CACHE_BLOCK * CACHE_BLOCK, np.arange(rows, dtype=np.int32)
    starts = first - numbers * (first // 128 + bool(first))
    return starts, np.minimum(starts + tokens, capacity), numbers[::-1]


def _newest_gain(starts: np.ndarray) -> float:
    """For the value of a single new token, so that it counts as much as all the old ones."""
    return 1 + starts.min() / 3


@dataclass(frozen=True)
class Attention:
    rows: int
    tokens: int
    heads: int
    key_heads: int
    head: int
    capacity: int
    packed: bool = False
    operation: str = "attention"
    tiling: None = None

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.head}, for {counted(self.tokens, 'token')}" + ", packed" * self.packed

    def _run(self, kernels: Kernels, _: Array, __: Any, *operands: Any) -> list[Array]:
        firsts = operands[4][:, None] + np.arange(self.tokens, dtype=np.int32) // 7 * 7 if self.packed else None
        mixed, cache = kernels.run("attention", *operands, self.head**-0.5, firsts)
        return [mixed, *_cached(cache, *operands[4:6])]

    def case(self) -> Case:
        counts, places = (self.heads, self.key_heads, self.key_heads), _places(self.rows, self.tokens, self.capacity)
        fresh = [_normal(seed, self.rows, self.tokens, count, self.head) for seed, count in enumerate(counts)]
        fresh[2] *= _newest_gain(places[0]) if self.tokens == 1 else 1
        cache = _cache_before(places[0], self.key_heads, self.capacity, self.head)
        work = 4 * fresh[0].size * (self.capacity - self.tokens / 2)
        return Case(self._run, (), (*fresh, cache, *places), 2 * cache.keys.nbytes, work)


@dataclass(frozen=True)
class DecodeLayer:
    """The router may know of more experts than there are: it is made to choose the first ones."""

    weights: tuple[tuple[str, Matrix], ...]  # by role
    rows: int
    head: int
    capacity: int
    settings: LayerSettings
    tiling: Tiling | None = None
    operation: str = OPERATION

    def __str__(self) -> str:
        types = dict.fromkeys(name for _, (name, shape) in self.weights if len(shape) > 1)
        return f"{', '.join(types)}, for {counted(self.rows, 'sequence')}"

    def _run(self, kernels: Kernels, _: Array, weights: Any, x: Array, logits: Array, *state: Any) -> list[Array]:
        places, (after, cache) = state[1], kernels.run(OPERATION, x, weights, *state, self.settings)
        change = jnp.where((places.stops > places.starts)[:, None], after - x, 0)
        # Alone, it may choose among all the experts.
        choose = partial(kernels.target.pallas.choose, kernels.target) if kernels.support else reference_layer.choose
        with jax.enable_x64(False):
            ids, shares = choose(logits, places.limits, self.settings)
        return [change, (1 + ids) * shares, *_cached(cache, places.starts, places.stops)]

    def case(self) -> Case:
        matrices, k, (starts, stops, slots) = (
            dict(self.weights),
            self.settings.experts_per_token,
            _places(self.rows, 1, self.capacity),
        )
        gains, limits = (
            {"value": _newest_gain(starts), "down": 3, "query": 0.5, "query_norm": 0.5},
            k - np.arange(self.rows, dtype=np.int32) % k,
        )
        weights = {role: _weight(n, matrix, gains.get(role, 1)) for n, (role, matrix) in enumerate(self.weights)}
        experts, hidden = matrices["router"].shape
        # Inputs have a mean, on which the logits depend so much that no rounding changes their order.
        merits = np.append(np.random.default_rng(0).permutation(k) / 2, np.full(experts - k, -2))
        weights["router"] = (merits[:, None] / hidden + _normal(5, experts, hidden) / hidden).astype(np.float32)
        if self.rows > 2:  # the last is idle, and names a slot that is in use
            starts[-1], stops[-1], limits[-1], slots[-1] = 0, 0, 0, slots[0]
        angles = 3 * _normal(6, self.rows, 1, self.head // 2)
        places = Places._make([np.cos(angles), np.sin(angles), starts, stops, slots, limits])
        cache = _cache_before(starts, matrices["key"].shape[0] // self.head, self.capacity, self.head)
        moved = 2 * cache.keys.nbytes + sum(
            plane.nbytes * (k / len(plane) if weight.ndim == 3 else 1)
            for weight in weights.values()
            for plane in jax.tree.leaves(weight)
        )
        return Case(
            self._run,
            weights,
            (1 + _normal(7, self.rows, hidden), _normal(8, self.rows, experts), cache, places),
            moved,
            tolerance=_LAYER_TOLERANCE,
        )


@dataclass(frozen=True)
class DeltaRule:
    """One sequence, in rows as a step has them."""

    rows: int
    tokens: int
    heads: Heads
    taps: int = 4

    def _run(self, kernels: Kernels, _: Array, __: Any, *operands: Any) -> list[Array]:
        return jax.tree.leaves(kernels.run("delta_rule", self.heads, *operands, None))

    def case(self) -> Case:
        heads, each = self.heads, (self.rows, self.tokens)
        gates, starts = (
            _normal(1, 2, *each, heads.count * heads.group),
            5 + self.tokens * np.arange(self.rows, dtype="i"),
        )
        inputs = DeltaInputs._make(
            [_normal(0, *each, heads.channels), -np.exp(2 * gates[0] - 3), np.sin(gates[1]) ** 2]
        )
        state = jax.tree.map(lambda like: _normal(2, *like.shape) / 4, DeltaState.shapes(heads, self.taps, 1))
        operands = inputs, _normal(3, self.taps, heads.channels) / 2, state, starts, starts + self.tokens, 0 * starts
        moved, work = 2 * state.memory.nbytes + inputs.channels.nbytes, 7 * self.rows * self.tokens * state.memory.size
        return Case(self._run, (), operands, moved, work)


Trial = Products | Attention | DecodeLayer


# From a call that a model makes to a trial of the same kernel: its widths and tiles, but few experts and rows.

_EXPERTS = 4
_MOST_WEIGHT_ROWS = 1 << 15  # of a vocabulary. They are enough to fill a card, as all would
_MOST_ATTENDING = 40  # tokens, which in groups of 8 heads make more than a block on any device
_MOST_KEYS = 1024
_MOST_DENSE_TOKENS = 512  # past which no table has another tiling


def _smaller(matrix: Matrix, experts: int = _EXPERTS) -> Matrix:
    if len(matrix.shape) == 3:
        return matrix._replace(shape=(experts, *matrix.shape[1:]))
    rows, *columns = matrix.shape
    return matrix._replace(shape=(min(rows, _MOST_WEIGHT_ROWS + rows % 1024), *columns))


def _products(target: Target, operation: str, x: Array, matrices: Sequence[Matrix], ids: Array | None) -> Products:
    among = all if operation == "matmul" and ids is None else any  # which takes dense floats apart from the packed
    floats = operation != "weight_gradient" and among(matrix.type_name not in FORMATS for matrix in matrices)
    smaller = tuple(map(_smaller, matrices))
    if ids is None:
        tiling = dense_tiling(target, len(x), floats)
        alike = [count for count in range(1, _MOST_DENSE_TOKENS) if dense_tiling(target, count, floats) == tiling]
        return Products(operation, smaller, min(alike, key=lambda n: abs(n - tiling.tokens - 3)), 0, x.dtype.name)
    tiling = expert_tiling(target, ids.size, matrices[0].shape[0], floats)
    # Sorted, some experts get a second tile.
    tokens, k = ids.shape if len(ids) <= MOST_TOKENS_UNSORTED else (2 * tiling.tokens + 3, 2)
    return Products(operation, smaller, tokens, k, x.dtype.name, x.ndim == 2, gaps=True, tiling=tiling)


def trial_of(target: Target, operation: str, operands: Sequence[Any]) -> Trial:
    x = operands[0]
    if operation == "attention":
        (rows, tokens, heads, head), (_, key_heads, capacity, _) = x.shape, operands[3].keys.shape
        rows, tokens, capacity = min(rows, 2), min(tokens, _MOST_ATTENDING), min(capacity, _MOST_KEYS)
        return Attention(rows, tokens, heads, key_heads, head, capacity, packed=operands[-1] is not None)
    if operation == OPERATION:
        _, weights, cache, _, settings = operands
        k, (*_, capacity, head) = settings.experts_per_token, cache.keys.shape
        matrices = tuple((role, _smaller(Matrix.of(weight), k)) for role, weight in sorted(weights.items()))
        tiling = expert_tiling(target, len(x) * k, weights["gate"].shape[0])
        return DecodeLayer(matrices, len(x), head, min(capacity, _MOST_KEYS), settings, tiling)
    if operation == "weight_gradient":
        _, dy, ids, experts = operands
        return _products(target, operation, x, [Matrix("F32", (experts, dy.shape[-1], x.shape[-1]))], ids)
    _, given, ids = operands
    stacks: Sequence[Weight] = [given] if operation == "input_gradient" else given
    return _products(target, operation, x, list(map(Matrix.of, stacks)), getattr(ids, "ids", ids))

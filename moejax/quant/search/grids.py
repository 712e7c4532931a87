"""The values that a format's codes can take, and how to find the nearest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.quant.blocks import PARITY, BlockFormat, Codebook, Coding

# The arithmetic of a search, in the form that XLA turns into plain vector loops.
#
# Arrays are [weights of a run, runs of a group, groups of a block, blocks], so a vector lane is a block. Trials add an
# axis after the first. Short reductions are written out: XLA's own are slow on a CPU, and their order is not fixed.

RUNS, GROUPS = -3, -2
# JAX 0.10 would otherwise drop the barriers of `kept` before they have had their effect.
KEEPING = {"xla_disable_hlo_passes": "cse_barrier_expander"}
Tree = TypeVar("Tree")
Combine = Callable[[Array, Array], Array]


def kept(tree: Tree) -> Tree:
    """Ends a loop here. Left alone, XLA would compute this again for each of its users."""
    return lax.optimization_barrier(tree)


def total(terms: Iterable[Array], combine: Combine = jnp.add) -> Array:
    return reduce(combine, terms)


def along(array: Array, axis: int, combine: Combine = jnp.add) -> Array:
    """Reduces along an axis, which is kept with length 1."""
    if (size := array.shape[axis]) == 1:
        return array
    array = kept(array)
    return kept(total((lax.index_in_dim(array, index, axis % array.ndim) for index in range(size)), combine))


def over_runs(array: Array, count: int, combine: Combine = jnp.add) -> Array:
    """Combines each `count` neighbouring runs, and gives all of them the result."""
    sets = array.reshape(*array.shape[:RUNS], -1, count, *array.shape[GROUPS:])
    return kept(jnp.broadcast_to(along(sets, RUNS, combine), sets.shape).reshape(array.shape))


def nearest_integer(y: Array, low: int, high: int) -> Array:
    return lax.round(jnp.clip(y, low, high), lax.RoundingMethod.TO_NEAREST_EVEN)


def ratio(a: Array | float, b: Array) -> Array:
    """`a / b`, but 0 where b is nearly 0. A NaN in b still gives NaN."""
    usable = ~(jnp.abs(b) < 1e-25)
    return a * usable / jnp.where(usable, b, 1)


def best_of(errors: Array, candidates: Array) -> Array:
    """The candidate with the least error along the first axis. The first wins a tie.

    It is picked with bit masks, since XLA does not vectorise a select between loads.
    """
    errors, bits = kept((errors, lax.bitcast_convert_type(candidates, jnp.int32)))
    least, best = errors[0], bits[0]
    for index in range(1, len(errors)):
        best ^= (best ^ bits[index]) & -(errors[index] < least).astype(jnp.int32)
        least = jnp.minimum(least, errors[index])
    return kept(lax.bitcast_convert_type(best, candidates.dtype))


Weights = Float32[Array, "run runs groups blocks"]
Run = Sequence[Array] | Weights  # as a list, one loop serves all its weights
Fields = dict[str, Int32[Array, "_ runs groups blocks"]]  # by the name of a `BlockFormat` field


def _polynomial(coefficients: np.ndarray, y: Array) -> Array:
    return reduce(lambda result, coefficient: result * y + coefficient, coefficients[1:], coefficients[0])


def _look_up(table: Sequence[int], index: Array) -> Array:
    """`table[index]`, computed as a line with corrections, since a gather would not be vectorised."""
    line = table[0] + (table[1] - table[0]) * np.arange(len(table))
    corrections = [(index == i) * int(table[i] - line[i]) for i in range(len(table)) if table[i] != line[i]]
    return total([index * int(table[1] - table[0]) + int(table[0]), *corrections]).astype(jnp.float32)


@dataclass(frozen=True)
class Grid:
    """Evenly spaced integers. Targets `y` are weights over their scale, and `w` is how much each matters."""

    format: BlockFormat

    @property
    def run(self) -> int:
        """How many weights one loop takes together."""
        return self.format.group_size

    @property
    def group_shape(self) -> tuple[int, int]:
        return self.format.group_size // self.run, self.run

    @property
    def ends(self) -> tuple[int, int]:
        assert self.format.codes
        return -self.format.codes.zero_point, 2**self.format.code_bits - 1 - self.format.codes.zero_point

    def fold(self, x: Weights, w: Weights) -> tuple[Weights, Fields]:
        """Takes out whatever does not depend on the scale."""
        return x, {}

    def unfold(self, x: Weights, fields: Fields) -> Weights:
        return x

    def nearest(self, y: Run, w: Run, care: int) -> Run:
        """Rounds well enough to compare scales. `care` is how many of a codebook's entries are tried."""
        return [nearest_integer(target, *self.ends) for target in y]

    def encode(self, y: Weights, w: Weights, care: int) -> tuple[Weights, Fields]:
        values = kept(nearest_integer(y, *self.ends))
        return values, {"codes": values.astype(jnp.int32) - self.ends[0]}


class Table(Grid):
    """Sixteen unevenly spaced integers. Polynomials stand in for the table while scales are compared."""

    @property
    def ends(self) -> tuple[int, int]:
        return self.format.table[0], self.format.table[-1]

    @property
    def _edges(self) -> np.ndarray:
        return np.convolve(self.format.table, [0.5, 0.5], "valid")

    def nearest(self, y: Run, w: Run, care: int) -> Run:
        to_code = np.polyfit(self._edges, np.arange(15) + 0.5, 5).astype(np.float32)
        to_value = np.polyfit(np.arange(16), self.format.table, 3).astype(np.float32)
        return [_polynomial(to_value, nearest_integer(_polynomial(to_code, target), 0, 15)) for target in y]

    def encode(self, y: Weights, w: Weights, care: int) -> tuple[Weights, Fields]:
        codes = kept(total((y > float(edge)).astype(jnp.int32) for edge in self._edges))
        return kept(_look_up(self.format.table, codes)), {"codes": codes}


@cache
def _neighbours(book: Codebook, count: int) -> Int32[np.ndarray, "count cells"]:
    """For each point of the full lattice, the nearest entries: as words of their levels, with the index above."""
    levels = np.searchsorted(book.levels, book.entries)
    cells = np.array(list(product(range(len(book.levels)), repeat=book.width)), np.float32)
    distances = np.square(levels).sum(axis=1, dtype=np.float32) - 2 * cells @ levels.T.astype(np.float32)
    words = (levels << book.level_bits * np.arange(book.width)).sum(axis=1) | np.arange(len(levels)) << 16
    return words[np.argsort(distances.astype(np.int16), axis=1, kind="stable")[:, :count].T].astype(np.int32)


class Entries(Grid):
    """A codebook. A run is rounded to the full lattice, and the best of the entries near that point is taken."""

    @property
    def book(self) -> Any:
        return self.format.codebook

    @property
    def run(self) -> int:
        return self.book.width

    @property
    def ends(self) -> tuple[int, int]:
        return 0, int(self.book.levels[-1])

    def _level(self, word: Array, weight: Any) -> Array:
        return word >> weight * self.book.level_bits & 2**self.book.level_bits - 1

    def _value(self, word: Array, weight: Any) -> Array:
        return _look_up(self.book.levels, self._level(word, weight))

    def _best_word(self, y: Run, w: Run, care: int) -> Array:
        levels, table = self.book.levels.tolist(), _neighbours(self.book, care)
        steps = [(target - levels[0]) * ((len(levels) - 1) / (levels[-1] - levels[0])) for target in y]
        cell = total((nearest_integer(step, 0, len(levels) - 1) for step in steps), lambda a, b: a * len(levels) + b)
        ranks = table.shape[1] * np.arange(care).reshape(-1, *[1] * cell.ndim)
        places = kept(cell.astype(jnp.int32)) + ranks
        words = kept(jnp.asarray(table.ravel()).at[places].get(mode="clip", wrap_negative_indices=False))
        misses = [step - self._level(words, weight) for weight, step in enumerate(steps)]
        return best_of(total(weight * miss * miss for weight, miss in zip(w, misses, strict=True)), words)

    def nearest(self, y: Run, w: Run, care: int) -> Run:
        word = self._best_word(y, w, care)
        return [self._value(word, weight) for weight in range(self.run)]

    def encode(self, y: Weights, w: Weights, care: int) -> tuple[Weights, Fields]:
        word = self._best_word(kept(y), w, care)[None]
        values = kept(self._value(word, np.arange(self.run).reshape(-1, 1, 1, 1)))
        return values, {"indices": word >> 16 & 255, "high_indices": word >> 24 & 7, "nudges": word >> 30}


class SignedEntries(Entries):
    """Entries are magnitudes, and each weight has a sign."""

    def fold(self, x: Weights, w: Weights) -> tuple[Weights, Fields]:
        negative = kept((x < 0).astype(jnp.int32))
        if self.format.codes and PARITY in self.format.codes.positions:
            # Of each 8, an even number are negative. If not, the one that costs least takes the wrong sign.
            places = np.arange(self.format.group_size).reshape(-1, self.run).T[..., None, None] % 8
            costs, runs = kept(lax.bitcast_convert_type(w * jnp.abs(x), jnp.int32) & ~7 | places), 8 // self.run
            odd = over_runs(total(negative, jnp.bitwise_xor), runs, jnp.bitwise_xor)
            negative = kept(negative ^ odd & (costs == over_runs(total(costs, jnp.minimum), runs, jnp.minimum)))
        return kept(x * (1 - 2 * negative)), {"codes": negative}

    def unfold(self, x: Weights, fields: Fields) -> Weights:
        return x * (1 - 2 * fields["codes"])


class NudgedEntries(Entries):
    """Entries have their own signs, and one or more runs move up or down by 1 together. Bit 30 of a word says which."""

    def _value(self, word: Array, weight: Any) -> Array:
        return super()._value(word, weight) + (1 - 2 * (word >> 30))

    def _best_word(self, y: Run, w: Run, care: int) -> Array:
        assert self.format.nudges
        down = np.arange(2).reshape(2, *[1] * y[0].ndim)
        words = super()._best_word([target - (1 - 2 * down) for target in y], w, care) | down << 30
        errors = total(w[i] * jnp.square(target - self._value(words, i)) for i, target in enumerate(y))
        return best_of(over_runs(errors, self.format.block_size // self.format.nudges.count // self.run), words)


def grid_of(block_format: BlockFormat) -> Grid:
    if block_format.codebook:
        return (NudgedEntries if block_format.nudges else SignedEntries)(block_format)
    return (Table if block_format.coding == Coding.TABLE else Grid)(block_format)

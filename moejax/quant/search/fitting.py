"""Scales and offsets by trial: round with each, and keep the one with the least weighted squared error.

First each group gets its own float scale. If the format stores these as small multiples of the block's, the multiples
on either side are then tried in the same way. Last, the stored floats are fitted to the codes by least squares.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.quant.blocks import BlockFormat, Field
from moejax.quant.decode import read_number
from moejax.quant.search.grids import (
    GROUPS,
    RUNS,
    Combine,
    Fields,
    Grid,
    Run,
    Weights,
    along,
    best_of,
    grid_of,
    kept,
    ratio,
    total,
)


class Effort(NamedTuple):
    reaches: tuple[float, ...]  # where a group's extreme weight is put, as a share of the grid's extreme value
    spread: float = 2  # a weight counts sqrt(spread * mean square + its own square) times its importance
    care: tuple[int, int] = (0, 0)  # how many codebook entries are compared: in a trial, and afterwards


def _around(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(np.linspace(first, last, count).tolist())


EFFORTS = {
    "Q4_0": Effort(_around(0.88, 1.14, 12), 1),
    "Q5_0": Effort(_around(0.91, 1.06, 12), 1),
    "Q4_1": Effort(_around(0.94, 1.1, 5), 1),
    "Q5_1": Effort(_around(0.96, 1.04, 5), 1),
    "Q2_K": Effort(_around(0.95, 1.45, 4), 1),
    "Q3_K": Effort(_around(0.75, 1.25, 8)),
    "Q4_K": Effort(_around(0.94, 1.1, 4)),
    "Q5_K": Effort(_around(0.96, 1.04, 4)),
    "Q6_K": Effort(_around(0.92, 1.02, 10), 100),
    "IQ4_NL": Effort((*_around(0.85, 1.1, 7), *_around(-0.8, -0.95, 3))),
    "IQ4_XS": Effort((*_around(0.85, 1.1, 7), *_around(-0.8, -0.95, 3))),
    "IQ3_S": Effort(_around(0.8, 1.15, 8), 2, (3, 8)),
    "IQ3_XXS": Effort(_around(0.75, 1.15, 10), 2, (4, 12)),
    "IQ2_S": Effort(_around(0.8, 1.4, 6), 2, (4, 16)),
    "IQ2_XS": Effort(_around(0.8, 1.4, 6), 1, (4, 16)),
    "IQ2_XXS": Effort(_around(0.8, 1.4, 8), 1, (6, 24)),
    "IQ1_M": Effort(_around(1.2, 2.4, 4), 2, (4, 16)),
    "IQ1_S": Effort(_around(1.2, 2.4, 4), 2, (4, 16)),
}
_LEAST_IMPORTANCE = 1e-6  # beside a block's greatest
_HEADROOM = 1.05


class Line(NamedTuple):
    """weight = scale * value + offset, for each group."""

    scale: Array
    offset: Any = None

    def times(self, other: "Line") -> "Line":
        return kept(jax.tree.map(jnp.multiply, self, other))

    def best(self, errors: Array) -> "Line":
        return jax.tree.map(lambda trials: best_of(errors, trials), self)

    def shifted(self, x: Array) -> Array:
        return x if self.offset is None else x - self.offset


def _over_group(terms: Iterable[Array], combine: Combine = jnp.add) -> Array:
    return along(total(terms, combine), RUNS, combine)


def _over_block(terms: Iterable[Array], combine: Combine = jnp.add) -> Array:
    return along(_over_group(terms, combine), GROUPS, combine)


def _further(least: Array, most: Array) -> Array:
    return kept(jnp.where(most > -least, most, least))


def _transposed(array: Array) -> Array:
    """Transposes by way of a flat array, since XLA would otherwise keep the old order in memory."""
    return kept(array.T.ravel()).reshape(array.shape[::-1])


def _as_trials(values: Any) -> np.ndarray:
    return np.array(values, np.float32).reshape(-1, 1, 1, 1)


class _Groups(NamedTuple):
    grid: Grid
    x: Weights
    w: Weights

    def dot(self, *factors: Run) -> Array:
        return _over_group(total(terms, jnp.multiply) for terms in zip(self.w, *factors, strict=True))

    def rounded(self, line: Line, care: int) -> Run:
        inverse = kept(ratio(1, line.scale))
        return self.grid.nearest([line.shifted(x) * inverse for x in self.x], self.w, care)

    def error(self, line: Line, values: Run) -> Array:
        misses = [line.shifted(x) - line.scale * value for x, value in zip(self.x, values, strict=True)]
        return self.dot(misses, misses)

    def fit(self, values: Run) -> tuple[Line, Array]:
        """Returns the least-squares line for these values, and its error up to a constant."""
        qx, qq = self.dot(values, self.x), self.dot(values, values)
        if not self.grid.format.offsets:
            return Line(qx / (qq + 1e-25)), -qx * qx / (qq + 1e-25)
        q, (x, weight) = self.dot(values), kept((self.dot(self.x), self.dot()))
        qx, qq, q = kept((qx, qq, q))
        variance = weight * qq - q * q
        scale = kept(ratio(weight * qx - q * x, variance * (variance > 1e-5 * weight * qq)))
        offset = kept(ratio(x - scale * q, weight))
        if self.grid.format.sub_offsets:  # these have no sign
            scale, offset = kept((jnp.where(offset > 0, ratio(qx, qq), scale), jnp.minimum(offset, 0)))
        return Line(scale, offset), -scale * qx - offset * x


def _trial_lines(groups: _Groups, reaches: tuple[float, ...]) -> Line:
    block_format, (low, high) = groups.grid.format, groups.grid.ends
    least, most = kept([_over_group(groups.x, pick) for pick in (jnp.minimum, jnp.maximum)])
    if not block_format.offsets:
        extreme = _further(least, most)
        return Line((extreme if low else jnp.abs(extreme)) * (1 / _as_trials(reaches) / (low or high)))
    least = jnp.minimum(least, 0) if block_format.sub_offsets else least
    below, above = map(_as_trials, zip(*product(reaches, repeat=2), strict=True))  # each end moves on its own
    scale = (most - least) * (2 / (high * (below + above)))
    return Line(scale, least + scale * (high / 2 * (below - 1)))


def _stored_names(block_format: BlockFormat) -> list[str]:
    return ["scales", "offsets"][: 1 + bool(block_format.offsets)]


def _as_stored(field: Field, value: Array, size: Array) -> tuple[Array, Array]:
    """A float16's bits, and what they mean for a block that was divided by `size`."""
    half = (kept(value) * size / field.step).astype(jnp.float16)
    bits = kept(lax.bitcast_convert_type(half, jnp.uint16).astype(jnp.int32))
    overflowed = jnp.where(bits & 0x7C00 == 0x7C00, jnp.nan, 0)
    return bits, kept(ratio(read_number(field, bits, has_float16=False), size) + overflowed)


def _unit(field: Field, unit_field: Field, wanted: Array, size: Array) -> Array:
    """A block's scale or offset, chosen so that its multiples reach every group's wanted value."""
    extreme = _further(along(wanted, GROUPS, jnp.minimum), along(wanted, GROUPS, jnp.maximum))
    reach = max(-field.zero_point, (2**field.width - 1) * field.step - field.zero_point, key=abs)
    return _as_stored(unit_field, extreme / reach, size)[1]


def _units(block_format: BlockFormat, line: Line, size: Array) -> Line:
    fields = block_format.fields
    named = zip(_stored_names(block_format), line, strict=False)
    return Line(*(_unit(fields[f"sub_{name}"], fields[name], wanted, size) for name, wanted in named))


def _multiple_below(field: Field, unit: Array, wanted: Array) -> Array:
    below = jnp.floor((wanted * kept(ratio(1, unit)) + field.zero_point) / field.step)
    return kept(jnp.clip(below, 0, 2**field.width - 2) * field.step - field.zero_point)


def _in_multiples(groups: _Groups, line: Line, units: Line, care: int) -> Line:
    fields = groups.grid.format.fields
    scale = _multiple_below(fields["sub_scales"], units.scale, line.scale)
    trials = Line(scale + _as_trials([0, fields["sub_scales"].step]))
    if line.offset is not None:
        offset = _multiple_below(fields["sub_offsets"], units.offset, line.offset)
        trials = Line(scale + _as_trials([0, 0, 1, 1]), offset + _as_trials([0, 1, 0, 1]))
    lines = units.times(trials)
    return trials.best(groups.error(lines, groups.rounded(lines, care)))


def _refit_units(groups: _Groups, units: Line, multiples: Line, values: Run) -> Line:
    scale, offset = multiples
    qq = along(scale * scale * groups.dot(values, values), GROUPS)
    qx = along(scale * groups.dot(values, groups.x), GROUPS)
    if offset is None:
        return Line(ratio(qx, qq))
    q, x = along(scale * offset * groups.dot(values), GROUPS), along(offset * groups.dot(groups.x), GROUPS)
    weight = along(offset * offset * groups.dot(), GROUPS)
    determinant = weight * qq - q * q
    solved = ratio(weight * qx - q * x, determinant), ratio(qq * x - q * qx, determinant)
    return Line(*(jnp.where(determinant > 1e-3 * weight * qq, *pair) for pair in zip(solved, units, strict=True)))


def _size_of(raw: Weights) -> Array:
    """Each block is brought to size 1, so that no sum can overflow or vanish."""
    return kept(_over_block(map(jnp.abs, raw), jnp.maximum))


def _grouped(block_format: BlockFormat, raw: Weights, given: Weights, size: Array) -> tuple[_Groups, Fields]:
    grid, most = grid_of(block_format), kept(_over_block(given, jnp.maximum))
    x = kept(raw * kept(ratio(1, size)))
    floor = kept(EFFORTS[block_format.name].spread / x[..., 0].size * _over_block(map(jnp.square, x)))
    w = kept((given * kept(ratio(1, most)) + _LEAST_IMPORTANCE) * jnp.sqrt(floor + x * x))
    x, fields = grid.fold(x, w)
    return _Groups(grid, x, w), fields


def _best_line(groups: _Groups, reaches: tuple[float, ...], care: int) -> Line:
    trials = kept(_trial_lines(groups, reaches))
    line = trials.best(groups.fit(groups.rounded(trials, care))[1])
    return kept(groups.fit(groups.rounded(line, care))[0])


class Units(NamedTuple):
    """The scales and offsets of blocks, fixed in advance so that their groups can be fitted a few at a time."""

    line: Line
    size: Array


def units_for(block_format: BlockFormat, raw: Weights, given: Weights) -> Units:
    """Chooses units from a rough fit, since the weights will move before they are rounded."""
    effort, size = EFFORTS[block_format.name], _size_of(raw)
    line = _best_line(_grouped(block_format, raw, given, size)[0], (float(np.median(effort.reaches)),), effort.care[0])
    return Units(_units(block_format, jax.tree.map(lambda wanted: wanted * _HEADROOM, line), size), size)


class Fitted(NamedTuple):
    bits: dict[str, Int32[Array, "count blocks"]]  # of each field
    decoded: Weights
    error: Float32[Array, " blocks"]  # the sum of importance times the squared error
    energy: Float32[Array, " blocks"]  # and times the squared weight


def fit_groups(block_format: BlockFormat, raw: Weights, given: Weights, fixed: Units | None = None) -> Fitted:
    """Fits whole blocks or, given `fixed` units, only some of their groups."""
    effort, size = EFFORTS[block_format.name], fixed.size if fixed else _size_of(raw)
    groups, fields = _grouped(block_format, raw, given, size)
    grid, x, w = groups
    line = _best_line(groups, effort.reaches, effort.care[0])
    if block_format.sub_scales:
        units = fixed.line if fixed else _units(block_format, line, size)
        multiples = _in_multiples(groups, line, units, effort.care[1])
        line = units.times(multiples)
    rounded, codes = grid.encode(line.shifted(x) * kept(ratio(1, line.scale)), w, effort.care[1])
    if not fixed:
        units = _refit_units(groups, units, multiples, rounded) if block_format.sub_scales else groups.fit(rounded)[0]

    fields, stored = fields | codes, []
    for index, name in enumerate(_stored_names(block_format)):
        fields[name], value = _as_stored(block_format.fields[name], units[index], size)
        if sub := block_format.fields.get(f"sub_{name}"):
            fields[f"sub_{name}"] = ((multiples[index] + sub.zero_point) / sub.step).astype(jnp.int32)
            value = kept(value * multiples[index])
        stored.append(value)
    bits, parts = {}, block_format.block_size // x[..., 0].size
    for name, field in block_format.fields.items():
        in_order = jnp.moveaxis(fields[name].T, 0, -1).reshape(-1, x.shape[-1])
        bits[name] = in_order[:: len(in_order) // max(1, field.count // parts)]
    plain, line = groups._replace(w=given), Line(*stored)
    sums = plain.error(line, rounded), plain.dot(x, x)
    error, energy = ((along(each, GROUPS) * size * size).ravel() for each in sums)
    return Fitted(bits, grid.unfold(sum(stored[1:], line.scale * rounded), fields) * size, error, energy)


def search(
    block_format: BlockFormat, values: Float32[Array, "blocks weights"], importance: Float32[Array, "blocks weights"]
) -> Fitted:
    shape = len(values), -1, *grid_of(block_format).group_shape
    return fit_groups(block_format, _transposed(values.reshape(shape)), _transposed(importance.reshape(shape)))

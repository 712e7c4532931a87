"""Cutting a product into tiles, each of one expert."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.quant import PackedWeight, Weight

# Permuting assignments (a token and one of its experts) into tiles that each belong to one expert, and back.

NO_EXPERT = -1  # the id of an assignment that costs nothing and gives zero, such as one for another device
MOST_TOKENS_UNSORTED = 4


class TokenTiles(NamedTuple):
    """There are tiles enough for the worst routing, so that no token is ever dropped."""

    owners: Int32[Array, " tiles"]  # each one's expert, or `NO_EXPERT` if it is empty
    assignments: Int32[Array, "tiles size"]  # in each slot, or -1 in a spare one
    slots: Int32[Array, "tokens k"]  # of each assignment, counting through all tiles
    skipped: Bool[Array, "tokens k"]  # their slots mean nothing
    order: Literal["tokens", "assignments", "experts"]  # of the tiles. The first two need no gather

    @property
    def experts(self) -> Int32[Array, " tiles"]:
        """Each tile's expert, or 0 for an empty tile, so that it is safe to index with."""
        return jnp.maximum(self.owners, 0)

    @property
    def live(self) -> Bool[Array, " tiles"]:
        return self.owners != NO_EXPERT

    def counts(self, expert_count: int) -> Int32[Array, " experts"]:
        """How many tiles each expert has."""
        return jnp.zeros(expert_count, jnp.int32).at[self.experts].add(self.live)

    def permute(self, x: Float[Array, "tokens *k columns"]) -> Float[Array, "#tiles size columns"]:
        """A spare slot holds any row, and x may have spare rows. If all tiles would be alike, there is only one."""
        rows, size = lax.collapse(x, 0, -1), self.assignments.shape[1]
        if self.order == "tokens" or (self.order == "assignments" and x.ndim == 2):
            return pad_to(rows, size, 1).reshape(-1, size, rows.shape[1])
        each = self.slots.shape[1] if x.ndim == 2 else 1
        return rows.at[jnp.maximum(self.assignments, 0) // each].get(mode="promise_in_bounds")

    def permute_with_zeros(self, x: Float[Array, "tokens *k columns"]) -> Float[Array, "tiles size columns"]:
        return jnp.where((self.assignments >= 0)[..., None], self.permute(x), 0)

    def unpermute(self, tiles: Float[Array, "tiles size rows"]) -> Float32[Array, "tokens k rows"]:
        rows = lax.collapse(tiles, 0, 2)
        in_order = self.order == "tokens"
        rows = rows[: len(self.slots), None] if in_order else rows.at[self.slots].get(mode="promise_in_bounds")
        return jnp.where(self.skipped[..., None], 0, rows.astype(jnp.float32))

    def combine(
        self, tiles: Float[Array, "tiles size rows"], shares: Float32[Array, "tokens k"]
    ) -> Float32[Array, "tokens rows"]:
        """Each token's weighted sum. It is unrolled, since on a GPU a reduction of a gather is ten times slower."""
        columns = zip(self.slots.T[..., None], self.skipped.T[..., None], strict=True)
        each = (self._replace(slots=slots, skipped=skipped).unpermute(tiles)[:, 0] for slots, skipped in columns)
        return sum(rows * share[:, None] for rows, share in zip(each, shares.T, strict=True))  # type: ignore[return-value]


def tile_in_order(tokens: int, size: int) -> TokenTiles:
    """Tiles for a dense weight, which counts as expert 0 of every token."""
    tile_count = -(-tokens // size)
    slots = jnp.arange(tile_count * size).reshape(-1, size)
    assignments, skipped = jnp.where(slots < tokens, slots, -1), jnp.zeros((tokens, 1), bool)
    return TokenTiles(jnp.zeros(tile_count, jnp.int32), assignments, jnp.arange(tokens)[:, None], skipped, "tokens")


def tile_each(ids: Int32[Array, "tokens k"], size: int) -> TokenTiles:
    """A tile for every assignment: in decoding few experts repeat, and sorting costs more than it saves.

    A token has the same slot in each of its tiles, so all tiles can share one copy of the tokens.
    """
    each = jnp.arange(ids.size)
    token = each // ids.shape[1]
    assignments = jnp.where(jnp.arange(size) == token[:, None], each[:, None], -1)
    return TokenTiles(
        ids.ravel(), assignments, (size * each + token).reshape(ids.shape), ids == NO_EXPERT, "assignments"
    )


def tile_by_expert(ids: Int32[Array, "tokens k"], expert_count: int, size: int) -> TokenTiles:
    """Experts in order, and within each the assignments in order."""
    flat, each, skipped = ids.ravel(), jnp.arange(ids.size), ids == NO_EXPERT
    tile_count = (flat.size + min(expert_count, flat.size) * (size - 1)) // size
    arrivals = jnp.cumsum(flat[:, None] == jnp.arange(expert_count), axis=0, dtype=jnp.int32)
    tiles_of_expert = -(-arrivals[-1] // size)
    ends = jnp.cumsum(tiles_of_expert)
    slots = (ends - tiles_of_expert)[flat] * size + arrivals[each, flat] - 1
    places = jnp.where(skipped.ravel(), tile_count * size + each, slots)
    assignments = jnp.full(tile_count * size, -1).at[places].set(each, mode="drop", unique_indices=True)
    tile = jnp.arange(tile_count)
    owners = jnp.where(tile < ends[-1], (tile[:, None] >= ends[:-1]).sum(axis=1, dtype=jnp.int32), NO_EXPERT)
    slots = jnp.where(skipped, 0, slots.reshape(ids.shape))
    return TokenTiles(owners, assignments.reshape(-1, size), slots, skipped, "experts")


def make_tiles(tokens: int, ids: Int32[Array, "tokens k"] | None, expert_count: int, size: int) -> TokenTiles:
    """`tokens` counts only for a dense weight."""
    if ids is None:
        return tile_in_order(tokens, size)
    if len(ids) <= min(size, MOST_TOKENS_UNSORTED):
        return tile_each(ids, size)
    return tile_by_expert(ids, expert_count, size)


# How a product is cut up on each kind of accelerator.


@dataclass(frozen=True)
class Tiling:
    tokens: int  # in a tile
    streams: int  # tiles of weight rows that a block multiplies by the same tokens
    stages: int = 0  # GPU: spans in flight for wgmma; 0 means direct loads and mma
    blocks: int = 1  # GPU: rows are split among blocks, each summing some spans, until there are this many


_MMA = {5: Tiling(8, 1, blocks=512), 11: Tiling(16, 1, blocks=256), math.inf: Tiling(32, 2)}
_MXU = {12: Tiling(16, 2), 24: Tiling(32, 2), 48: Tiling(64, 2), math.inf: Tiling(128, 2)}
_WIDE_MXU = _MXU | {192: Tiling(128, 2), math.inf: Tiling(256, 2)}

# By device, and then by the most tokens that an expert gets on average. Only Hopper's come from measurements.
TILINGS = {
    "hopper": {
        1: Tiling(8, 1, stages=4, blocks=512),
        5: Tiling(8, 2, stages=2, blocks=128),
        11: Tiling(16, 2, stages=2, blocks=128),
        22: Tiling(32, 2, stages=2, blocks=128),
        math.inf: Tiling(64, 2, stages=2),
    },
    "ampere": _MMA,
    "v4": {most: replace(tiling, streams=1) for most, tiling in _MXU.items()},  # it has a quarter of the VMEM
    "v5e": _MXU,
    "v5p": _MXU,
    "v6e": _WIDE_MXU,
    "7x": _WIDE_MXU,
}


def _from_table(target: Target, tokens_per_expert: float, floats: bool) -> Tiling:
    generation = target.pallas.generation(target)
    table = _MMA if floats and generation == "hopper" else TILINGS[generation]  # only packed weights go by wgmma
    return table[min(most for most in table if tokens_per_expert <= most)]


def dense_tiling(target: Target, tokens: int, floats: bool = False) -> Tiling:
    """A dense weight needs no room for uneven loads."""
    return _from_table(target, tokens * 0.6, floats)


def expert_tiling(target: Target, assignments: int, experts: int, floats: bool = False) -> Tiling:
    return target.tiling or _from_table(target, assignments / target.peers / experts, floats)


def for_backward(target: Target, tiling: Tiling) -> Tiling:
    """In a GPU's backward products the tokens are a tensor core's left operand, which has 64 rows."""
    return Tiling(64, 2, stages=min(tiling.stages, 2)) if target.backend == "gpu" else tiling


def neighbours(target: Target, tiling: Tiling) -> list[Tiling]:
    """Other tilings that are worth timing. Each has one of this tiling's numbers halved or doubled."""
    ranges = {"tokens": (8, 128), "streams": (1, 4), "stages": (2, 4), "blocks": (128, 1024)}
    ranges |= {"tokens": (16, 256)} if target.backend == "tpu" else {}
    return [
        replace(tiling, **{name: value})
        for name, (least, most) in ranges.items()
        for value in (getattr(tiling, name) // 2, getattr(tiling, name) * 2)
        if least <= value <= most
    ]


def plan_tiles(target: Target, tokens: int, ids: Array | None, weights: Sequence[Weight]) -> tuple[TokenTiles, Tiling]:
    experts, floats = weights[0].shape[0], not all(isinstance(weight, PackedWeight) for weight in weights)
    tiling = dense_tiling(target, tokens, floats) if ids is None else expert_tiling(target, ids.size, experts, floats)
    return make_tiles(tokens, ids, experts, tiling.tokens), tiling

"""What is split, and where experts go."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.checkpoints.presets import PRESETS, q4_k_m
from moejax.parallel.mesh import expert_maps

VOCABULARY, HEADS = {"embedding", "head"}, {"query", "output"}


@pytest.mark.parametrize(
    ("devices", "roles", "cached_heads"),
    [
        (4, VOCABULARY | HEADS | {"key", "value"}, 4),
        (16, VOCABULARY | HEADS, 16),
        (6, VOCABULARY, 4),
        (64, VOCABULARY, 4),
    ],
)
def test_the_235b_is_split_where_its_shapes_allow(devices, roles, cached_heads):
    """It has 64 heads of 128 and 4 key heads. On 64 devices, one head is half a block of the output's columns."""
    splits = q4_k_m(PRESETS["235b"]).splits("tpu", devices)
    absent = {"gate", "up", "down", "delta_channels", "delta_gate", "delta_output", "latent_up", "query_up"}
    assert splits.roles - absent == roles
    assert splits.cached_heads(4) == cached_heads


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.integers(1, 9))
def test_a_balanced_placement_always_fits(loads, devices):
    homes = moejax.balance_experts(loads, devices)
    (slots,) = expert_maps(homes, 1, len(loads), devices)
    assert len(set(slots)) == len(loads)
    np.testing.assert_array_equal(slots // -(-len(loads) // devices), homes)
    assert np.bincount(homes, loads).max() <= sum(loads) / devices + max(loads)


def test_balance_is_close_to_the_best_possible(rng):
    loads, every = rng.exponential(size=(20, 8)), set(permutations([0, 0, 1, 1, 2, 2, 3, 3]))
    for row, homes in zip(loads, moejax.balance_experts(loads, 4), strict=True):
        assert np.bincount(homes, row).max() <= 1.01 * min(np.bincount(other, row).max() for other in every)


@pytest.mark.parametrize("loads", [[], [1, np.nan], [-1, 2], [[1, 2], [3]], ["a"], np.ones((2, 2, 2))])
def test_wrong_loads_are_refused(loads):
    with pytest.raises(moejax.MoejaxError, match="loads"):
        moejax.balance_experts(loads, 2)

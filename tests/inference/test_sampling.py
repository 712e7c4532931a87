from functools import partial

import jax
import numpy as np
import pytest

from moejax import MoejaxError
from moejax.inference.sampling import NOT_FINITE, Sampler, Sampling, _all_rows_at_once, _row_by_row
from moejax.inference.top_k import log_total_by_groups
from moejax.kernels import Kernels
from moejax.kernels.formulas import XLA
from moejax.kernels.native import FORMULAS
from moejax.parallel import Partition
from tests.support.numpy_model import softmax

OPEN = {"temperature": 1, "top_k": 0, "top_p": 1, "seed": 0}


def draws(logits, count, prompt=(0,), **settings):
    sample = Sampler(2, len(logits), Partition(Kernels()))
    sample.begin(1, Sampling(**OPEN | settings), np.int32(prompt))
    logits = jax.device_put(np.float32([logits]), jax.devices()[0])
    return [sample(logits, [1]).tokens.item() for _ in range(count)]


def expected_shares(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits)[: top_k or None]
    shares = softmax(logits[order] / temperature)
    kept = (np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])
    return np.bincount(order, shares * kept / shares[kept].sum(), len(logits))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 5},
        {"top_k": 100},
        {"top_p": 0.2},
        {"top_p": 0.9},
        {"min_p": 0.4},
        {"min_p": 0.05},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(rng, settings):
    logits, count = rng.standard_normal(200), 4000
    want = count * expected_shares(logits, **settings)
    got = np.bincount(draws(logits, count, **settings), minlength=len(logits))
    assert not got[want == 0].any()
    assert (np.abs(got - want) <= 4 * np.sqrt(want) + 2).all()
    assert np.abs(np.cumsum((got - want)[np.argsort(logits)])).max() < 0.03 * count


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}]
)
def test_every_way_to_be_greedy(settings):
    assert draws([1, 3, 2.9, -5], 20, **settings) == [1] * 20


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2.5}, [1, 0, 0, 0, 0]),  # only this one counts the prompt
    ],
)
def test_penalties(settings, want):
    assert draws([3, 2, 0.5], 5, temperature=0, **settings) == want


def test_a_repetition_penalty_lowers_negative_logits_too():
    assert draws([-1, -1.5], 1, temperature=0, repetition_penalty=2) == [1]


def test_a_seed_repeats_and_no_seed_does_not():
    flat = np.zeros(50)
    assert draws(flat, 20, seed=2**40) == draws(flat, 20, seed=2**40) != draws(flat, 20, seed=1)
    assert draws(flat, 20, seed=None) != draws(flat, 20, seed=None)


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("top_p", 1.5), ("top_k", 2.5), ("min_p", "0"), ("seed", -1)],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(MoejaxError, match=name):
        Sampling(**{name: value})


@pytest.mark.parametrize("vocabulary", [3, 200, pytest.param(9001, marks=pytest.mark.exhaustive)])
def test_a_gpu_draws_the_same_tokens_without_sorting(rng, vocabulary):
    """The other way is held to the distribution above."""
    rows = 96
    logits = np.float32(rng.standard_normal((rows, vocabulary)) * rng.choice([0.1, 3, 10], (rows, 1)))
    logits[:24] = logits[:24].round() + 0  # ties, and no -0
    logits[24:32, 1::2], logits[32], logits[33, 0], logits[34, -1] = -np.inf, -np.inf, np.nan, np.inf
    logits[35:40, -70:] += 50  # all the best in one or two groups
    choices = [[0, 1, 2], [1e-10, 0.5, 1, 2], [0, 1, 20, 64, 65], [0, 0.83, 1], [0, 0, 0.1], [1, 1.5], [0, 1], [0, 0.3]]
    table = np.float32([*(rng.choice(values, rows) for values in choices), rng.random(rows)]).T
    table[:35, :2] = 0, 1
    seen = np.float32(rng.choice([0] * 7 + [0.5, 1, 2.5], (2, vocabulary)))
    ways = partial(_all_rows_at_once, XLA), partial(_row_by_row, FORMULAS), partial(_row_by_row, XLA)
    got, want, portable = (np.asarray(jax.jit(way)(seen, logits, table)) for way in ways)
    np.testing.assert_array_equal(portable, want)
    np.testing.assert_array_equal(want[32:35], NOT_FINITE)
    np.testing.assert_array_equal(got[table[:, 0] < 2], want[table[:, 0] < 2])
    finite = np.r_[:32, 35:rows]
    totals = jax.vmap(log_total_by_groups)(logits[finite])
    np.testing.assert_allclose(totals, np.logaddexp.reduce(np.float64(logits[finite]), axis=1), atol=1e-5)

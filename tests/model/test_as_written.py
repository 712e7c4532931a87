"""A model computes what its user wrote: with the present values, its own weights and each token's own routing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

import moejax
from tests.support.compiling import compilations
from tests.support.tiny import TINY
from tests.support.weights import nmse

IDS = np.array([[0, 0, 0, 5, 6, 7, 8, 9], [1, 2, 0, 0, 5, 6, 7, 8]])
REAL = IDS != 0
DIRECTION = np.linspace(-1, 1, TINY.hidden_size, dtype=np.float32)


@pytest.fixture(scope="module")
def tiny():
    return moejax.init(TINY)


def add(vector, x, at):
    return x + vector


@pytest.mark.parametrize("kind", ["bare", "partial"])
@pytest.mark.parametrize("changed", ["a number", "an array in place", "another array"])
def test_an_edit_reads_the_present_values_of_what_it_closes_over(tiny, kind, changed):
    now = {"strength": 1.0, "vector": DIRECTION.copy() if changed == "an array in place" else jnp.array(DIRECTION)}

    def steer(unit, x, at):
        return x + unit * now["strength"] * now["vector"]

    def made():
        return tiny.edit("residual", Partial(steer, 1.0) if kind == "partial" else lambda x, at: steer(1, x, at), 0)

    old = made()
    before = old.logits(IDS[1])
    with compilations() as seen:
        old.logits(IDS[1])
    assert not seen
    now["strength" if changed == "a number" else "vector"] *= -2
    want = tiny.edit("residual", Partial(add, -2 * DIRECTION), 0).logits(IDS[1])
    assert nmse(before, want) > 0.1
    for view in [old, made()] if kind == "partial" else [old]:
        assert nmse(view.logits(IDS[1]), want) < 1e-10


def test_generating_reads_them_too(tiny):
    sign = 1
    view = tiny.edit("residual", lambda x, at: x + sign * DIRECTION, 1)
    first = view.generate([1], max_tokens=2, temperature=0).token_ids
    sign = -1
    best = int(tiny.unembed(-DIRECTION).argmax())
    assert view.generate([1], max_tokens=2, temperature=0).token_ids == [best, best] != first


@pytest.mark.parametrize(
    "made",
    [
        lambda lm: lm.route(experts_per_token=1),
        lambda lm: lm.edit("residual", lambda x, at: x),
        lambda lm: lm.unedited(),
        lambda lm: lm.lora(),
        lambda lm: lm.prune(0.25),
    ],
)
@pytest.mark.parametrize("updated", [0, 1])
def test_updating_a_model_leaves_its_relatives_alone(made, updated):
    pair = [parent := moejax.init(TINY), made(parent)]
    before = [np.array(lm.tensors("output_norm")["output_norm.weight"]) for lm in pair]
    nnx.update(pair[updated].model, jax.tree.map(lambda x: 2 * x, nnx.state(pair[updated].model, nnx.Param)))
    for place, lm in enumerate(pair):
        want = before[place] * (2 if place == updated else 1)
        np.testing.assert_array_equal(lm.tensors("output_norm")["output_norm.weight"], want)


@pytest.fixture(scope="module")
def recorded(tiny):
    """Other experts than the router's own."""
    return tiny.route(bias=0.03 * np.arange(TINY.expert_count)).trace(IDS, segments=REAL)


def test_a_padded_trace_replays_on_any_padding(tiny, recorded):
    moved = np.array([[5, 6, 7, 8, 9, 0, 0], [0, 1, 2, 5, 6, 7, 8]])
    got = tiny.route(replay=recorded).trace(moved, segments=moved != 0).expert_ids
    np.testing.assert_array_equal(got[:, moved != 0], recorded.expert_ids[:, REAL])


def test_a_padded_trace_replays_through_a_cache(tiny, recorded):
    view, cache, pieces = tiny.route(replay=recorded), tiny.cache(2, 16), []
    for columns in (slice(0, 4), slice(4, 8)):
        logits, cache = view.model(IDS[:, columns], segments=REAL[:, columns], cache=cache)
        pieces.append(logits)
    want = tiny.route(replay=recorded.expert_ids).logits(IDS, REAL)[REAL]
    assert nmse(np.concatenate(pieces, axis=1)[REAL], want) < 1e-10 < 1e-6 < nmse(tiny.logits(IDS, REAL)[REAL], want)


def test_bare_ids_are_refused_where_their_gaps_are_ambiguous(tiny, recorded):
    view, left_padded = tiny.route(replay=recorded.expert_ids), tiny.route(replay=recorded.expert_ids[:, 0])
    for call in (
        lambda: view.model(IDS, segments=REAL, cache=tiny.cache(2, 16)),
        lambda: view.logits(IDS[:, ::-1], REAL[:, ::-1]),
        lambda: left_padded.logits(IDS[0, 3:]),
        lambda: left_padded.generate(IDS[0, 3:], max_tokens=1),
    ):
        with pytest.raises(moejax.MoejaxError, match="may be padding or tokens that took none"):
            call()


def test_a_last_token_that_took_no_experts_is_replayed_so(tiny):
    skipping = tiny.edit("expert_ids", lambda x, at: jnp.where(at.positions[..., None] % 2, -1, x)).trace(IDS[1])
    np.testing.assert_array_equal(tiny.route(replay=skipping).trace(IDS[1]).expert_ids, skipping.expert_ids)


def test_loads_are_counted_under_jit(tiny):
    trace = tiny.trace(IDS, segments=REAL)
    want = [np.bincount(ids[REAL].ravel(), minlength=TINY.expert_count) for ids in trace.expert_ids]
    np.testing.assert_array_equal(jax.jit(lambda lm: lm.trace(IDS, segments=REAL).loads)(tiny), want)


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_weight_that_is_not_finite_is_refused(tiny, array):
    with pytest.raises(moejax.MoejaxError, match=r"output_norm\.weight has NaN"):
        tiny.replace({"output_norm.weight": array(DIRECTION) * np.nan})

from dataclasses import replace
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax import MoejaxError
from moejax.kernels import DeltaInputs, DeltaState, Heads, Kernels, delta_rule
from moejax.kernels.check.comparing import compare
from moejax.kernels.check.mixer_trials import DeltaRule
from moejax.kernels.check.trials import Gradient
from tests.support.numpy_model import convolve, recur
from tests.support.weights import nmse

# No size fills a vector.
HEADS, GROUP, KEY, VALUE, TAPS = 2, 3, 12, 21, 4
SIZES = Heads(HEADS, GROUP, KEY, VALUE, alternate=False)
FILTERS = np.random.default_rng(1).normal(0, 0.5, (TAPS, SIZES.channels)).astype("f")
RATES = np.geomspace(0.004, 10, HEADS * GROUP)


def random_inputs(rng, *tokens, scale=1):
    gates = (*tokens, HEADS * GROUP)
    arrays = rng.normal(0, scale, (*tokens, SIZES.channels)), -RATES * rng.uniform(0.5, 1.5, gates), rng.random(gates)
    return DeltaInputs._make(map(np.float32, arrays))


def spoilt_state(slots):
    return jax.tree.map(lambda like: jnp.full_like(like, jnp.nan), DeltaState.shapes(SIZES, TAPS, slots))


def by_heads(mixed, *gates, xp=np, key_heads=None):
    *cues, values = xp.split(mixed, [HEADS * KEY, 2 * HEADS * KEY], axis=-1)
    key_heads = np.arange(HEADS * GROUP) // GROUP if key_heads is None else key_heads
    cues = (cue.reshape(-1, HEADS, KEY)[:, key_heads] for cue in cues)
    return recur(*cues, values.reshape(len(mixed), -1, VALUE), *gates, xp).reshape(len(mixed), -1)


def expected(inputs, **order):
    """Of one sequence."""
    channels, *gates = map(np.float64, inputs)
    return by_heads(convolve(channels, FILTERS.T), *gates, **order)


def cut(inputs, *index):
    return jax.tree.map(lambda array: array[index], inputs)


def run(kernels, inputs, state, *places, heads=SIZES):
    places = [place if place is None else np.int32(place) for place in places]
    return jax.jit(partial(delta_rule, kernels, heads))(inputs, FILTERS, state, *places)


def allowed(kernels, in_float32):
    """An accelerator rounds the operands of its products, though not the memory."""
    return 3e-4 if kernels.backend in ("gpu", "tpu") else in_float32


def test_rows_of_any_length_leave_a_state_that_decoding_can_go_on_from(kernels, rng):
    lengths = np.array([1, 2, 3, 63, 64, 65, 130])
    inputs, rows = random_inputs(rng, len(lengths), 134), np.arange(len(lengths))
    padded = jax.tree.map(lambda a: np.where((np.arange(134) < lengths[:, None])[..., None], a, np.nan), inputs)
    prefilled, state = run(kernels, padded, spoilt_state(len(rows)), 0 * lengths, lengths)
    step, decoded = jax.jit(partial(delta_rule, kernels, SIZES)), []
    for places in np.int32(lengths + np.arange(4)[:, None]):
        heads, state = step(cut(inputs, rows[:, None], places[:, None]), FILTERS, state, places, places + 1, rows)
        decoded.append(heads)
    for row, length in enumerate(lengths):
        got = np.concatenate([prefilled[row, :length], *(heads[row] for heads in decoded)])
        assert nmse(got, expected(cut(inputs, row, slice(length + 4))), axis=1).max() < allowed(kernels, 1e-10)
        assert not prefilled[row, length:].any()
    assert state.memory.dtype == jnp.float32


def test_rows_continue_each_other_in_a_slot_and_idle_ones_leave_it_alone(kernels, rng):
    first, second = random_inputs(rng, 96), random_inputs(rng, 64)
    rows = [(first, 0, 32, 2), (first, 32, 64, 2), (first, 64, 66, 2), (second, 0, 5, 0), (first, 0, 0, 0)]
    state, found = spoilt_state(4), {0: [], 2: []}
    for step in (rows, [(second, 5, 37, 0), (second, 37, 38, 0), (first, 0, 0, 2), (first, 66, 90, 2), rows[-1]]):
        pieces = [cut(inputs, np.arange(start, start + 32) % len(inputs[0])) for inputs, start, *_ in step]
        places = np.array([row[1:] for row in step]).T
        heads, state = run(kernels, jax.tree.map(lambda *rows: np.stack(rows), *pieces), state, *places)
        for row, (_, start, stop, slot) in zip(heads, step, strict=True):
            found[slot].append(row[: stop - start])
    assert nmse(np.concatenate(found[2]), expected(first)[:90]) < allowed(kernels, 1e-11)
    assert nmse(np.concatenate(found[0]), expected(second)[:38]) < allowed(kernels, 1e-11)
    assert all(np.isnan(array[1::2]).all() for array in state)


def test_value_heads_may_take_the_key_heads_in_turn(kernels, rng):
    inputs = random_inputs(rng, 1, 9)
    got = run(kernels, inputs, spoilt_state(1), [0], [9], heads=replace(SIZES, alternate=True))[0][0]
    assert nmse(got, expected(cut(inputs, 0), key_heads=np.arange(HEADS * GROUP) % HEADS)) < allowed(kernels, 1e-11)


def test_packed_sequences_know_nothing_of_each_other(kernels, rng):
    edges, inputs = [0, 1, 3, 64, 70, 72, 150], random_inputs(rng, 1, 150)
    firsts = np.repeat(edges[:-1], np.diff(edges))[None]
    got = run(kernels, inputs, spoilt_state(1), [0], [150], None, firsts)[0][0]
    want = np.concatenate([expected(cut(inputs, 0, slice(*pair))) for pair in pairwise(edges)])
    assert nmse(got, want, axis=1).max() < allowed(kernels, 1e-10)


@pytest.mark.parametrize("scale", [1, 1e-4], ids=["usual", "where epsilon counts"])
def test_thousands_of_tokens_with_a_long_run_of_one(kernels, rng, scale):
    inputs = random_inputs(rng, 1, 3000, scale=scale)
    inputs.channels[0, 1000:1150], inputs.strengths[0, 1000:1150] = inputs.channels[0, 999], 0.99
    got = run(kernels, inputs, spoilt_state(1), [0], [3000])[0][0]
    by_head = (each.reshape(3000, -1, VALUE) for each in (got, expected(cut(inputs, 0))))
    assert nmse(*by_head, axis=(0, 2)).max() < allowed(kernels, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["reference", "portable", "gpu", "tpu"], indirect=True)
def test_gradients_are_those_of_the_recurrent_form_even_where_a_head_forgets_at_once(rng, kernels):
    inputs, probe = random_inputs(rng, 150), rng.normal(size=(150, HEADS * GROUP * VALUE)).astype("f")

    def ours(inputs, filters):
        edges = np.int32([0]), np.int32([150])
        return (delta_rule(kernels, SIZES, cut(inputs, None), filters, spoilt_state(1), *edges)[0] * probe).sum()

    def plain(inputs, filters):
        line = jnp.pad(inputs.channels, ((TAPS - 1, 0), (0, 0)))
        mixed = jax.nn.silu(sum(line[tap : tap + 150] * filters[tap] for tap in range(TAPS)))
        return (by_heads(mixed, *inputs[1:], xp=jnp) * probe).sum()

    gradients = (jax.tree.leaves(jax.grad(f, (0, 1))(inputs, FILTERS)) for f in (jax.jit(ours), plain))
    assert max(map(nmse, *gradients)) < allowed(kernels, 1e-9)


@pytest.mark.rare
@pytest.mark.parametrize("kernels", ["gpu", "gpu-ampere"], indirect=True)
@pytest.mark.parametrize("size", [128, 256])
def test_whole_chunks_of_the_widest_keys_fit_on_a_card(kernels, size):
    trial = Gradient(DeltaRule(1, 140, Heads(1, 1, size, 128, alternate=False), slotted=False))
    assert compare(kernels.target, trial.case()).fault is None


def test_a_gradient_keeps_no_state_for_each_token():
    """At 35B's size those would take 8.6 GB."""
    floats, edge = partial(jax.ShapeDtypeStruct, dtype="f"), jax.ShapeDtypeStruct((1,), "i")
    inputs = DeltaInputs._make(floats((1, 4096, size)) for size in (8192, 32, 32))
    state = DeltaState.shapes(heads := Heads(16, 2, 128, 128, alternate=True), 4, 1)
    gradient = jax.jit(jax.grad(lambda *operands: delta_rule(Kernels("cpu"), heads, *operands)[0].var()))
    compiled = gradient.lower(inputs, floats((4, 8192)), state, edge, edge).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5e9


def test_a_state_of_another_shape_is_refused(rng):
    with pytest.raises(MoejaxError, match="the cache has shape"):
        run(Kernels("cpu"), random_inputs(rng, 2, 5), spoilt_state(1), [0, 0], [5, 5])

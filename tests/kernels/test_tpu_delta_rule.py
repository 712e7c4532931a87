"""The TPU's recurrence alone, against a loop in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels.delta_rule.recurrence import Chains, Chunks
from moejax.kernels.mosaic_tpu.kernels import carry_memory
from tests.support.weights import nmse


@pytest.mark.parametrize("kernels", ["tpu"], indirect=True)
@pytest.mark.parametrize(
    ("slots", "lengths", "fresh", "reverse"),
    [
        ([0, 3, 3, 0, 1], [0, 2, 0, 0, 1], [0, 0, 0, 0, 1], False),
        ([2, 0, 1], [1, 1, 0], [0, 0, 0], True),
        ([1, 2], [0, 0], [1, 1], False),
    ],
)
def test_chains_carry_their_slots_and_leave_the_others(rng, kernels, slots, lengths, fresh, reverse):
    each, tokens, key, value = (len(slots), 2, 6), 16, 24, 40  # rows, chunks and heads
    memory = rng.standard_normal((4, 6, key, value), np.float32)
    reads, writes = rng.normal(0, 0.1, (2, *each, tokens, key)).astype(jnp.bfloat16)
    extras = rng.standard_normal((*each, value, key)).astype(jnp.bfloat16) if reverse else None
    decays, values = rng.random(each, np.float32), rng.standard_normal((*each, value, tokens), np.float32)
    operands = memory, Chains(*np.int32([slots, lengths, fresh])), Chunks(decays, reads, writes, values, extras)
    after, before, updates = jax.device_get(jax.jit(partial(carry_memory, kernels.target, reverse=reverse))(*operands))

    used = [slots[first] for first in np.flatnonzero(lengths)]
    np.testing.assert_array_equal(np.delete(after, used, axis=0), np.delete(memory, used, axis=0))
    for first in np.flatnonzero(lengths):
        state = np.float64(memory[slots[first]]).swapaxes(1, 2) * (1 - fresh[first])
        steps = [(row, chunk) for row in range(first, first + lengths[first]) for chunk in range(2)]
        for at in reversed(steps) if reverse else steps:
            update = values[at] - state @ np.float64(reads[at]).swapaxes(1, 2)
            np.testing.assert_allclose(np.float64(before[at]), state, atol=0.03)
            assert nmse(updates[at], update) < 1e-4
            state = decays[at][:, None, None] * state + update @ np.float64(writes[at])
            state += np.float64(extras[at]) if reverse else 0
        assert nmse(after[slots[first]], state.swapaxes(1, 2)) < 1e-4

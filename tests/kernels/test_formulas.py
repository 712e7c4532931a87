"""The formulas that only order or move numbers, and so must be exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels.formulas import XLA
from moejax.kernels.native import FORMULAS


@pytest.mark.parametrize("formulas", [XLA, FORMULAS], ids=["xla", "native"])
@pytest.mark.parametrize("count", [1, 64, 4999, 5000])
def test_the_highest_scores_come_in_order_with_ties_to_the_lower_index(rng, formulas, count):
    scores = np.float32(rng.standard_normal(5000) * 10.0 ** rng.integers(-30, 30, 5000))
    scores[::3], scores[1::50] = rng.choice([-np.inf, -1, 0, 1e31], 1667), np.inf
    np.testing.assert_array_equal(formulas.highest(scores, count), np.argsort(-scores, kind="stable")[:count])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_native_copy_of_a_page_leaves_the_others_untouched(rng, dtype):
    pool = np.asarray(rng.standard_normal((64, 2, 16, 8)), dtype)
    copy = jax.jit(FORMULAS.copy_row, donate_argnums=0).lower(pool, np.int32(0), np.int32(0)).compile()
    assert "convert" not in copy.as_text()
    assert copy.memory_analysis().temp_size_in_bytes < pool[0].nbytes
    got = copy(jnp.array(pool), np.int32(63), np.int32(5))
    np.testing.assert_array_equal(got, pool[[*range(5), 63, *range(6, 64)]])
    with pytest.raises(Exception, match="outside the array"):
        copy(jnp.array(pool), np.int32(0), np.int32(64)).block_until_ready()

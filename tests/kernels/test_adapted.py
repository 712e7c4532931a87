import jax
import numpy as np

from moejax.kernels import NO_EXPERT, matmul
from moejax.quant import AdaptedWeight, LowRank
from tests.support.weights import nmse, random_weight


def test_a_low_rank_update_and_its_gradients(rng, kernels):
    (base, values), ids = random_weight(rng, (3, 40, 256), "Q4_K"), rng.integers(NO_EXPERT, 2, (6, 2), np.int32)
    a, b, x, dy = (rng.normal(0, 0.1, s).astype(np.float32) for s in [(3, 8, 256), (3, 40, 8), (6, 256), (6, 2, 40)])

    @jax.jit
    def run(base, *operands):
        y, back = jax.vjp(
            lambda x, a, b: matmul(kernels, x, [AdaptedWeight(base, LowRank(a, b, 2.0))], ids)[0], *operands
        )
        return y, *back(dy)

    chosen, merged = ids[..., None] == np.arange(3), values + 2 * b @ a
    to_weight = np.einsum("tke,tkr,tc->erc", chosen, dy, x)
    want = np.einsum("tke,erc,tc->tkr", chosen, merged, x), np.einsum("tke,erc,tkr->tc", chosen, merged, dy)
    want += 2 * b.swapaxes(1, 2) @ to_weight, 2 * to_weight @ a.swapaxes(1, 2)
    assert max(map(nmse, run(kernels.place(base), x, a, b), want)) < 5e-4

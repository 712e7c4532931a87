import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.kernels import NO_EXPERT, ExpertChoice, expert_path, experts, matmul
from moejax.quant import AdaptedWeight, LowRank
from tests.support.accelerators import GPUS
from tests.support.weights import nmse, random_weight, with_random_update

rare = pytest.mark.rare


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


def adapted_layer(rng, types, ranks, count=4, hidden=256, width=128):
    """Each weight's base, its values, and its update or None."""
    shapes = [(count, width, hidden)] * 2 + [(count, hidden, width)]
    bases, values = zip(*(random_weight(rng, *each) for each in zip(shapes, types, strict=True)), strict=True)
    updates = [
        with_random_update(rng, base, rank).update if rank else None for base, rank in zip(bases, ranks, strict=True)
    ]
    return bases, [np.float32(each) for each in values], updates


def through_kernels(kernels, bases, ids, x, shares, updates):
    weights = [AdaptedWeight(base, update) if update else base for base, update in zip(bases, updates, strict=True)]
    return experts(kernels, x, *weights, ExpertChoice(ids, shares))


@pytest.mark.parametrize("kernels", GPUS, indirect=True)
@pytest.mark.parametrize(
    ("tokens", "types", "ranks"),
    [
        (75, ("Q4_K", "Q6_K", "Q8_0"), (8, 8, 8)),
        pytest.param(2, ("Q4_K", "Q4_K", "Q8_0"), (0, 1, 70), marks=rare),
        pytest.param(9, ("F32", "F32", "F32"), (16, 0, 200), marks=rare),
    ],
)
def test_a_gpu_keeps_adapted_experts_fused_and_their_gradients_too(rng, kernels, tokens, types, ranks):
    """The last expert is never chosen, and the first takes more than a tile."""
    bases, values, updates = adapted_layer(rng, types, ranks)
    ids = np.column_stack([np.zeros(tokens), rng.choice([NO_EXPERT, 1, 2], tokens)]).astype(np.int32)
    x, dy = rng.standard_normal((2, tokens, 256), np.float32)
    shares, floats = rng.uniform(0.2, 1, ids.shape).astype(np.float32), types[0] == "F32"

    def dense(bases, x, shares, updates):
        gate, up, down = (w + u.scale * u.b @ u.a if u else w for w, u in zip(bases, updates, strict=True))
        hidden = jax.nn.silu(jnp.einsum("tc,erc->ter", x, gate)) * jnp.einsum("tc,erc->ter", x, up)
        return jnp.einsum("ter,ecr,tke,tk->tc", hidden, down, jax.nn.one_hot(ids, 4), shares)

    def with_gradients(function, bases):
        result, back = jax.vjp(function, bases, x, shares, updates)
        return jax.tree.leaves((result, back(dy)[0 if floats else 1 :]))

    with jax.default_matmul_precision("highest"):
        want = with_gradients(dense, values)
    placed = list(map(kernels.place, bases))
    got = jax.jit(
        lambda bases: with_gradients(lambda bases, *rest: through_kernels(kernels, bases, ids, *rest), bases)
    )(placed)
    assert max(nmse(*pair) for pair in zip(got, want, strict=True)) < 5e-4
    assert not any(np.asarray(gradient)[3].any() for gradient in got if gradient.ndim == 3)
    assert kernels.used == {"experts": "gpu", "experts_gradient": "gpu"}
    assert expert_path(kernels, [AdaptedWeight(placed[1], updates[2])] * 3) == "fused"


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in ("pure_callback", "mpmd_map"):
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)


@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize("fused", [True, False])
def test_no_factor_is_padded(rng, kernels, fused):
    """Among 50 experts, which no other axis counts, nothing is larger than a factor but the packed weights."""
    kernels.fused = fused
    bases, _, updates = adapted_layer(rng, ["Q8_0"] * 3, [8] * 3, count=50)
    placed, ids = list(map(kernels.place, bases)), np.zeros((1, 2), np.int32)
    floats = np.ones((1, 256), np.float32), np.ones((1, 2), np.float32), updates
    gradient = jax.value_and_grad(lambda floats: through_kernels(kernels, placed, ids, *floats).sum())
    made = [out.aval for equation in equations(jax.make_jaxpr(gradient)(floats).jaxpr) for out in equation.outvars]
    stacks = [
        math.prod(each.shape) for each in made if each.shape[:1] == (50,) and jnp.issubdtype(each.dtype, jnp.floating)
    ]
    assert max(stacks) == 50 * 8 * 256

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax import MoejaxError
from moejax.kernels import RouterConfig, choose_experts, matmul, router
from moejax.kernels.router import reference

ROUTERS = {
    "softmax": RouterConfig(),
    "raw": RouterConfig(renormalise=False),
    "biased": RouterConfig(biased=True),
    "sigmoid": RouterConfig(scoring="sigmoid", biased=True, scale=2.5),
    "softplus": RouterConfig(scoring="sqrt_softplus", biased=True, scale=1.5),
    "groups-v3": RouterConfig(scoring="sigmoid", biased=True, groups=3, groups_per_token=2),
    "groups-v2": RouterConfig(renormalise=False, scale=16, groups=3, groups_per_token=2, group_ranked_by=1),
}


@pytest.fixture(params=["sorted", "ranked"])
def choose(request, monkeypatch):
    """As on a CPU or TPU, and as on a GPU."""
    if request.param == "ranked":
        monkeypatch.setattr(router, "_top_by_sort", router._top_by_rank)
    return choose_experts


def by_formula(z, k, config, bias):
    z = np.float64(z)
    scores = {
        "softmax": np.exp(z) / np.exp(z).sum(),
        "sigmoid": 1 / (1 + np.exp(-z)),
        "sqrt_softplus": np.sqrt(np.log1p(np.exp(z))),
    }[config.scoring]
    keys, groups = scores + (0 if bias is None else bias), np.split(np.arange(len(z)), config.groups)
    groups.sort(key=lambda group: -sum(sorted(keys[group])[-config.group_ranked_by :]))
    ids = sorted(np.concatenate(groups[: config.groups_per_token]), key=lambda expert: -keys[expert])[:k]
    return ids, config.scale * scores[ids] / (scores[ids].sum() if config.renormalise else 1)


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("expert_count", [9, 105])
def test_each_router_with_all_logits_negative(rng, choose, name, expert_count):
    config, logits = ROUTERS[name], -rng.uniform(1, 5, (20, expert_count)).astype(np.float32)
    bias = rng.normal(-0.5, 0.05, expert_count).astype(np.float32) if config.biased else None
    ids, weights = zip(*(by_formula(row, 3, config, bias) for row in logits), strict=True)
    for function in (choose, reference.run):
        choice = jax.jit(lambda logits, function=function: function(logits, 3, config, bias))(logits)
        np.testing.assert_array_equal(choice.ids, ids)
        np.testing.assert_allclose(choice.weights, weights, 1e-5)


def test_ten_of_512_experts(rng, choose):
    logits = rng.standard_normal((3, 512), np.float32)
    ids, weights = zip(*(by_formula(row, 10, RouterConfig(), None) for row in logits), strict=True)
    choice = jax.jit(lambda logits: choose(logits, 10, RouterConfig()))(logits)
    np.testing.assert_array_equal(choice.ids, ids)
    np.testing.assert_allclose(choice.weights, weights, 1e-5)


@pytest.mark.parametrize("name", ROUTERS)
def test_ties_go_to_the_lower_id(choose, name):
    logits, bias = jnp.array([[-0.0, 0.0] * 9]), jnp.zeros(18) if ROUTERS[name].biased else None
    assert choose(logits, 8, ROUTERS[name], bias).ids.tolist() == [list(range(8))]


@pytest.mark.parametrize("name", ["softmax", "sigmoid", "softplus"])
def test_weights_and_gradients_stay_finite_where_scores_underflow(name):
    def weights(logits):
        return choose_experts(logits, 2, ROUTERS[name], jnp.array([1.0, 1, 0])).weights

    logits = jnp.array([-300.0, -300, 50])
    np.testing.assert_allclose(weights(logits + jnp.array([0, 0, -400])), [ROUTERS[name].scale / 2] * 2, 1e-5)
    assert np.isfinite(jax.jacrev(weights)(logits)).all()


def test_ids_stay_in_range_for_nan(choose):
    logits = jnp.array([[np.nan] * 5, [0, np.nan, -np.inf, np.inf, np.nan]])
    assert np.sort(choose(logits, 5, RouterConfig()).ids).tolist() == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scoring": "tanh"}, "sqrt_softplus"),
        ({"groups": 2, "groups_per_token": 3}, "from 1 to 2"),
        ({"groups": 4}, "equal groups"),
    ],
)
def test_impossible_routers(settings, message):
    with pytest.raises(MoejaxError, match=message):
        RouterConfig(**settings)._reachable(10)


@pytest.mark.parametrize("winner", [0, 1])
def test_a_margin_that_bfloat16_would_lose_decides(kernels, winner):
    weight = np.zeros((2, 16), jnp.bfloat16)
    weight[:, 0], weight[winner, 1] = 1, 2**-10
    (logits,) = matmul(kernels, jnp.ones((1, 16), jnp.bfloat16), [kernels.place(weight)])
    assert choose_experts(logits, 1, RouterConfig()).ids.item() == winner


@pytest.mark.parametrize(("tokens", "sorts"), [(1, False), (64, False), (2048, True)])
def test_a_gpu_ranks_for_decoding_and_sorts_for_prefill(tokens, sorts):
    traced = jax.jit(lambda logits: choose_experts(logits, 8, RouterConfig())).trace(jnp.zeros((tokens, 128)))
    assert ("top_k" in traced.lower(lowering_platforms=("cuda",)).as_text()) == sorts

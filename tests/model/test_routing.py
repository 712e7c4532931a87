import jax
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.kernels import ExpertChoice, pick_experts, weigh_experts
from tests.support.compiling import compilations
from tests.support.models import LOPSIDED, QWEN3_30B, tensor_values, write_gguf
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 32)
RECORDED = np.argsort(np.random.default_rng(2).random((2, 20, 10)))[..., :3]
MASK, ZERO, BIAS = [(0, 1), (1, 1), (1, 7)], [(0, 2), (1, 0)], {(0, 3): 1.5, (1, 4): -2.0}


def by_the_book(experts_per_token=3, top_p=1, bias=None, mask=(), zero=(), replay=None):
    def route(logits, layer):
        shares = np.zeros(logits.shape)
        for token, row in enumerate(logits + [(bias or {}).get((layer, expert), 0) for expert in range(10)]):
            count = experts_per_token.get(layer, 3) if isinstance(experts_per_token, dict) else experts_per_token
            ranked = [expert for expert in np.argsort(-row) if (layer, expert) not in mask]
            chosen = ranked[:count]
            if replay is not None and token < replay.shape[1]:
                chosen = [expert for expert in ranked if expert in replay[layer, token, :count]]
            if chosen:
                chosen = chosen[: 1 + np.searchsorted(softmax(row[chosen]).cumsum(), top_p)]
                shares[token, chosen] = softmax(row[chosen])
        return shares * [(layer, expert) not in zero for expert in range(10)]

    return forward(LOPSIDED, tensor_values(LOPSIDED, "Q4_K_M"), IDS, route=route)


EVERYTHING = {"experts_per_token": {0: 2}, "top_p": 0.7, "bias": BIAS, "mask": MASK, "zero": ZERO, "replay": RECORDED}


@pytest.mark.parametrize(
    "names", [*(pytest.param([name], marks=pytest.mark.slow) for name in EVERYTHING), list(EVERYTHING)], ids="+".join
)
def test_each_change_follows_its_definition(exact_lm, names):
    changes, view = {name: EVERYTHING[name] for name in names}, exact_lm
    for name, value in changes.items():
        view = view.route(**{name: value})
    assert all(a is b for a, b in zip(*(jax.tree.leaves(lm.model.layers) for lm in (view, exact_lm)), strict=True))
    assert nmse(view.logits(IDS), by_the_book(**changes)) < 1e-9
    assert nmse(exact_lm.logits(IDS), by_the_book(**changes)) > 1e-4


def test_a_views_module_routes_as_the_view_does(lm):
    graph, *state = nnx.split(lm.route(**EVERYTHING).model, nnx.Param, ...)
    got = jax.jit(lambda *state: nnx.merge(graph, *state)(IDS).logits)(*state)
    assert np.median(nmse(got, by_the_book(**EVERYTHING), axis=-1)) < 1e-3


@pytest.mark.parametrize("mesh", [None, {"expert": 4}])
@pytest.mark.slow
def test_the_fast_kernels_and_a_mesh_steer_alike_in_prefill_and_decoding(packed_file, mesh):
    view, want = moejax.load(packed_file, mesh=mesh).route(**EVERYTHING), by_the_book(**EVERYTHING)
    assert np.median(nmse(view.logits(IDS), want, axis=-1)) < 1e-3
    reply = view.generate(IDS[:17], max_tokens=6, temperature=0).token_ids
    assert view.logits([*IDS[:17], *reply])[16:-1].argmax(axis=1).tolist() == reply


def test_biases_add_and_masks_unite(exact_lm):
    table = np.zeros((2, 10))
    table[0, 3], table[1, 4] = 1.0, -2.0
    view = exact_lm.route(bias=table, mask=MASK[:1]).route(bias={(0, 3): 0.5}, mask=MASK[1:])
    assert nmse(view.logits(IDS), by_the_book(bias=BIAS, mask=MASK)) < 1e-9


def test_replaying_its_own_trace_changes_nothing(exact_lm):
    assert nmse(exact_lm.route(replay=exact_lm.trace(IDS)).logits(IDS), exact_lm.logits(IDS)) < 1e-12


def test_new_values_compile_nothing(lm):
    lm.route(zero=ZERO).logits(IDS)
    with compilations() as seen:
        lm.route(mask=MASK, top_p=0.5, bias=BIAS).logits(IDS)
    assert not seen


def test_routing_that_is_left_alone_adds_nothing_to_the_program(lm):
    def program(view):
        return str(jax.make_jaxpr(lambda model: model(IDS))(view.model))

    assert program(lm.route()) == program(lm) != program(lm.route(zero=ZERO))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.slow
def test_a_mask_holds_against_a_routers_own_bias_and_groups(rng, scoring):
    config = moejax.RouterConfig(scoring=scoring, biased=True, groups=3, groups_per_token=1, renormalise=False)
    mask, logits = np.isin(np.arange(9), [0, 1, 4]), rng.normal(size=(50, 9)).astype(np.float32)

    def choose(logits):
        logits = jax.numpy.where(mask, -np.inf, logits)
        ids = pick_experts(config, 2, logits, bias=np.float32(100 * mask))
        return ExpertChoice(ids, weigh_experts(config, logits, ids))

    assert not mask[choose(logits).ids].any()
    assert np.isfinite(jax.grad(lambda logits: choose(logits).weights.sum())(logits)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero": [(2, 0)]}, "a layer must be .* 0 to 1"),
        ({"mask": [(0, 10)]}, "in layer 0, an expert must be .* 0 to 9"),
        ({"mask": [(0, -1)]}, "an expert must be"),
        ({"mask": (0, 1)}, r"mask takes \(layer, expert\) pairs"),
        ({"mask": [(1, expert) for expert in range(8)]}, "leaves layer 1 2 experts, and each token takes 3"),
        ({"experts_per_token": [1, 2, 3]}, "3 entries, for 2 layers"),
        ({"experts_per_token": {1: 11}}, "from 1 to 10"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"bias": np.zeros(9)}, r"of shape \(2, 10\)"),
        ({"bias": {(0, 0): np.nan}}, "a bias must be"),
        ({"replay": RECORDED + 1}, "a replayed expert must be"),
        ({"replay": RECORDED[0]}, "replay takes a trace"),
        ({"replay": np.zeros((2, 5, 4), int)}, "set experts_per_token"),
    ],
)
def test_mistakes(lm, changes, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        lm.route(**changes)


@pytest.mark.slow
def test_the_random_models_that_are_timed_spread_their_tokens(rng, tmp_path):
    """Small embeddings would drown in attention's output, and a few experts would stay in the processor's cache."""
    config = QWEN3_30B | {"num_hidden_layers": 4, "vocab_size": 4096, "moe_intermediate_size": 256}
    loads = moejax.load(write_gguf(tmp_path / "model.gguf", config, "Q4_K_M")).trace(rng.integers(0, 4096, 256)).loads
    assert loads.min() > 0
    assert loads.max() < 3 * loads.mean()

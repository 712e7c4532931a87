from collections import defaultdict

import numpy as np
import pytest

import moejax
from tests.support.models import VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

CONFIG = VARIANTS["interleaved"] | {"mlp_only_layers": []}  # layers 1 and 3 are sparse
IDS = np.random.default_rng(1).integers(0, 300, 84)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("stats") / "model.gguf", CONFIG)


@pytest.fixture(scope="module")
def book():
    """By sparse layer, the logits and shares; by layer and expert, its outputs. For chunks of 32, 32 and 20."""
    values, logits, shares, outputs = tensor_values(CONFIG), defaultdict(list), defaultdict(list), defaultdict(list)

    def route(found, layer):
        logits[layer] += list(found)
        shares[layer] += list(chosen := softmax(np.where(found >= np.sort(found)[:, [-3]], found, -np.inf)))
        return chosen

    def note(name, expert, x):
        if name.endswith("down_exps"):
            outputs[int(name[4]), expert] += list(x @ values[name][expert].T)

    for chunk in np.split(IDS, [32, 64]):
        forward(CONFIG, values, chunk, route=route, note=note)
    return np.array(list(logits.values())), np.array(list(shares.values())), outputs


@pytest.mark.parametrize("mesh", [None, pytest.param({"expert": 4}, marks=pytest.mark.slow)])
def test_statistics_follow_their_definitions(path, book, mesh):
    (logits, shares, outputs), stats = book, moejax.expert_stats(moejax.load(path, mesh=mesh), IDS, context=32)
    assert (stats.layers, stats.tokens) == ((1, 3), 84)
    np.testing.assert_array_equal(stats.load, (shares > 0).sum(axis=1))
    np.testing.assert_array_equal(stats.coactivation, np.einsum("lte,ltf->lef", 1 * (shares > 0), shares > 0))
    np.testing.assert_allclose(stats.entropy, -(softmax(logits) * np.log(softmax(logits))).sum(-1).mean(-1), 1e-4)
    for row in stats.to_pandas().itertuples():
        weights, own = shares[row.layer // 2, :, row.expert], np.array(outputs[row.layer, row.expert])
        weights = weights[weights > 0]
        want = weights.mean(), (weights * np.linalg.norm(own, axis=1)).mean(), np.abs(own).max()
        assert (row.mean_weight, row.reap, row.largest_output) == pytest.approx(want, rel=1e-3)


def test_lowest_takes_as_many_from_each_layer(path):
    stats = moejax.expert_stats(moejax.load(path).route(mask=[(3, 6)]), IDS, context=32)
    lowest = stats.lowest("reap", 0.3)
    assert [layer for layer, _ in lowest] == [1, 1, 1, 3, 3, 3]
    assert sorted(stats.reap[0, [expert for _, expert in lowest[:3]]]) == sorted(stats.reap[0])[:3]
    assert (3, 6) in stats.lowest("frequency", 0.1)
    assert "unused experts  1" in repr(stats)
    assert len(stats.plot().axes) == 7
    with pytest.raises(moejax.MoejaxError, match="the choices are reap"):
        stats.lowest("weight", 0.5)


def test_a_trace_has_the_routers_choices_and_the_layers_outputs(path, book):
    lm, (logits, shares, _) = moejax.load(path), book
    trace = lm.trace(IDS[:32], record=["residual"])
    assert nmse(trace.router_logits, logits[:, :32]) < 1e-9
    np.testing.assert_array_equal(trace.expert_ids, np.argsort(-shares[:, :32])[..., :3])
    np.testing.assert_allclose(trace.expert_weights, -np.sort(-shares[:, :32])[..., :3], rtol=1e-3)
    assert trace["residual"].shape == (5, 32, 256)
    assert nmse(lm.unembed(trace["residual", 4]), forward(CONFIG, tensor_values(CONFIG), IDS[:32])) < 1e-9
    fewer = lm.route({3: 1}).trace(IDS[:32])
    assert fewer.loads.sum(axis=1).tolist() == [96, 32]
    assert fewer.to_pandas().groupby("layer").size().to_dict() == {1: 96, 3: 32}
    assert repr(fewer) == "<moejax trace of 32 tokens: expert_ids, expert_weights, router_logits>"

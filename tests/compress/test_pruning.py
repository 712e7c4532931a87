import gguf
import numpy as np
import pytest

import moejax
from tests.support.adapters import write_lora
from tests.support.models import LOPSIDED, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 20)
EVEN, UNEVEN = [(0, 0), (0, 4), (0, 9), (1, 2), (1, 3), (1, 4)], [(0, 1), (0, 5), (0, 6)]


def without(values, pairs):
    def cut(name):
        gone = [expert for layer, expert in pairs if name.startswith(f"blk.{layer}.")]
        return np.delete(values[name], gone, axis=0) if name.endswith(("_exps", "gate_inp")) else values[name]

    return forward(LOPSIDED, {name: cut(name) for name in values}, IDS)


@pytest.mark.parametrize("site", [{}, {"mesh": {"expert": 4}, "placement": [3, 2, 1, 0, 0, 1, 2, 3, 1, 2]}])
@pytest.mark.slow
def test_the_saved_file_has_the_very_bytes_of_the_kept_experts(tmp_path, site):
    source = write_gguf(tmp_path / "model.gguf", mix="exotic")
    lm = moejax.load(source, **site)
    small = lm.prune(EVEN)
    assert (lm.config.expert_count, small.config.expert_count) == (10, 7)
    assert small.model.embed_tokens.weight.get_value().planes[0] is lm.model.embed_tokens.weight.get_value().planes[0]
    assert np.median(nmse(small.logits(IDS), without(tensor_values(LOPSIDED, "exotic"), EVEN), axis=-1)) < 2e-3
    small.save(tmp_path / "small.gguf")
    before, after = ({t.name: t.data for t in gguf.GGUFReader(p).tensors} for p in (source, tmp_path / "small.gguf"))
    for name in (name for name in before if "_exps" in name or "gate_inp" in name):
        gone = [expert for layer, expert in EVEN if name.startswith(f"blk.{layer}.")]
        np.testing.assert_array_equal(after[name], np.delete(before[name], gone, axis=0))


@pytest.mark.slow
def test_an_uneven_model_with_an_adapter_saves_only_to_a_folder(packed_file, tmp_path):
    want = without(write_lora(tmp_path / "lora.gguf", mix="Q4_K_M", only="ffn"), UNEVEN)
    small = moejax.load(packed_file, backend="reference", adapter=tmp_path / "lora.gguf").prune(UNEVEN)
    assert "3 of 7 to 10 experts, with an adapter" in repr(small)
    with pytest.raises(moejax.MoejaxError, match="has 7 to 10; save it to a folder"):
        small.save(tmp_path / "small.gguf", allow_requantize=True)
    small.save(tmp_path / "small")
    again = moejax.load(tmp_path / "small", backend="reference", mesh={"expert": 4})
    assert nmse(again.logits(IDS), want) < 1e-9
    stats = moejax.expert_stats(small, IDS)
    assert stats.to_pandas().groupby("layer").size().tolist() == [7, 10]
    assert small.prune(stats.lowest("reap", 0.5)).config.expert_counts == (3, 6)


@pytest.mark.slow
def test_steering_follows_the_experts_to_their_new_ids(exact_lm):
    want = exact_lm.route(zero=[(0, 5)], mask=EVEN).logits(IDS)
    assert nmse(exact_lm.route(zero=[(0, 5)]).prune(EVEN).logits(IDS), want) < 1e-9


def test_pruning_at_random_is_seeded(lm):
    routers = [lm.prune(0.3, seed=seed).model.layers[1].mlp.gate.weight.get_value() for seed in (0, 0, 1)]
    assert routers[0].shape == (7, 256)
    assert [np.array_equal(routers[0], other) for other in routers[1:]] == [True, False]


@pytest.mark.parametrize(
    ("experts", "message"),
    [(0.8, "leave layer 0 2 experts, and each token takes 3"), (2, "from 0 to 1"), ([3], "prune takes .* pairs")],
)
def test_mistakes(lm, experts, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        lm.prune(experts)

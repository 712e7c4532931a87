import tracemalloc

import numpy as np
import pytest
import tokenizers

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from tests.support.models import LOPSIDED, tensor_values
from tests.support.numpy_model import forward, softmax
from tests.support.tiny import TINY


@pytest.mark.slow
def test_a_zero_head_scores_the_vocabulary_size_without_holding_all_logits(rng):
    config = moejax.ModelConfig(
        vocabulary_size=151936, hidden_size=16, layer_count=1, head_count=1, key_head_count=1, head_size=8,
        max_positions=16384, dense_width=8,
    )  # fmt: skip
    lm = moejax.init(config)
    lm.model.lm_head.weight.set_value(0 * lm.model.lm_head.weight.get_value())
    tracemalloc.start()
    result = moejax.compare(lm, None, rng.integers(0, 151936, 16384), context=16384)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.perplexity == pytest.approx(151936, rel=1e-5)
    assert peak < 2**30  # all the scored logits would take 4.6 GiB


IDS = np.random.default_rng(1).integers(0, 300, 128)


def test_every_measure_follows_its_definition(exact_lm):
    found = moejax.compare(exact_lm.route(mask=[(1, 3)]), exact_lm, IDS, context=64)
    rerouted, values, sides = [], tensor_values(LOPSIDED, "Q4_K_M"), []

    def without_the_expert(logits, layer):
        rerouted.append((logits[:, 3] >= np.sort(logits)[:, -3]) & (layer == 1))
        logits[:, 3] -= 1e9 * layer
        return softmax(np.where(logits >= np.sort(logits)[:, [-3]], logits, -np.inf))

    for route in (without_the_expert, None):
        rows = [forward(LOPSIDED, values, chunk[:-1], route=route)[32:] for chunk in IDS.reshape(2, 64)]
        sides.append(np.log(softmax(np.concatenate(rows))))
    losses = [-side[np.arange(62), IDS.reshape(2, 64)[:, 33:].ravel()] for side in sides]
    kl, gaps = (np.exp(sides[1]) * (sides[1] - sides[0])).sum(axis=1), losses[0] - losses[1]
    want = {
        "perplexity": np.exp(losses[0].mean()),
        "reference_perplexity": np.exp(losses[1].mean()),
        "perplexity_ratio": np.exp(gaps.mean()),
        "perplexity_ratio_error": np.exp(gaps.mean()) * gaps.std(ddof=1) / 62**0.5,
        "kl": kl.mean(),
        "kl_error": kl.std(ddof=1) / 62**0.5,
        "top1": np.mean(sides[0].argmax(axis=1) == sides[1].argmax(axis=1)),
        "routing_changes": np.mean(rerouted),
    }
    assert {name: getattr(found, name) for name in want} == pytest.approx(want, rel=1e-3)
    assert found.routing_changes_by_layer == pytest.approx({0: 0, 1: 2 * np.mean(rerouted)})
    assert found.to_pandas().loc["kl", "value"] == found.kl
    assert f"{found.kl:.5f} +/-" in repr(found)
    assert len(found.plot().axes) == 2


def test_replay_takes_the_references_experts(exact_lm):
    pushed = exact_lm.route(bias={(0, 2): 3.0})
    assert moejax.compare(pushed, exact_lm, IDS, context=64).routing_changes > 0.1
    assert moejax.compare(pushed, exact_lm, IDS, context=64, replay=True).routing_changes == 0
    with pytest.raises(moejax.MoejaxError, match="replay needs a reference"):
        moejax.compare(pushed, None, IDS, replay=True)


@pytest.mark.slow
def test_a_pruned_models_experts_are_matched_with_the_originals(exact_lm):
    pruned = exact_lm.prune([(0, 0), (1, 0)]).prune([(0, 4), (1, 1)])
    masked = exact_lm.route(mask=[(0, 0), (1, 0), (0, 5), (1, 2)])
    got, want = (moejax.compare(lm, exact_lm, IDS, context=64) for lm in (pruned, masked))
    assert got.routing_changes == want.routing_changes > 0


def test_a_cache_stands_in_for_its_reference_and_for_no_other(exact_lm, tmp_path):
    view, options = exact_lm.route(mask=[(1, 3)]), {"context": 64, "cache": tmp_path / "cache"}
    want = moejax.compare(view, exact_lm, IDS, context=64)
    moejax.compare(view, exact_lm, IDS, chunks=1, **options)
    with pytest.raises(moejax.MoejaxError, match="another text or context"):
        moejax.compare(view, None, IDS, **options)
    got = moejax.compare(view, exact_lm, IDS, **options)
    assert got == moejax.compare(view, None, IDS, **options)
    assert (got.top1, got.routing_changes) == (want.top1, want.routing_changes)
    assert (got.kl, got.reference_perplexity) == pytest.approx((want.kl, want.reference_perplexity), rel=1e-3)
    with pytest.raises(moejax.MoejaxError, match="another model"):
        moejax.compare(exact_lm, view, IDS, **options)
    damaged = next((tmp_path / "cache").glob("*.arrays"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(moejax.MoejaxError, match=f"{damaged.name} is damaged"):
        moejax.compare(view, None, IDS, **options)


def test_two_prunings_are_compared_as_their_masks_are_even_through_a_file(small_file, tmp_path):
    lm = moejax.load(small_file, backend="reference")
    first, last = ([(0, expert)] for expert in (0, lm.config.expert_count - 1))
    lm.prune(last).save(tmp_path / "other")
    other = moejax.load(tmp_path / "other", backend="reference")
    want = moejax.compare(lm.route(mask=first), lm.route(mask=last), IDS)
    assert 0.1 < want.routing_changes < 0.9
    assert moejax.compare(lm.prune(first), other, IDS).routing_changes == want.routing_changes
    want = moejax.compare(lm.route(mask=last), lm, IDS)
    assert moejax.compare(other, lm, IDS).routing_changes == want.routing_changes


def test_an_expert_whose_row_of_the_router_was_trained_is_still_the_same_expert(small_file):
    lm = moejax.load(small_file, backend="reference")
    trained = lm.replace({name: router.at[0].multiply(1.3) for name, router in lm.tensors("ffn_gate_inp").items()})
    assert moejax.compare(trained, lm, IDS, replay=True).routing_changes == 0


def test_a_cache_tells_references_by_their_values_and_their_edits(tmp_path):
    lm, options = moejax.init(TINY), {"context": 32, "cache": tmp_path}
    down = lm.tensors("down_exps")

    def reference(sign, strength):
        changed = lm.replace({name: sign * values for name, values in down.items()})
        return changed.edit("mlp_out", lambda x, at: strength * x)

    assert moejax.compare(reference(1, 2.0), reference(1, 2.0), range(32), **options).kl < 1e-6
    for other, what in [(reference(-1, 2.0), "weights"), (reference(1, 3.0), "edits")]:
        with pytest.raises(moejax.MoejaxError, match=f"differs in its {what};"):
            moejax.compare(lm, other, range(32), **options)


def test_two_prunings_are_not_matched_by_position_with_a_cache_alone_or_trained_routers(tmp_path):
    lm, ids, options = moejax.init(TINY), range(64), {"cache": tmp_path}
    first, last = lm.prune([(0, 0)]), lm.prune([(0, 7)])
    want = moejax.compare(lm.route(mask=[(0, 0)]), lm.route(mask=[(0, 7)]), ids).routing_changes
    moejax.compare(last, last, ids, **options)
    assert moejax.compare(first, None, ids, **options).routing_changes == want
    trained = first.replace({name: 1.3 * rows for name, rows in first.tensors("gate_inp").items()})
    assert moejax.compare(trained, last, ids).routing_changes is None


def test_a_reference_with_another_tokenizer_is_refused():
    other = byte_tokenizer()
    other._bpe.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(moejax.MoejaxError, match="different tokenizers"):
        moejax.compare(*(moejax.init(TINY, tokenizer=each) for each in ("bytes", other)), "Some text")

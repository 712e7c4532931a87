"""Traces of several texts, of some layers and of whole corpora; the logit lens, and the experts' contexts."""

import pickle
from itertools import count, islice

import jax
import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from tests.support.models import SMALL, tensor_values
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

TEXTS = ["one text, né 日本", "another"]
CORPUS = "Experts stay packed, whatever is done to the model. 0123456789 " * 2


def activations(ids):
    found = {}
    forward(SMALL, tensor_values(SMALL), ids, edit=lambda point, layer, x: found.setdefault((point, layer), x))
    return found


def test_several_texts_are_padded_and_keep_only_the_layers_asked_for(anywhere):
    trace = anywhere.trace(TEXTS, record={"residual": [3, 1], "attention": 2})
    assert trace["attention", 2].shape == (2, 20, 8, 20)
    for row, text in enumerate(TEXTS):
        want, real = activations(anywhere.tokenizer.encode(text)), trace.mask[row]
        assert "".join(trace.tokens[row]) == text
        assert nmse(trace["residual"][:, row, real], [want["residual", 1], want["residual", 3]]) < 1e-9
        assert nmse(trace["attention", 2][row, real][..., real], want["attention", 2]) < 1e-9
    np.testing.assert_allclose(trace["attention", 2].sum(axis=(2, 3)), 8 * trace.mask, rtol=1e-5)
    assert trace.tokens[0][-3:] == ["", "", "本"]
    assert pickle.loads(pickle.dumps(trace)).tokens == trace.tokens
    assert trace.to_pandas().query("sequence == 1 and layer == 0 and rank == 0").text.tolist() == list("another")
    with pytest.raises(MoejaxError, match=r"not recorded in layer 2; pass record=\{'residual': \[2\]\}"):
        trace["residual", 2]


def test_a_corpus_is_read_only_as_far_as_it_is_asked_for_and_later_layers_never_run(small):
    def never(x, at):
        raise AssertionError("layer 2 ran")

    read = count()
    endless = ([next(read) % 256] * 5 for _ in count())
    view = small.edit("mlp_in", never, 2).edit("residual", lambda x, at: x + 1, 2)
    first, second = islice(view.traces(endless, {"residual": [2]}, context=8, batch_size=2), 2)
    assert next(read) == 7
    assert second.ids.tolist() == [[3] * 4 + [4] * 4, [4] + [5] * 5 + [6] * 2]
    assert nmse(first["residual", 2][1], activations(first.ids[1])["residual", 2] + 1) < 1e-9
    assert first.layers == (0,)
    with pytest.raises(MoejaxError, match="stopped before the last layer"):
        _ = first.logprobs


def test_every_token_of_a_corpus_comes_once(small):
    traces = list(small.traces(CORPUS, context=16, batch_size=3))
    assert "".join(token for trace in traces for row in trace.tokens for token in row) == CORPUS
    np.testing.assert_allclose(traces[0].logprobs[1], small.trace(CORPUS[16:32]).logprobs, atol=1e-5)


def test_patterns_cost_nothing_unless_they_are_used(small):
    def computation(**options):
        return str(jax.make_jaxpr(lambda lm: lm.trace(np.arange(11), **options).logprobs)(small))

    assert "f32[1,11,8,11]" in computation(record={"attention": 0})
    assert "f32[1,11,8,11]" not in computation(record="queries")


def test_a_reply_records_the_layers_asked_for(small):
    reply = small.generate("xy", max_tokens=3, ignore_eos=True, record={"mlp_out": [1]})
    want = activations(reply.prompt_ids + reply.token_ids[:-1])["mlp_out", 1]
    assert nmse(reply.trace["mlp_out"], want[None]) < 1e-9
    assert reply.trace.tokens[:2] == ["x", "y"]


def test_the_logit_lens(small):
    ids, lens = small.tokenizer.encode("another"), moejax.logit_lens(small, "another", [1, 3], top=4)
    weights, found = tensor_values(SMALL), activations(ids)
    for row, layer in enumerate(lens.layers):
        x = found["residual", layer]
        normed = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + SMALL["rms_norm_eps"]) * weights["output_norm"]
        want = softmax(normed @ weights["output"].T)
        np.testing.assert_array_equal(lens.ids[row], np.argsort(-want)[:, :4])
        np.testing.assert_allclose(lens.probabilities[row], -np.sort(-want)[:, :4], rtol=1e-3)
    assert len(lens.to_pandas()) == 2 * 7 * 4


def test_an_experts_contexts_are_its_heaviest_places_of_distinct_tokens(small):
    ids, places = small.tokenizer.encode(CORPUS), []
    for start in range(0, len(ids), 32):
        found = activations(ids[start : start + 32])
        for at, (experts, weights) in enumerate(zip(found["expert_ids", 2], found["expert_weights", 2], strict=True)):
            before = CORPUS[max(start, start + at - 10) : start + at]
            places += [(w, e, CORPUS[start + at], before) for e, w in zip(experts, weights, strict=True)]
    contexts = moejax.expert_contexts(small, CORPUS, 2, count=3, context=32)
    for expert in {place[1] for place in places}:
        best = {}
        for weight, _, text, before in sorted((place for place in places if place[1] == expert), reverse=True):
            best.setdefault(text, (pytest.approx(weight, rel=1e-4), text, before))
        got = contexts[expert].to_pandas()
        assert list(zip(got.weight, got.text, got.before, strict=True)) == list(best.values())[:3]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda lm: lm.trace(["a", ""]), "text 2: it is empty"),
        (lambda lm: lm.trace(TEXTS, segments=[[1]]), "take no segments"),
        (lambda lm: lm.trace("a", {"attention": [3]}), "a layer must be a whole number from 0 to 2"),
        (lambda lm: lm.traces("a b", {"atention": [0]}), "did you mean 'attention'"),
        (lambda lm: list(lm.traces([])), "the data is empty"),
        (lambda lm: lm.generate("a", record="attention"), "cannot record 'attention'"),
        (lambda lm: moejax.expert_contexts(lm, "a b", 1), "layer 1 has no point"),
        (lambda lm: moejax.logit_lens(lm, TEXTS), "one sequence"),
    ],
)
def test_mistakes(small, call, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        call(small)

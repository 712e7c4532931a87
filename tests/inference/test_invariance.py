"""On the `cpu` backend a token has the same bits, however it is asked for: those of its plain trace."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import moejax
from moejax.analysis.comparison import predict
from moejax.decoder.backward import Backpropagation
from moejax.inference.reply import Request
from moejax.nn.batch import Batch
from moejax.nn.points import POINTS, layers_with
from tests.support import schemes
from tests.support.engines import GREEDY, answered, new_engine
from tests.support.folders import write_hugging_face
from tests.support.hybrids import NEXT, QWEN35, TINY, write_hybrid_gguf
from tests.support.models import GRANITE, LOPSIDED, SMALL, write_gguf
from tests.support.servers import in_this_process
from tests.support.tiny import TINY as TINY_CONFIG

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
TEXT = np.random.default_rng(0).integers(0, 256, 700).tolist()  # past a chunk of prefill, and two stretches of keys


def packed(lm, name="Q8_0"):
    return lm.replace(lm.tensors(r"_exps|attn_(q|k|v|output|qkv|gate)\.w"), quantize=name)


def adapted(lm):
    lm, rng = lm.lora(match="attn_[qv]\\.|_exps|token_embd"), np.random.default_rng(0)
    return lm.replace({name: 0.1 * rng.standard_normal(b.shape) for name, b in lm.tensors("lora_b").items()})


def routed_by(**router):
    config = replace(TINY_CONFIG, layer_count=2, experts_per_token=3, router=moejax.RouterConfig(**router))
    return packed(moejax.init(config, tokenizer="bytes"))


def steered(lm):
    return lm.route(4, top_p=0.8, bias={(0, 1): 0.3}, mask=[(1, 2)], zero=[(0, 0)])


MODELS = {
    "qwen3": lambda at: moejax.load(write_gguf(at / "m.gguf", mix="Q4_K_M")),
    "qwen3.5": lambda at: packed(moejax.load(write_hybrid_gguf(at / "m.gguf", QWEN35 | TINY))),
    "adapted": lambda at: adapted(moejax.load(write_gguf(at / "m.gguf", SMALL, "Q8_0"))),
    "granite": lambda at: moejax.load(write_gguf(at / "m.gguf", LOPSIDED | GRANITE, "mixed")),
    "nvfp4": lambda at: moejax.load(write_hugging_face(at, scheme=schemes.nvfp4())),
    "next": lambda at: moejax.load(write_hybrid_gguf(at / "m.gguf", NEXT, "Q4_K_M")),
    "floats": lambda at: moejax.load(write_gguf(at / "m.gguf", SMALL)),
    "exotic": lambda at: moejax.load(write_gguf(at / "m.gguf", mix="exotic")),
    "fp8": lambda at: moejax.load(write_hugging_face(at, scheme=schemes.fp8())),
    "steered": lambda at: steered(routed_by()),
    "unnormalised": lambda at: routed_by(renormalise=False, biased=True),
    "grouped": lambda at: routed_by(scoring="sigmoid", biased=True, groups=2, group_ranked_by=3, scale=2.5),
}
MARKS = {"qwen3": (), "qwen3.5": slow}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=MARKS.get(name, exhaustive)) for name in MODELS])
def model(request, tmp_path_factory):
    return MODELS[request.param](tmp_path_factory.mktemp("invariance"))


@pytest.fixture(scope="module")
def alone(model):
    return model.trace(TEXT, record="residual")


def logprobs_of(model, ids):
    """Padded, so that one program serves all lengths."""
    return model.trace([*ids, *TEXT][: len(TEXT)]).logprobs[: len(ids)]


def test_later_tokens_change_nothing(model, alone):
    for length in (2, 100):
        assert_array_equal(model.trace(TEXT[:length]).logprobs, alone.logprobs[:length])


@settings(max_examples=8)
@given(st.lists(st.lists(st.tuples(st.integers(1, 330), st.integers(0, 9)), max_size=4), min_size=2, max_size=2))
def test_any_packing_and_padding(model, alone, rows):
    ids, segments, want = np.full((2, 640), 7), np.zeros((2, 640), int), np.zeros((2, 640), np.float32)
    for row, sequences in enumerate(rows):
        at = 0
        for number, (length, gap) in enumerate(sequences, 1):
            own = row, slice(at + gap, at + gap + length)
            length, at = len(ids[own]), at + gap + length
            ids[own], segments[own], want[own] = TEXT[:length], number, alone.logprobs[:length]
    assert_array_equal(model.trace(ids, segments=segments).logprobs, want)


def test_recording_changes_nothing(model, alone):
    recorded = model.trace(TEXT, record=[point for point in POINTS if layers_with(model.config, point)])
    assert_array_equal(recorded["residual"], alone["residual"])
    assert_array_equal(recorded.logprobs, alone.logprobs)


def test_a_zero_adapter_changes_nothing_whether_or_not_experts_are_fused(model, alone):
    view = model.lora(match=r"attn_(q|k|v|output|qkv)\.|_exps|ffn_(gate|up|down)\.|token_embd|^output\.")
    for record in ((), "expert_outputs"):
        assert_array_equal(view.trace(TEXT[:32], record=record).logprobs, alone.logprobs[:32])


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 600), st.integers(1, 12), st.integers(0, 2)), min_size=1, max_size=5))
def test_replies_among_others_with_shared_prefixes(model, alone, asked):
    requests = [
        Request([*TEXT[:length], tail], tokens, GREEDY, alternatives=1, score_from=tail or None, ignore_eos=True)
        for length, tokens, tail in asked
    ]
    for reply in answered(new_engine(model, interactive=True), *requests):
        prompt, first = reply.request.prompt, reply.request.score_from or len(reply.request.prompt)
        want = logprobs_of(model, prompt + reply.token_ids)
        assert_array_equal(np.float32(reply.logprobs), want[len(prompt) :])
        assert_array_equal(np.float32([each.logprob for each in reply.prompt_scores + reply.scores]), want[first:])


def test_a_sampled_reply_alone_and_beside_one_with_more_experts(model):
    asked = {"max_tokens": 20, "temperature": 1.5, "top_k": 0, "top_p": 1, "seed": 1, "ignore_eos": True}
    reply = model.generate(TEXT[:250], **asked)
    among, _ = model.generate_batch([TEXT[:250], TEXT[5:9]], each=[{}, {"experts_per_token": 4}], **asked)
    assert among.token_ids == reply.token_ids
    for each in (reply, among):
        assert_array_equal(each.logprobs, logprobs_of(model, TEXT[:250] + reply.token_ids)[250:])


def test_the_model_through_a_cache_and_under_jit(model):
    ids = np.array([TEXT[:9]])
    whole = model.logits(ids)
    first = model.model(ids[:, :8], cache=model.cache(1, 9))
    assert_array_equal(np.concatenate([first.logits, model.model(ids[:, 8:], cache=first.cache).logits], 1), whole)
    assert_array_equal(jax.jit(lambda lm, ids: lm.logits(ids))(model, ids), whole)


def test_compare_scores_the_same(model, alone):
    blocks = np.concatenate(list(predict(model._runner(), np.array(TEXT), with_routing=True).blocks))
    assert_array_equal(blocks[np.arange(len(blocks)), TEXT[351:]], alone.logprobs[351:])


def test_training_s_forward_pass_is_the_same(model, alone):
    parts = {None: model.model.without_layers()} | dict(enumerate(model.model.hooked_layers()))
    backpropagation = Backpropagation(model.model.runtime, lambda index: (parts[index], {}))
    carry, _ = backpropagation.forward(Batch.of(np.int32([TEXT[:40], TEXT[40:80]])))
    assert_array_equal(carry.x[0], alone["residual"][-1, :40])


@slow
def test_a_loss_under_grad_sees_the_same(model, alone):
    def loss(b):
        logprobs = view.replace(b).trace(TEXT[:32]).logprobs
        return logprobs.sum(), logprobs

    view = model.lora()
    assert_array_equal(jax.grad(loss, has_aux=True)(view.tensors("lora_b"))[1], alone.logprobs[:32])


@slow
def test_requests_sent_to_the_server_together(lm):
    def ask(prompt):
        return client.completions.create(model="small", prompt=prompt, max_tokens=24, temperature=0, logprobs=0)

    prompts = [TEXT[at : at + 10 + at] for at in range(8)]
    with in_this_process(lm) as (client, _), ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        own = lm.generate(prompt, max_tokens=24, temperature=0)
        assert_array_equal(np.float32(answer.choices[0].logprobs.token_logprobs), own.logprobs)

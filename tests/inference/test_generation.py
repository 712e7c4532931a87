from dataclasses import replace

import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from tests.support.compiling import compilations
from tests.support.models import LOPSIDED, tensor_values
from tests.support.numpy_model import forward


@pytest.mark.parametrize(
    "prompt_tokens", [1, 5, *(pytest.param(count, marks=pytest.mark.slow) for count in (513, 530))]
)
def test_greedy_tokens_follow_the_equations(rng, exact_lm, prompt_tokens):
    prompt = rng.integers(0, 256, prompt_tokens).tolist()
    reply = exact_lm.generate(prompt, max_tokens=6, temperature=0)
    want = forward(LOPSIDED, tensor_values(LOPSIDED, "Q4_K_M"), prompt + reply.token_ids).argmax(-1)
    assert reply.token_ids == want[prompt_tokens - 1 : -1].tolist()
    assert (len(reply.token_ids), reply.finish_reason, len(reply.prompt_ids)) == (6, "length", prompt_tokens)


def test_text_ids_and_chat_prompts_are_the_same_thing(lm):
    text = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>"
    prompts = [
        text,
        lm.tokenizer.encode(text),
        np.array(lm.tokenizer.encode(text)),
        [{"role": "user", "content": "hi"}],
    ]
    replies = lm.generate_batch(prompts, max_tokens=8, seed=3, enable_thinking=False)
    assert len({(len(reply.prompt_ids), tuple(reply.token_ids)) for reply in replies}) == 1
    thinking = lm.generate(prompts[3], max_tokens=0, enable_thinking=True)
    assert len(thinking.prompt_ids) == len(replies[0].prompt_ids) - 1


def test_the_stream_joins_to_the_reply(lm):
    reply = lm.generate("hi", max_tokens=40, seed=1, temperature=1.5)
    assert "".join(lm.stream("hi", max_tokens=40, seed=1, temperature=1.5)) == reply.text
    assert reply.text == lm.tokenizer.decode(reply.token_ids, skip_special=True)


def test_two_streams_interleave(lm, script):
    script([*"🦙!".encode(), 258])
    assert list(zip(lm.stream("a"), lm.stream("b"), strict=True)) == [("🦙", "🦙"), ("!", "!")]


@pytest.mark.parametrize("end", [256, 258])
def test_every_end_token_stops_though_the_file_names_one(lm, script, end):
    script([97, 259, 257, end, 98])
    reply = lm.generate("x", max_tokens=5)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("a<think>", [97, 259, 257], "stop")


@pytest.mark.parametrize("stop", ["END", ["zz", "END"]])
def test_a_stop_string(lm, script, stop):
    script(b"aENDb")
    reply = lm.generate("x", max_tokens=4, stop=stop)
    assert (reply.text, reply.finish_reason) == ("a", "stop")


def test_the_context_limits_prompt_and_reply(lm, script):
    short = replace(lm, context=8)
    script(b"abcdefgh")
    reply = short.generate([1] * 5)
    assert (reply.text, reply.finish_reason) == ("abc", "length")
    with pytest.raises(MoejaxError, match="8 tokens, too many for the context of 8"):
        short.generate([1] * 8)


@pytest.mark.parametrize(
    ("prompt", "settings", "complaint"),
    [
        ("", {}, "empty"),
        ([300], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "token ids"),
        (["a", "b"], {}, "token ids"),
        ([[1], [2, 3]], {}, "token ids"),
        ([1] * 2048, {}, "context of 2,048"),
        ("x", {"max_tokens": -1}, "max_tokens"),
        ("x", {"stop": [""]}, "stop"),
        ("x", {"enable_thinking": False}, "enable_thinking needs a list of messages"),
        ("x", {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
    ],
)
def test_bad_requests(lm, prompt, settings, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        lm.generate(prompt, **settings)


def test_damaged_weights_are_reported_not_sampled(packed_file):
    lm = moejax.load(packed_file)
    lm.model.norm.weight.set_value(lm.model.norm.weight.get_value() * np.nan)
    with pytest.raises(MoejaxError, match="not finite"):
        lm.generate("x")


def test_nothing_compiles_between_tokens_or_for_new_settings(packed_file):
    with compilations() as events:
        lm = moejax.load(packed_file)
        stream = lm.stream("warm up", max_tokens=60, seed=0)
        next(stream)
        events.clear()
        assert len(stream.finish().token_ids) > 10
        lm.generate("a longer one", max_tokens=9, temperature=0, repetition_penalty=1.2)
        lm.generate([4, 5], max_tokens=30, top_k=0, top_p=1, min_p=0.1, presence_penalty=1, seed=7, stop="zz")
        lm.generate("x", max_tokens=3, top_k=200, experts_per_token=2)
        assert events == []

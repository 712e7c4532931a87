"""The caller wins, then the checkpoint, then moejax. A reply has room to finish, and is parted."""

from dataclasses import replace

import pytest

import moejax
from moejax import CheckpointError
from moejax.api.prompts import make_request
from moejax.inference.sampling import Sampling
from tests.support.chats import FULL_TEMPLATE, TOOL_CHAT
from tests.support.models import byte_vocabulary, write_gguf

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def stating(tmp_path_factory):
    def state(writer, _):
        writer.add_sampling_top_k(1)
        writer.add_sampling_temp(2.0)

    path, vocabulary = tmp_path_factory.mktemp("stating") / "model.gguf", (*byte_vocabulary(300), FULL_TEMPLATE)
    return moejax.load(write_gguf(path, mix="Q4_K_M", vocabulary=vocabulary, edit=state))


def test_the_checkpoints_settings_come_between_the_callers_and_ours(stating, lm):
    assert stating.generate("x", max_tokens=8).token_ids == lm.generate("x", max_tokens=8, temperature=0).token_ids
    request = stating._request(stating._session(), "x", top_k=5, temperature=None)
    assert request.sampling == Sampling(top_k=5, temperature=2.0, top_p=0.8)
    limited = replace(stating, _sampling={"max_tokens": 3})
    assert [len(limited.generate("x", ignore_eos=True, max_tokens=given).token_ids) for given in (None, 5)] == [3, 5]


@pytest.mark.parametrize(
    ("prompt", "opening", "tokens"),
    [("x", b"", 5), ("x", [259], 9), ("x\n<think>\n", b"", 9), ("x in <think> tags", b"", 5), (HELLO, b"", 9)],
)
def test_only_raw_text_without_reasoning_has_a_limit_of_ours(stating, script, prompt, opening, tokens):
    script([*opening, *b"a" * (9 - len(opening))])
    reader = replace(stating._reader(), tokens_of_raw_text=5)
    done = stating._session().stream(make_request(reader, prompt)).finish()
    assert (len(done.token_ids), done.finish_reason) == (tokens, "stop" if tokens == 9 else "length")


@pytest.mark.parametrize(
    ("stop", "said", "text"),
    [
        ("\n\n", "<think>\na\n\nb\n</think>\n\n42\n\nQ", "<think>\na\n\nb\n</think>\n\n42"),
        (["<", "think"], "<think>a</think>b<c", "<think>a</think>b"),
        ("</think>", "<think>a</think>b", "<think>a"),
        ("\n", "\n42", ""),
        ("\n", "\n", ""),
        ("<|im_start|>user", "a<|im_start|>user b", "a"),
    ],
)
def test_in_a_chat_a_stop_string_ends_only_the_answer(stating, script, stop, said, text):
    script(stating.tokenizer.encode(said))
    done = stating.generate(HELLO, stop=stop)
    assert (done.text, done.finish_reason) == (text, "stop")


def test_in_raw_text_a_stop_string_counts_anywhere(lm, script):
    script(b"<think>a.b</think>c")
    done = lm.generate("x", stop=".")
    assert (done.text, done.message) == ("<think>a", None)


def test_a_reply_to_a_chat_is_its_next_message(stating, script):
    script(b'Hm.</think>Wait.<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>')
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    want = {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": [call]}
    assert stating.generate(HELLO, tools=TOOL_CHAT["tools"], enable_thinking=True).message == want


def test_variables_and_a_last_reply_reach_the_prompt(stating):
    def prompt(messages, **settings):
        return stating.tokenizer.decode(stating.generate(messages, max_tokens=0, **settings).prompt_ids)

    begun, low = [*HELLO, {"role": "assistant", "content": "He"}], {"reasoning_effort": "low"}
    assert prompt(HELLO).endswith("assistant\n")
    assert prompt(HELLO, template=low) == prompt(stating.prepare(HELLO, template=low)) == prompt(HELLO) + "[low]"
    assert prompt(begun) == prompt(HELLO) + "He"
    assert prompt(begun, add_generation_prompt=True) == prompt(HELLO) + "He<|im_end|>\n<|im_start|>assistant\n"


def test_min_tokens_bars_end_tokens_and_stop_strings_until_then(lm, script):
    script(b"a")
    assert [id_ in lm.tokenizer.end_ids for id_ in lm.generate("x", min_tokens=4).token_ids] == [False] * 4
    script(b"a.b.c.d")
    assert lm.generate("x", min_tokens=3, stop=".").text == "a.b"


def test_a_tokenizer_that_cannot_be_read_is_an_error_if_nothing_else_names_an_end_token(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", mix="Q4_K_M", vocabulary=(*byte_vocabulary(300), "", "unheard-of"))
    with pytest.raises(CheckpointError, match="unheard-of"):
        replace(moejax.load(path), _end_ids=frozenset()).generate([1, 2])

"""Through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest

import moejax
from moejax.cli import main
from moejax.server import app
from moejax.text import ChatTemplate
from tests.support.chats import CHATS, TOOL_CHAT
from tests.support.compiling import compilations
from tests.support.models import LOPSIDED, write_gguf
from tests.support.numpy_model import softmax
from tests.support.qwen_vocabulary import SIZE, qwen_vocabulary
from tests.support.servers import in_this_process

HELLO = [{"role": "user", "content": "Héllo"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def chat(client, messages=HELLO, **settings):
    return client.chat.completions.create(model="small", messages=messages, **settings)


def complete(client, prompt="x", **settings):
    return client.completions.create(model="small", prompt=prompt, **settings)


def streamed(client, **settings):
    """The choice, as the client's own helper assembles it."""
    with client.chat.completions.stream(model="small", messages=HELLO, **settings) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("small").id] == ["small"]


def test_greedy_text_is_that_of_the_command(client, chat_file, capsys):
    main(["generate", str(chat_file), "--prompt", "Héllo", "--temperature", "0", "--max-tokens", "20", "--json"])
    want, got = json.loads(capsys.readouterr().out), chat(client, temperature=0, max_tokens=20)
    assert (got.choices[0].message.content, got.choices[0].finish_reason) == (want["text"], want["finish_reason"])
    assert (got.usage.prompt_tokens, got.usage.completion_tokens) == (want["prompt_tokens"], len(want["token_ids"]))


def test_settings_and_seeds_reach_each_choice(client, lm):
    settings, extra = {"temperature": 1.3, "max_tokens": 8}, {"top_k": 50, "experts_per_token": 2}
    got = complete(client, ["one", "two"], n=2, seed=7, extra_body=extra, **settings)
    want = [lm.generate(text, seed=seed, **settings | extra).text for text in ("one", "two") for seed in (7, 8)]
    assert [choice.text for choice in got.choices] == want
    assert got.usage.prompt_tokens == 6


def test_logprobs_are_the_models(client, lm):
    prompt, reply = [104, 105, 33], lm.generate([104, 105, 33], max_tokens=3, temperature=0)
    want = np.log(softmax(np.asarray(lm.logits(ids := prompt + reply.token_ids), np.float64)))
    (choice,) = complete(client, prompt, max_tokens=3, temperature=0, logprobs=2, echo=True).choices
    assert (choice.text, choice.logprobs.text_offset[:4]) == ("hi!" + reply.text, [0, 1, 2, 3])
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(want[range(5), ids[1:]], abs=0.05)
    assert sorted(choice.logprobs.top_logprobs[3].values()) == pytest.approx(np.sort(want[2])[-2:], abs=0.05)
    scores = chat(client, max_tokens=4, temperature=0, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [(score.bytes, len(score.top_logprobs)) for score in scores] == [
        (s.top_logprobs[0].bytes, 3) for s in scores
    ]
    assert len(scores) == 4


def test_reasoning_and_calls_made_a_byte_at_a_time(client, script):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": "🦙"}}\n</tool_call>'
    script(f"<think>\n🦙?\n</think>\n\nAdding.\n{call}\n{call}".encode())
    for choice in (chat(client, tools=TOOLS).choices[0], streamed(client, tools=TOOLS)):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("🦙?", "Adding.", "tool_calls")
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [("add", '{"a": "🦙"}')] * 2
        assert len({call.id for call in message.tool_calls}) == 2


def test_interleaved_streams_keep_characters_whole(client, script):
    script("🦙".encode() * 20)
    with ThreadPoolExecutor() as pool:
        streams = list(
            pool.map(lambda _: list(chat(client, stream=True, stream_options={"include_usage": True})), "ab")
        )
    for *chunks, last in streams:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "🦙" * 20
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
        assert (last.choices, last.usage.completion_tokens) == ([], 80)


@pytest.mark.parametrize(("tokens", "stop"), [(b"aENDb", "END"), ([97, 256, 98], None), ([97, 258, 98], None)])
def test_stopping(client, script, tokens, stop):
    script(tokens)
    for choice in (chat(client, stop=stop).choices[0], streamed(client, stop=stop)):
        assert (choice.message.content, choice.finish_reason) == ("a", "stop")
    assert "".join(chunk.choices[0].text for chunk in complete(client, stop=stop, stream=True)) == "a"


def whole_and_streamed(client, **settings):
    return chat(client, **settings).choices[0], streamed(client, **settings)


def test_a_stop_string_ends_the_answer_and_not_the_reasoning_or_a_call(client, script):
    script(b'<think>\na\n\nb\n</think>\n\n<tool_call>\n{"name": "add",\n\n"arguments": {}}\n</tool_call>\nc\n\nd')
    for choice in whole_and_streamed(client, stop="\n\n", tools=TOOLS):
        message = choice.message
        assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("a\n\nb", "c", 1)


@pytest.mark.parametrize(("max_tokens", "calls", "reason"), [(99, 1, "tool_calls"), (44, 0, "length")])
def test_a_call_that_ends_the_turn_ends_the_reasoning(client, script, max_tokens, calls, reason):
    script(said := b'Hm.\n<tool_call>\n{"name": "add"}\n</tool_call>')
    assert len(said) == 44
    for choice in whole_and_streamed(client, tools=TOOLS, max_tokens=max_tokens, extra_body={"enable_thinking": True}):
        assert (len(choice.message.tool_calls or []), choice.finish_reason) == (calls, reason)
        assert choice.message.reasoning_content == ("Hm." if calls else said.decode())


@pytest.fixture
def prompt_of(served, monkeypatch, lm):
    client, service = served
    add, seen = service.engine.add, []
    monkeypatch.setattr(service.engine, "add", lambda reply: (seen.append(reply.request.prompt), add(reply)))

    def prompt(messages=HELLO, **fields):
        chat(client, messages, max_tokens=1, extra_body=fields)
        return lm.tokenizer.decode(seen[-1])

    return prompt


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ""),
        ({"enable_thinking": True}, "<think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>"),
        ({"reasoning_effort": "low"}, "[low]"),
        ({"chat_template_kwargs": {"reasoning_effort": "low", "unused": [1]}}, "[low]"),
        ({"reasoning_effort": "none"}, "<think></think>"),
    ],
)
def test_variables_reach_the_template(prompt_of, fields, ending):
    assert prompt_of(**fields).endswith(f"assistant\n{ending}")


def test_a_last_reply_is_continued_only_on_request(prompt_of):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert prompt_of(messages).endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert prompt_of(messages, continue_final_message=True).endswith("assistant\nHi")


def test_tools_are_written_out_for_a_template_that_has_no_place_for_them(served, prompt_of, monkeypatch):
    plain = ChatTemplate("{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}")
    monkeypatch.setattr(served[1].readers[0].tokenizer(), "_template", plain)
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    system, _, rest = prompt_of(messages, tools=TOOLS).partition("[user: Héllo]")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert rest == '[assistant: <tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>][tool: 2]'


def test_what_load_generators_send(client, script):
    script(b"a")
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(complete(client, max_tokens=5, stream=True, stream_options=usage, extra_body={"ignore_eos": True}))
    assert (chunks[-2].choices[0].finish_reason, chunks[-2].usage.completion_tokens) == ("length", 5)
    assert complete(client, extra_body={"ignore_eos": False}).usage.completion_tokens == 1
    assert complete(client, extra_body={"min_tokens": 3}).usage.completion_tokens == 3


def test_top_k_is_off_at_minus_one(client, lm):
    got = complete(client, temperature=5, seed=1, extra_body={"top_k": -1}).choices[0].text
    assert got == lm.generate("x", max_tokens=16, temperature=5, seed=1, top_k=0).text


def test_the_checkpoint_gives_the_defaults_and_the_cache_grows(lm, monkeypatch):
    monkeypatch.setattr(app, "_FIRST_SLOT_TOKENS", 1024)
    with in_this_process(replace(lm, _sampling={"top_k": 1, "max_tokens": 5}), slots=1) as (client, service):
        assert service.engine.cache.capacity == 1024
        with monkeypatch.context() as patch:
            patch.setattr(service.engine.runner, "has_memory_for", lambda *_: False)
            with pytest.raises(openai.BadRequestError, match="not the memory for 1,100 tokens"):
                complete(client, "x" * 1100)
        for prompt in ("x", "x" * 1100):
            assert complete(client, prompt).choices[0].text == lm.generate(prompt, max_tokens=5, temperature=0).text


def test_no_tokens_may_be_asked_for(client):
    (choice,) = complete(client, max_tokens=0).choices
    assert (choice.text, choice.finish_reason) == ("", "length")


def test_the_next_turn_reuses_the_cache(client, script):
    script(b"Hi there")
    first = chat(client, messages := [{"role": "user", "content": "A first turn"}])
    second = chat(client, [*messages, first.choices[0].message, *HELLO])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens


@pytest.mark.slow
def test_nothing_compiles_after_warming_up(lm):
    with in_this_process(lm, slots=2) as (client, service):
        service.engine.warm_up()
        with compilations() as seen:
            for length in (1, 33, 100, 200, 700):
                complete(client, [length % 256] * length, n=3, max_tokens=3, temperature=length / 100, seed=length)
            complete(client, "abc", logprobs=3, echo=True, presence_penalty=1, extra_body={"experts_per_token": 1})
            chat(client, max_tokens=2, top_p=1, stop="x", extra_body={"top_k": 0, "repetition_penalty": 1.1})
    assert seen == []


@pytest.mark.slow
def test_qwens_prompts_are_those_of_the_tokenizer(data_folder, tmp_path, monkeypatch):
    vocabulary = *qwen_vocabulary(data_folder), (data_folder / "Qwen-Qwen3-0.6B.jinja").read_text()
    config = LOPSIDED | {"vocab_size": SIZE, "num_hidden_layers": 1}
    lm, seen = moejax.load(write_gguf(tmp_path / "qwen.gguf", config, "Q8_0", vocabulary=vocabulary)), []
    *_, using_a_tool = chats = [each for each in [*CHATS, TOOL_CHAT] if each["add_generation_prompt"]]
    user, calling, result = using_a_tool["messages"]
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"b":12345,"a":1}'}}
    as_clients_send_it = [
        user | {"content": [{"type": "text", "text": user["content"]}]},
        calling | {"content": None, "refusal": None, "tool_calls": [call]},
        result | {"tool_call_id": "1"},
    ]
    with in_this_process(lm) as (client, service):
        add = service.engine.add
        monkeypatch.setattr(service.engine, "add", lambda reply: (seen.append(reply.request.prompt), add(reply)))
        for each in [*chats, using_a_tool | {"messages": as_clients_send_it}]:
            thinking = {"chat_template_kwargs": {"enable_thinking": each.get("enable_thinking", True)}}
            chat(client, each["messages"], tools=each.get("tools"), max_tokens=0, extra_body=thinking)
    assert seen == [lm.tokenizer.encode(lm.tokenizer.apply_chat_template(**each)) for each in [*chats, using_a_tool]]
    assert seen[1][-4::2] == [151667, 151668]

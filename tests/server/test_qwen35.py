"""Qwen3.5's chat template, on a model whose tokens are bytes."""

import json

import openai
import pytest

import moejax
from tests.support.models import DENSE, SMALL, byte_vocabulary, write_gguf
from tests.support.servers import in_this_process

CONFIG = SMALL | DENSE | {"num_hidden_layers": 1, "mlp_only_layers": [], "max_position_embeddings": 4096}
HELLO = [{"role": "user", "content": [{"type": "text", "text": "Hé"}, {"type": "text", "text": "llo"}]}]
TYPES = {"zip": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": TYPES}}}]
CALL = (
    "<tool_call>\n<function=weather>\n<parameter=zip>\n10001\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>"
)


@pytest.fixture(scope="module")
def served(data_folder, tmp_path_factory):
    vocabulary = *byte_vocabulary(300), (data_folder / "Qwen3.5-4B.jinja").read_text(), "qwen35"
    path = write_gguf(tmp_path_factory.mktemp("qwen35") / "model.gguf", CONFIG, vocabulary=vocabulary)
    with in_this_process(moejax.load(path), slots=1) as client_and_service:
        yield client_and_service


def whole_and_streamed(client, **settings):
    yield client.chat.completions.create(model="small", messages=HELLO, **settings).choices[0]
    with client.chat.completions.stream(model="small", messages=HELLO, **settings) as stream:
        yield stream.until_done().current_completion_snapshot.choices[0]


@pytest.mark.parametrize(
    ("thinking", "said", "want"),
    [(True, "Hm.\n</think>\n\nYes", ("Hm.", "Yes")), (True, "Hm, cut", ("Hm, cut", "")), (False, "Yes", (None, "Yes"))],
)
def test_the_prompt_opens_the_reasoning(client, script, thinking, said, want):
    script(said.encode())
    for choice in whole_and_streamed(client, extra_body={"enable_thinking": thinking}):
        assert (getattr(choice.message, "reasoning_content", None), choice.message.content) == want


def test_calls_that_a_client_sends_back_are_written_as_the_model_wrote_them(served, script, monkeypatch, lm):
    client, service = served
    script((said := f"Hm.\n</think>\n\n{CALL}\n{CALL}").encode())
    for choice in (choices := list(whole_and_streamed(client, tools=TOOLS))):
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("weather", {"zip": "10001", "days": 3})] * 2, "tool_calls")
    add, seen = service.engine.add, []
    monkeypatch.setattr(service.engine, "add", lambda reply: (seen.append(reply.request.prompt), add(reply)))
    messages = [*HELLO, choices[0].message, {"role": "tool", "content": "Rain"}]
    client.chat.completions.create(model="small", messages=messages, tools=TOOLS, max_tokens=0)
    assert f"Héllo<|im_end|>\n<|im_start|>assistant\n<think>\n{said}<|im_end|>" in lm.tokenizer.decode(seen[0])


@pytest.mark.parametrize("stream", [False, True])
def test_the_templates_refusal_is_a_bad_request(client, stream):
    with pytest.raises(openai.BadRequestError, match="refuses these messages: System message must be at the beginning"):
        client.chat.completions.create(
            model="small", messages=[*HELLO, {"role": "system", "content": "Late"}], stream=stream
        )

"""Formats, forced calls, token ids and several adapters, through the openai client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

import moejax
from moejax.api.loading import with_adapter_file
from moejax.cli import main
from tests.support.adapters import write_lora
from tests.support.models import LOPSIDED
from tests.support.schemas import SCHEMAS, Order
from tests.support.servers import by_command, in_this_process

HELLO = [{"role": "user", "content": "Héllo"}]
HOT = {"temperature": 2, "top_p": 1, "seed": 0, "n": 4, "max_tokens": 600}
NO_THINKING = {"enable_thinking": False}
PARAMETERS = {"person": SCHEMAS[0], "line": SCHEMAS[9], "nothing": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": own}} for name, own in PARAMETERS.items()]


def chat(client, **settings):
    return client.chat.completions.create(**{"model": "small", "messages": HELLO, "extra_body": NO_THINKING} | settings)


def test_a_response_format_gives_what_the_client_parses(client):
    got = client.chat.completions.parse(
        model="small", messages=HELLO, response_format=Order, extra_body=NO_THINKING, **HOT
    )
    assert all(isinstance(choice.message.parsed, Order) for choice in got.choices)
    assert chat(client, response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content == "{"
    (choice,) = client.completions.create(model="small", prompt="x", extra_body={"regex": "[a-c]{30}"}).choices
    assert re.fullmatch("[a-c]{30}", choice.text)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "line"}}])
def test_a_forced_call_has_valid_arguments(client, choice):
    for got in chat(client, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **HOT).choices:
        (call,) = got.message.tool_calls
        assert (got.finish_reason, got.message.content) == ("tool_calls", None)
        assert choice == "required" or call.function.name == "line"
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name] or {"const": {}})


def test_beside_a_format_a_model_may_still_call_its_tools(client, lm, script):
    call = '<tool_call>\n{"name": "nothing", "arguments": {}}\n</tool_call>'
    script(lm.tokenizer.encode(f"{call}\n{call}"))
    response_format = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": [1]}}}
    assert len(chat(client, tools=TOOLS, response_format=response_format).choices[0].message.tool_calls) == 2
    assert (
        chat(client, tools=TOOLS, tool_choice="none", response_format=response_format).choices[0].message.content == "1"
    )


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "lime"}}}, "did you mean"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "Unimplemented keys"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
    ],
)
def test_refusals(client, settings, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        chat(client, **settings)


def test_token_ids_and_biases(client, served, lm):
    settings = {"max_tokens": 9, "temperature": 0, "logit_bias": {"200": 100, "258": 50}, "frequency_penalty": 20}
    want = lm.generate([1, 2], **settings | {"logit_bias": {200: 100, 258: 50}})
    settings |= {"model": "small", "extra_body": {"return_token_ids": True}}
    (got,) = client.completions.create(prompt=[1, 2], **settings).choices
    assert (got.prompt_token_ids, got.token_ids, got.end_token) == ([1, 2], want.token_ids, 258)
    pieces = client.completions.create(prompt=[1, 2], stream=True, **settings)
    assert [id_ for piece in pieces for id_ in piece.choices[0].token_ids] == want.token_ids
    got = chat(client, n=2, **settings)
    assert got.prompt_token_ids == served[1].readers[0].tokens(HELLO)[0].tolist()
    assert [choice.token_ids[0] for choice in got.choices] == [200, 200]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_lora(folder / "a.gguf", LOPSIDED, only="attn")
    write_lora(folder / "b.gguf", LOPSIDED, only="output")
    return {name: folder / f"{name}.gguf" for name in "ab"}


def assert_each_answers_as_if_loaded_alone(client, base, packed_file, adapters):
    """The prompt is long enough to be shared between slots, which it must not be between models."""
    prompt, settings = "The same beginning. " * 5, {"max_tokens": 8, "temperature": 0}
    alone = {name: moejax.load(packed_file, adapter=path) for name, path in ({base: None} | adapters).items()}
    want = {name: lm.generate(prompt, **settings).logprobs.tolist() for name, lm in alone.items()}
    assert len(set(map(tuple, want.values()))) == 3

    def visit(name):
        got = client.completions.create(model=name, prompt=prompt, logprobs=0, **settings)
        assert (got.model, got.choices[0].logprobs.token_logprobs) == (name, pytest.approx(want[name], abs=1e-5))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(visit, [*want] * 4))
    assert [model.id for model in client.models.list()] == [*want]
    with pytest.raises(openai.NotFoundError, match=", a, b") as refusal:
        visit("c")
    assert refusal.value.code == "model_not_found"


@pytest.mark.slow
def test_adapters_share_the_weights_and_are_chosen_by_name(lm, packed_file, adapters):
    adapted = {name: with_adapter_file(lm, path, False) for name, path in adapters.items()}
    assert adapted["a"].model.weights()[0, "query"].base.planes[0] is lm.model.weights()[0, "query"].planes[0]
    with in_this_process(lm, **adapted) as (client, _):
        assert_each_answers_as_if_loaded_alone(client, "small", packed_file, adapters)


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [1, 2])
def test_from_the_command(packed_file, adapters, processes):
    flags = [word for name, path in adapters.items() for word in ("--adapter", f"{name}={path}")]
    with by_command(packed_file, *flags, "--context", 128, "--slots", 2, processes=processes) as (client, _):
        if processes == 1:
            assert_each_answers_as_if_loaded_alone(client, packed_file.name, packed_file, adapters)
        got = client.completions.create(model="b", prompt="x", logit_bias={"98": 99}, extra_body={"regex": "[a-c]{5}"})
        assert got.choices[0].text == "bbbbb"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["a={a}", "a={b}"], "two models would have the name"),
        (["{a}", "b={b}"], "NAME=PATH"),
        (["a=none"], "does not exist"),
    ],
)
def test_bad_adapters_are_refused_before_the_model_loads(adapters, capsys, flags, complaint):
    with pytest.raises(SystemExit):
        main(["serve", "absent.gguf", "--port", "0", *(f"--adapter={flag.format(**adapters)}" for flag in flags)])
    assert complaint in capsys.readouterr().err

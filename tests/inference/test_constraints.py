"""Replies that are held to a schema or a regular expression, and logit biases."""

import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from tests.support.chats import FULL_TEMPLATE
from tests.support.engines import answered, new_engine
from tests.support.models import SMALL, byte_vocabulary, tensor_values, write_gguf
from tests.support.numpy_model import forward, softmax
from tests.support.qwen_vocabulary import SIZE, qwen_vocabulary
from tests.support.schemas import SCHEMAS, Order

HOT = {"temperature": 2, "top_k": 0, "top_p": 1, "max_tokens": 400}
QUESTION = [{"role": "user", "content": "Well?"}]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    vocabulary = *byte_vocabulary(SMALL["vocab_size"]), FULL_TEMPLATE
    return moejax.load(write_gguf(tmp_path_factory.mktemp("thinker") / "model.gguf", SMALL, vocabulary=vocabulary))


def assert_all_validate(lm, samples, **settings):
    each = [{"schema": schema, "seed": seed} for seed, schema in enumerate(SCHEMAS)]
    replies = lm.generate_batch(["JSON:"] * len(each), each=each, n=samples, **HOT | settings)
    for schema, own in zip(SCHEMAS, replies, strict=True):
        for reply in own:
            assert reply.finish_reason == "stop"
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
    return [reply for own in replies for reply in own]


def test_hot_samples_validate_in_one_batch(small):
    assert len({reply.text for reply in assert_all_validate(small, 4)}) > 35


@pytest.mark.exhaustive
def test_with_qwens_vocabulary(tmp_path, data_folder):
    vocabulary = *qwen_vocabulary(data_folder), (data_folder / "Qwen-Qwen3-0.6B.jinja").read_text()
    config = SMALL | {"vocab_size": SIZE, "num_hidden_layers": 1, "eos_token_id": 151645}
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", config, vocabulary=vocabulary))
    assert_all_validate(lm, 2, top_k=20)
    think, end_think = lm.tokenizer.encode("<think></think>")
    reply = lm.generate(QUESTION, regex="yes|no", logit_bias={think: 200, end_think: 199}, presence_penalty=50)
    assert re.fullmatch(r"<think></think>\n*(yes|no)", reply.text)


def test_greedy_tokens_are_the_best_of_those_allowed_and_keep_the_models_logprobs(small):
    allowed = list(b"uvwxyz")
    reply = small.generate("x", regex="[u-z]{6}", temperature=0)
    want = np.log(softmax(forward(SMALL, tensor_values(SMALL), [*reply.prompt_ids, *reply.token_ids[:-1]])))
    assert reply.token_ids == [allowed[best] for best in want[:, allowed].argmax(axis=1)]
    np.testing.assert_allclose(reply.logprobs, want[np.arange(6), reply.token_ids], atol=1e-4)


@pytest.mark.parametrize(
    ("more", "may_add_keys"),
    [({}, False), ({"additionalProperties": True}, True), ({"anyOf": [{"properties": {"b": {"const": 2}}}]}, True)],
)
def test_a_model_invents_no_keys_unless_the_schema_asks(small, more, may_add_keys):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]} | more
    reply = small.generate("x", schema=schema, logit_bias={ord(","): 100}, max_tokens=10)
    assert reply.text.startswith('{"a": 1,' if may_add_keys else '{"a": 1}')


def test_a_pydantic_class_or_json_text_is_a_schema(small):
    reply = small.generate("x", schema=Order, seed=1)
    assert Order.model_validate_json(reply.text).items
    assert small.generate("x", schema=json.dumps(Order.model_json_schema()), seed=1).text == reply.text


@pytest.mark.slow
def test_drafts_and_looking_ahead_change_no_token(small):
    settings = [
        {"regex": r"(ab[0-2] ){12}", "seed": 1},
        {"schema": SCHEMAS[9], "seed": 2},
        {"seed": 3, "max_tokens": 9},
    ]
    prompts = ["ab0 ab1 ab2 ab0"] * 3
    plain, drafted = (small.generate_batch(prompts, each=settings, draft=draft, **HOT) for draft in (None, "lookup"))
    assert 0 < drafted[0].accepted_draft_tokens < drafted[0].draft_tokens
    (engine := new_engine(small)).look_ahead = True
    ahead = answered(engine, *(small._request(small._session(), prompts[0], **HOT | own) for own in settings))
    for others in (drafted, ahead):
        assert [reply.token_ids for reply in others] == [reply.token_ids for reply in plain]


@pytest.mark.parametrize(
    ("enable_thinking", "said", "reasoning"),
    [
        (True, "not {JSON} </b></think>\n\nwell", "not {JSON} </b>"),
        (None, "<think>hm</think>well", "hm"),
        (None, "well", None),
        (False, "<think>hm</think>well", None),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(thinker, script, enable_thinking, said, reasoning):
    script(thinker.tokenizer.encode(said))
    message = thinker.generate(QUESTION, regex="[0-9]{3}", enable_thinking=enable_thinking, temperature=0).message
    assert message.get("reasoning_content") == reasoning
    assert re.fullmatch("[0-9]{3}", message["content"])


def test_a_reply_cannot_end_while_it_thinks(thinker):
    reply = thinker.generate(QUESTION, regex="a", enable_thinking=True, logit_bias={258: 1e4}, max_tokens=5)
    assert (reply.finish_reason, len(reply.token_ids)) == ("length", 5)


def test_the_checkpoints_stop_strings_and_least_length_give_way(small):
    own = replace(small, _sampling={"stop": ["b"], "min_tokens": 9})
    assert own.generate("x", regex="abc").text == "abc"


def test_a_bias_is_added_for_its_own_reply_alone(small):
    logits = forward(SMALL, tensor_values(SMALL), [7])[0]
    best, second, third = np.argsort(-logits)[:3].tolist()
    gap = logits[best] - logits[third]
    biases = [{best: -np.inf}, None, {third: 1.01 * gap}, {third: 0.99 * gap}, {}]
    replies = small.generate_batch(
        [[7]] * 5, each=[{"logit_bias": b} for b in biases], batch_size=2, temperature=0, max_tokens=1
    )
    assert [reply.token_ids[0] for reply in replies] == [second, best, third, best, best]
    assert replies[2].logprobs[0] == pytest.approx(np.log(softmax(logits))[third], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, r'not supported: Unimplemented keys: \["uniqueItems"\]$'),
        ({"schema": {"type": "string", "format": "colour"}}, "Unknown format: colour"),
        ({"schema": {"oneOf": [{"type": "string"}, {"minLength": 2}]}}, "oneOf"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"const": "x" * (1 << 20)}}, "over the limit"),
        ({"schema": "{"}, "cannot be read as JSON"),
        ({"schema": [1]}, "a dict or a pydantic class"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a", "schema": {}}, "either"),
        ({"regex": "a", "min_tokens": 3}, "no min_tokens"),
        ({"logit_bias": {300: 1}}, "a token id"),
        ({"logit_bias": {3: np.nan}}, "token 3"),
    ],
)
def test_what_cannot_be_held_to_is_refused_by_name(small, settings, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        small.generate("x", **settings)

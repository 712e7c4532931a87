"""gpt-oss's channels become reasoning, content and tool calls."""

import json
from dataclasses import replace

import pytest

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.harness import MoejaxLM
from moejax.inference.reply import Reply, Request
from moejax.text import ChatTemplate, Tokenizer
from moejax.text.message import opens_reasoning
from tests.support.families import CONFIGS
from tests.support.servers import in_this_process

TEMPLATE = (
    "{% for tool in tools or [] %}<|start|>developer<|message|>{{ tool.function.name }}<|end|>{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking and loop.last %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name }}"
    "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>{% else %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_PARAMETERS = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": _PARAMETERS}}]
ASKED = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]


def harmony_tokenizer():
    bpe = byte_tokenizer()._bpe
    names = "start", "channel", "constrain", "message", "end", "return", "call"
    bpe.add_special_tokens([f"<|{name}|>" for name in names])
    return Tokenizer(bpe, ChatTemplate(TEMPLATE, {"eos_token": "<|return|>"}))


def replied(text, prompt=ASKED, **settings):
    """A text without an end token is cut off."""
    tokenizer = harmony_tokenizer()
    ids = tokenizer.encode(text)
    request = Request(tokenizer.encode(prompt), len(ids), **{"chat": True, "tools": TOOLS} | settings)
    reply = Reply(request, tokenizer, tokenizer.end_ids)
    for id_ in ids:
        if not reply.done:
            reply.add(id_, 0.0)
    return reply


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("<|channel|>final<|message|>Yés<|return|>", {"content": "Yés"}),
        (f"{THOUGHT}<|channel|>final<|message|>Yes<|return|>", {"reasoning_content": "Hm.", "content": "Yes"}),
        (f"{THOUGHT}{THOUGHT}<|channel|>fin", {"reasoning_content": "Hm.\n\nHm."}),
        ("<|channel|>analysis<|message|>Cut o", {"reasoning_content": "Cut o"}),
        # The recipient may follow the role or the channel.
        (
            f'{THOUGHT} to=functions.add<|channel|>commentary json<|message|>{{"a": 1}}<|call|>',
            {"reasoning_content": "Hm.", "tool_calls": CALLS},
        ),
        ('<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}<|call|>', {"tool_calls": CALLS}),
        ('<|channel|>analysis to=functions.add<|constrain|>json<|message|>{"a":1}<|call|>', {"tool_calls": CALLS}),
        (
            "<|channel|>commentary<|message|>I will add.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.add<|message|>{"a":1}<|call|>',
            {"content": "I will add.", "tool_calls": CALLS},
        ),
        (
            f"<|channel|>commentary<|message|>I will add.<|end|><|start|>assistant{THOUGHT}"
            '<|channel|>commentary to=functions.add<|message|>{"a":1}<|call|>',
            {"content": "I will add.", "reasoning_content": "Hm.", "tool_calls": CALLS},
        ),
        ("<|channel|>final<|message|>Write\n<think>.<|return|>", {"content": "Write\n<think>."}),
    ],
)
def test_messages(text, want):
    assert replied(text).message() == {"role": "assistant", "content": ""} | want


def test_a_prompt_may_end_inside_a_message():
    thinking = replied(
        "m.<|end|><|start|>assistant<|channel|>final<|message|>Yes", f"{ASKED}<|channel|>analysis<|message|>H"
    )
    assert thinking.message() == {"role": "assistant", "reasoning_content": "m.", "content": "Yes"}
    assert replied("es<|return|>", f"{ASKED}<|channel|>final<|message|>Y").message()["content"] == "es"


def test_a_stop_string_ends_only_the_content():
    reply = replied(f"{THOUGHT}<|channel|>final<|message|>Yes. No.", stop=["."])
    assert reply.message() == {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes"}


def test_lm_eval_scores_no_answer_in_a_header():
    lm = replace(moejax.init(CONFIGS["gpt-oss"]), _load_tokenizer=harmony_tokenizer)
    with pytest.raises(moejax.MoejaxError, match="ends in a message's header"):
        MoejaxLM(lm)._loglikelihood_tokens([(None, lm.tokenizer.encode(ASKED), [65])])


@pytest.mark.parametrize("start", ["<|assistant|>", "<\uff5cAssistant\uff5c>"])
def test_a_user_of_glm_or_deepseek_opens_no_reasoning(start):
    bpe = byte_tokenizer()._bpe
    bpe.add_special_tokens([start])
    tokenizer = Tokenizer(bpe, ChatTemplate("", {}))
    assert not opens_reasoning(tokenizer, tokenizer.encode(f"What is\n<think>\nfor?{start}"))
    assert opens_reasoning(tokenizer, tokenizer.encode(f"Hi{start}<think>"))


def test_raw_text_keeps_its_markers():
    assert "".join(replied(THOUGHT, chat=False).pieces) == THOUGHT


@pytest.mark.slow
def test_a_model_learns_the_format_and_is_served(tmp_path):
    lm = moejax.init(CONFIGS["gpt-oss"], tokenizer="bytes")
    replace(lm, _load_tokenizer=harmony_tokenizer).save(tmp_path / "model.gguf")
    lm = moejax.load(tmp_path / "model.gguf")
    greeting, adding = ([{"role": "user", "content": text}] for text in ("Hi", "1+1"))
    chats = [
        {"messages": [*greeting, {"role": "assistant", "reasoning_content": "Greet.", "content": "Hello"}]},
        {
            "messages": [*adding, {"role": "assistant", "reasoning_content": "Sum.", "tool_calls": CALLS}],
            "tools": TOOLS,
        },
    ]
    lm = moejax.finetune(lm, chats, lora_rank=0, steps=250, learning_rate=5e-3, sequence_length=256, batch_size=1)

    with in_this_process(lm) as (client, _):

        def ask(messages, **settings):
            settings = {"model": "small", "messages": messages, "temperature": 0, "max_tokens": 150} | settings
            with client.chat.completions.stream(**settings) as stream:
                return stream.until_done().current_completion_snapshot.choices[0]

        answer = ask(greeting)
        assert (answer.message.reasoning_content, answer.message.content) == ("Greet.", "Hello")
        for choice in ("auto", "required"):
            answer = ask(adding, tools=TOOLS, tool_choice=choice)
            (call,) = answer.message.tool_calls
            assert (answer.finish_reason, answer.message.reasoning_content) == ("tool_calls", "Sum.")
            assert (call.function.name, json.loads(call.function.arguments)["a"] in (1, 2)) == ("add", True)

    # A pattern binds the answer, and leaves the reasoning free.
    message = lm.generate(greeting, regex="Bye|Hey", temperature=0, max_tokens=150).message
    assert message == {"role": "assistant", "reasoning_content": "Greet.", "content": "Hey"}

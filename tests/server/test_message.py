import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax.server.message import MessageParser

TYPES = {"n": {"type": "integer"}, "s": {"type": "string"}, "b": {"type": "boolean"}, "o": {"type": "object"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "é"}}\n</tool_call>'
CODER = (
    "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n<parameter=s>\n7\n 8\n</parameter>\n"
    '<parameter=b>\nTrue\n</parameter>\n<parameter=o>\n{"a": [1]}\n</parameter>\n</function>\n</tool_call>'
)


def parsed(pieces, tools=TOOLS, thinking=False):
    parser = MessageParser(tools, thinking)
    parts = [part for piece in pieces for part in parser.add(piece)] + list(parser.add("", last=True))
    texts = ("".join(part for field, part in parts if field == name) for name in ("reasoning_content", "content"))
    return *texts, [(call.name, json.loads(call.arguments)) for field, call in parts if field == "tool_calls"]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("\n\nplain\n", ("", "\n\nplain\n", [])),
        ("<think>\nhm\n\nso\n</think>\n\nyes", ("hm\n\nso", "yes", [])),
        ("<think>\ncut off </thi", ("cut off </thi", "", [])),
        ("a <think> in passing", ("", "a <think> in passing", [])),
        (f"<think>\n{CALL}\n</think>\n\nNo.", (CALL, "No.", [])),
        (f"Wait.\n{CALL}\n{CALL}", ("", "Wait.", [("f", {"s": "é"})] * 2)),
        (CODER, ("", "", [("f", {"n": 7, "s": "7\n 8", "b": True, "o": {"a": [1]}})])),
        *((text, ("", text, [])) for text in ("a\n<tool_call>\n{oops}\n</tool_call>\nb", CALL[:-3], "<tool_call>7")),
    ],
)
def test_replies_as_qwen_writes_them(text, want):
    assert parsed([text]) == parsed(text) == want


def test_the_prompt_may_open_the_reasoning():
    assert parsed("hm\n</think>\n\nyes", thinking=True) == ("hm", "yes", [])


def test_without_tools_a_call_is_text():
    assert parsed(CALL, tools=[]) == ("", CALL, [])


@given(st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", "<", "a"])))
def test_cuts_change_nothing(pieces):
    assert parsed(pieces) == parsed("".join(pieces)) == parsed(["".join(pieces)])

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.text import ChatTemplate
from moejax.text.message import MessageParser, opens_reasoning

TYPES = {"n": {"type": "integer"}, "s": {"type": "string"}, "b": {"type": "boolean"}, "o": {"type": "object"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "é"}}\n</tool_call>'
CODER = (
    "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n<parameter=s>\n7\n 8\n</parameter>\n"
    '<parameter=b>\nTrue\n</parameter>\n<parameter=o>\n{"a": [1]}\n</parameter>\n</function>\n</tool_call>'
)


def parsed(pieces, tools=TOOLS, thinking=False, cut_off=True):
    parser = MessageParser(tools, thinking)
    parts = [part for piece in pieces for part in parser.add(piece)] + list(parser.add("", last=True, cut_off=cut_off))
    texts = ("".join(part for field, part in parts if field == name) for name in ("reasoning_content", "content"))
    return *texts, [(call.name, json.loads(call.arguments)) for field, call in parts if field == "tool_calls"]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("\n\nplain\n", ("", "\n\nplain\n", [])),
        ("<think>\nhm\n\nso\n</think>\n\nyes", ("hm\n\nso", "yes", [])),
        (" \n\t<think>\nhm</think>yes", ("hm", "yes", [])),
        (" \n <thin", ("", " \n <thin", [])),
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


def test_calls_as_glm_writes_them():
    pairs = "<arg_key>n</arg_key><arg_value>7</arg_value>\n<arg_key>s</arg_key>\n<arg_value>7 < 8</arg_value>"
    text = f"Wait.<tool_call>f{pairs}</tool_call><tool_call>f</tool_call>"
    assert parsed([text]) == parsed(text) == ("", "Wait.", [("f", {"n": 7, "s": "7 < 8"}), ("f", {})])
    assert parsed([unknown := f"<tool_call>g{pairs}</tool_call>"]) == ("", unknown, [])


def test_the_prompt_may_open_the_reasoning():
    for again in ("", "<think>\n"):
        assert parsed(f"{again}hm\n</think>\n\nyes", thinking=True) == ("hm", "yes", [])


ASKED = "<|im_start|>user\nBegin with\n<think>\n<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompt", "want"),
    [
        (ASKED, False),
        (ASKED + "<think>Okay,", True),
        (ASKED + "<think>\nHm.\nNote: ", True),
        (ASKED + "<think>\n\n</think>\n\n", False),
        ("Q: x\nA: <think>\nLet me see. ", True),
        ("Reason inside <think> tags. What is", False),
        ("Use this format:\n<think>\nthen answer.\n\nQ: x\nA:", False),
    ],
)
def test_which_prompts_open_reasoning(prompt, want):
    tokenizer = byte_tokenizer()
    assert opens_reasoning(tokenizer, tokenizer.encode(prompt)) == want


BARE, JSON = "<function=f>\n<parameter=s>\né\n</parameter>\n</function>", '{"name": "f", "arguments": {"s": "é"}}'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<think>\nHm.\n\n{CALL}", "Hm.", "", 1),
        (f"<think>\nHm.\n{BARE}\n</tool_call>\n{CALL}\nDone.", "Hm.", "Done.", 2),
        (f"<think>\nUse <tool_call>.\n{CALL}", "Use <tool_call>.", "", 1),
        (f"<think>\n{CALL}\nNo.\n</think>\n\nYes.", f"{CALL}\nNo.", "Yes.", 0),
        ("<think>\nHm.\n<tool_call>\n{oops}\n</tool_call>", "Hm.\n<tool_call>\n{oops}\n</tool_call>", "", 0),
        (f"Look.\n\n{BARE}\n</tool_call>", "", "Look.", 1),
        (f"Look.\n{JSON}\n</tool_call>", "", "Look.", 1),
        (BARE, "", "", 1),
        (f"<tool_call>\n{JSON}\n", "", "", 1),
        (f"<tool_call>\n{BARE}\n{BARE}\n</tool_call>", "", "", 2),
        (f"<tool_call>\n{JSON}\n{CALL}", "", "", 2),
        (f"I write <tool_call> so:\n{CALL}", "", "I write <tool_call> so:", 1),
        (CALL.replace("arguments", "parameters"), "", "", 1),
        *(
            (text, "", text, 0)
            for text in (
                JSON,
                f"```\n{BARE}\n```",
                BARE.replace("=f>", "=unlisted>") + "\n</tool_call>",
                '<tool_call>\n{"name": "f", "s": "é"}\n</tool_call>',
            )
        ),
    ],
)
def test_a_finished_turn_with_tags_missing(text, reasoning, content, calls):
    want = reasoning, content, [("f", {"s": "é"})] * calls
    for pieces in [text, *([text[:at], text[at:]] for at in range(len(text)))]:
        assert parsed(pieces, cut_off=False) == want


def test_a_call_in_reasoning_that_is_cut_off_is_only_a_thought():
    assert parsed(f"Hm.\n{CALL}", thinking=True) == (f"Hm.\n{CALL}", "", [])


def test_json_may_quote_the_closing_tag():
    value = 'a "</tool_call>" b </tool_call>'
    assert parsed(f"{CALL.replace('é', json.dumps(value)[1:-1])}\n{CALL}")[2] == [
        ("f", {"s": value}),
        ("f", {"s": "é"}),
    ]


def test_without_tools_a_call_is_text():
    assert parsed(CALL, tools=[]) == ("", CALL, [])


@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, CODER, CODER[:40], "\n", "<", "a"])
        | st.sampled_from([BARE, JSON, " "])
    ),
    st.booleans(),
    st.booleans(),
)
def test_cuts_change_nothing(pieces, thinking, cut_off):
    whole, how = "".join(pieces), (TOOLS, thinking, cut_off)
    assert parsed(pieces, *how) == parsed(whole, *how) == parsed([whole], *how)


def tagged(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def taking(schemas):
    definitions = {"Count": {"type": "integer"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "string"}]}}
    return [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": schemas, "$defs": definitions}}}
    ]


@pytest.mark.parametrize(
    ("schema", "text", "want"),
    [
        *(({"type": "string"}, text, text) for text in ("7", "None", "true", '"a"', "[1]", "", "\n  a\n\n b \n")),
        *(({"type": "number"}, text, text) for text in ("NaN", "1e999", "seven")),
        ({"type": "number"}, "1e-07", 1e-7),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "true", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "number"]}, "7", 7),
        ({"type": ["string", "integer"]}, "True", "True"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "02134.5", "02134.5"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "2134", "2134"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "7", 7),
        ({"$ref": "#/$defs/Loop"}, "7", "7"),
        ({}, "7", 7),
        *((broken, "7", "7") for broken in (None, 3, {"type": 3}, {"anyOf": [3]}, {"$ref": "#/absent"})),
    ],
)
def test_the_schema_types_a_bare_value(schema, text, want):
    _, _, calls = parsed([tagged(f"<parameter=x>\n{text}\n</parameter>\n")], taking({"x": schema}))
    assert json.dumps(calls) == json.dumps([("f", {"x": want})])  # where True is not 1


@pytest.mark.parametrize(
    "text",
    [
        tagged("stray\n"),
        tagged("<parameter=s>\na\n<parameter=n>\n7\n</parameter>\n"),
        tagged("<parameter=s>\na\n</parameter>\nstray\n"),
        tagged("<parameter=>\na\n</parameter>\n"),
        CODER.replace("</function>", ""),
        CODER.replace("=f>", "=f"),
    ],
)
def test_malformed_tags_stay_text_and_spare_the_next_call(text):
    assert parsed(f"{text}\n{CALL}") == ("", text, [("f", {"s": "é"})])


def test_tags_cut_off_anywhere_stay_text():
    for end in range(len(CODER)):
        assert parsed(["a\n", CODER[:end]]) == ("", "a\n" + CODER[:end], [])


def test_the_last_parameter_need_not_be_closed():
    assert parsed(tagged("<parameter=s>\na \n")) == ("", "", [("f", {"s": "a "})])


@pytest.mark.parametrize("template", ["Qwen3-Coder.jinja", "Qwen3.5-4B.jinja"])
def test_what_a_template_writes_parses_back_at_any_cut(data_folder, template):
    values = {
        "string": [
            "007",
            "None",
            "",
            "\n\tif a < b:\r\n\n  é 🦙\n",
            "a </parameter> b",
            "</tool_call> and </tool_call>",
        ],
        "number": [-3, 2.5e-9],
        "boolean": [True, False],
        "null": [None],
        "array": [[], [1, "</tool_call>", None]],
        "object": [{"a": {"b": [True, "\n"]}}],
    }
    arguments = {f"{kind}-{at}": value for kind, some in values.items() for at, value in enumerate(some)}
    tools, calls = taking({key: {"type": key.split("-")[0]} for key in arguments}), [("f", arguments), ("f", {})]
    sent = [{"function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Wait.", "tool_calls": sent}]
    whole = ChatTemplate((data_folder / template).read_text()).render(chat, tools=tools)
    text = whole.rpartition("<|im_start|>assistant\n")[2].removesuffix("<|im_end|>\n")
    for pieces in [text, *([text[:at], text[at:]] for at in range(len(text)))]:
        assert json.dumps(parsed(pieces, tools)) == json.dumps(["", "Wait.", calls])


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        ("", "\n"),
        ("a", "\n"),
        ("", "<tool_call></tool_call>"),
        ("<tool_call>", "<"),
        ("<tool_call><function=f>", "<parameter="),
        ("<tool_call><function=f><parameter=s>", "</tool_call>"),
        ("<tool_call><function=f><parameter=s></parameter>", " "),
    ],
)
def test_a_model_stuck_repeating_itself(opening, repeated):
    pieces = [opening, *[repeated * (32 // len(repeated))] * 10_000, "?</function></tool_call>"]
    assert parsed(pieces) == parsed(["".join(pieces)])

"""Whatever a chat says reaches the prompt, or is refused by name."""

import json

import pytest

from moejax import MoejaxError
from moejax.checkpoints.hugging_face.vocabulary import tokenizer_as_files
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.text import ChatTemplate, template
from tests.support import peers
from tests.support.chats import CHATS, FULL_TEMPLATE, TOOL_CHAT

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "4"}
FUNCTION = {"name": "add", "arguments": {"a": 1}}
CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}
TOOLS = TOOL_CHAT["tools"]
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
QWEN_TEMPLATES = ["Qwen-Qwen3-0.6B.jinja", "Qwen3-Coder.jinja", "Qwen3.5-4B.jinja"]


def rendered(messages, source=FULL_TEMPLATE, **settings):
    tokenizer = byte_tokenizer()
    tokenizer._template = ChatTemplate(source)
    return tokenizer.apply_chat_template(messages, **{"add_generation_prompt": False} | settings)


CALLED = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
ECHOED = {"refusal": None, "annotations": [], "audio": None, "function_call": None, "tool_calls": None, "name": "Al"}


@pytest.mark.parametrize(
    ("message", "want"),
    [
        *((REPLY | {key: "Hm"}, "<think>Hm</think>4") for key in ("reasoning_content", "reasoning", "thinking")),
        (REPLY | {"reasoning": "Hm", "reasoning_content": "Hm", "thinking": ""}, "<think>Hm</think>4"),
        (REPLY | {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]}, "<think>Hm</think>4"),
        (REPLY | {"reasoning": "Hm", "reasoning_details": [{"summary": "So"}]}, "<think>Hm</think>4"),
        (REPLY | ECHOED, "4"),
        (REPLY | {"content": [{"type": "text", "text": "4", "image": None, "cache_control": {"type": "x"}}]}, "4"),
        (REPLY | {"content": None, "refusal": "No"}, "No"),
        (REPLY | {"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
        (CALLING, CALLED),
        (CALLING | {"tool_calls": json.dumps(CALLING["tool_calls"])}, CALLED),
        ({"role": "assistant", "function_call": FUNCTION | {"arguments": '{"a":1}'}}, CALLED),
    ],
)
def test_every_spelling_is_honoured(message, want):
    assert rendered([message]) == f"<|im_start|>assistant\n{want}<|im_end|>\n"


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS), [json.dumps(TOOLS[0])]])
def test_tools_may_be_json_text(tools):
    assert rendered([USER], tools=tools).partition("\n")[0] == json.dumps(TOOLS[0], ensure_ascii=False)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        *((REPLY | {"role": role}, f"the role '{role}'") for role in ("Assistant", "human", "gpt", "function", "")),
        ({"role": "user", "contents": "Hi"}, "'contents' is unknown; did you mean 'content'"),
        (REPLY | {"tool_call": CALLING["tool_calls"]}, "did you mean 'tool_calls'"),
        (USER | {"images": ["cat.png"]}, "'images' is unknown"),
        (REPLY | {"train": False}, "'train' is unknown"),
        (REPLY | {"reasoning": "a", "thinking": "b"}, "reasoning and thinking"),
        (REPLY | {"thinking": True}, "thinking must be text"),
        (USER | {"reasoning": "a"}, "only the assistant"),
        (REPLY | {"refusal": "No"}, "both content and a refusal"),
        (REPLY | {"content": [{"type": "reasoning", "text": "Hm"}]}, "parts of type"),
        (USER | {"content": [{"text": "See", "image": "cat.png"}]}, "'image' is unknown"),
        (CALLING | {"function_call": FUNCTION}, "both tool_calls and function_call"),
        (CALLING | {"tool_calls": FUNCTION}, "tool_calls must be a list"),
        (CALLING | {"tool_calls": [{"name": "add", "parameters": {"a": 1}}]}, "'parameters' is unknown"),
        (CALLING | {"tool_calls": [{"function": {"name": "add"}, "arguments": {"a": 1}}]}, "'arguments' is unknown"),
        (CALLING | {"tool_calls": [{"function": "add"}]}, "name of a function"),
    ],
)
def test_a_message_in_doubt_is_refused(message, complaint):
    with pytest.raises(MoejaxError, match=f"message 2: .*{complaint}"):
        rendered([USER, message])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tools": "add(a, b)"}, "tools must be a list"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [{"description": "Adds"}]}, "name of a function"),
        ({"template": "low"}, "must be a dict"),
        ({"template": {"tools": TOOLS}}, "give tools on its own"),
        ({"template": {"preserve_thinkng": True}}, "did you mean 'preserve_thinking'"),
        ({"template": {"enable_thinking": "false"}}, "true or false"),
        ({"template": {"enable_thinking": False}, "enable_thinking": True}, "given twice"),
    ],
)
def test_settings_in_doubt_are_refused(settings, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        rendered([USER], **settings)


def only(condition):
    return f"{{% for m in messages %}}{{% if {condition} %}}4 {{{{ m.content }}}}{{% endif %}}{{% endfor %}}"


NAMES_ONLY = "{% for m in messages %}{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "messages", "tools", "dropped"),
    [
        (PLAIN, [USER], TOOLS, "the tools"),
        (PLAIN, [USER, CALLING], None, "the tool_calls of message 2"),
        (NAMES_ONLY, [CALLING], None, "the arguments of a tool call in message 1"),
        (PLAIN, [USER, REPLY | {"reasoning": "Hm"}], None, "the reasoning of message 2"),
        (only("m.role != 'tool'"), [USER, {"role": "tool", "content": "4"}], None, r"the content of message 2 \(tool"),
        (only("loop.first"), [USER, {"role": "developer", "content": "Hi"}], None, r"the content of message 2 \(sys"),
    ],
)
def test_what_a_template_leaves_out_is_named(source, messages, tools, dropped):
    with pytest.raises(MoejaxError, match=f"leaves out {dropped}"):
        rendered(messages, source, tools=tools)


def test_earlier_reasoning_is_the_templates_to_drop_or_keep():
    chat = [USER, REPLY | {"reasoning": "Hm"}, USER]
    assert "Hm" not in rendered(chat)
    assert "<think>Hm</think>4" in rendered(chat, template={"preserve_thinking": True, "for_another_model": 1})


def test_a_template_may_have_roles_and_keys_of_its_own():
    source = (
        "{% for m in messages %}{% if m['role'] in ['notes'] %}{{ m.get('title') }}: {% endif %}"
        "{{ m.content }}{% endfor %}"
    )
    assert rendered([{"role": "notes", "title": "A", "content": "b"}], source) == "A: b"


@pytest.mark.parametrize(("given", "want"), [(None, ""), (True, "<think>"), (False, "<think></think>")])
def test_the_template_decides_on_thinking_unless_it_is_told(given, want):
    assert rendered([USER], add_generation_prompt=True, enable_thinking=given).endswith(f"assistant\n{want}")


def test_a_generation_block_is_its_body():
    source = (
        "{% for m in messages %}\n  {% generation %}\n{{ loop.index }}{{ m.content }}{%- endgeneration %};{% endfor %}"
    )
    assert rendered([USER, REPLY], source) == "1Hi;24;"


@pytest.mark.parametrize(("source", "want"), [(PLAIN, "2 + "), (PLAIN.replace("content", "content | trim"), "2 +")])
def test_the_last_message_may_be_left_open(source, want):
    chat = [USER, REPLY | {"content": "2 + "}]
    assert rendered(chat, source, continue_final_message=True) == f"user: Hi\nassistant: {want}"
    with pytest.raises(MoejaxError, match="cannot be continued"):
        rendered([USER, CALLING], continue_final_message=True)


def test_chats_of_one_shape_are_checked_once(monkeypatch):
    rendered([USER, REPLY])
    ask, asked = template._renderer.ask, []
    monkeypatch.setattr(template._renderer, "ask", lambda request: asked.append(request) or ask(request))
    rendered([USER | {"content": "Another"}, REPLY | {"content": "5"}])
    assert len(asked) == 1


@pytest.mark.peers
def test_qwens_templates_render_as_in_transformers(data_folder, tmp_path):
    text, settings = tokenizer_as_files(byte_tokenizer())
    (tmp_path / "tokenizer.json").write_text(text)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    opened = {"messages": [USER, REPLY | {"content": "2 + "}], "continue_final_message": True}
    recalled = {"messages": [USER, REPLY | {"reasoning_content": "Hm"}, USER], "add_generation_prompt": True}
    sources = [(data_folder / name).read_text() for name in QWEN_TEMPLATES]
    cases = [(source, chat) for source in sources for chat in [*CHATS, TOOL_CHAT, opened, recalled]]
    chats = [chat | {"chat_template": source} for source, chat in cases]
    want = peers.transformers("tokenize", folder=tmp_path, texts=[], chats=chats)["prompts"]
    assert [rendered(source=source, **chat) for source, chat in cases] == want


def test_documents_need_a_place():
    given = {"template": {"documents": [{"text": "Oslo"}]}}
    assert rendered([USER], "{{ documents[0].text }}" + PLAIN, **given) == "Oslouser: Hi\n"
    with pytest.raises(MoejaxError, match="no place for documents"):
        rendered([USER], PLAIN, **given)


@pytest.mark.parametrize("off", [{"enable_thinking": False}, {"template": {"reasoning_effort": "none"}}])
def test_thinking_is_turned_off_or_that_is_refused(off):
    assert rendered([USER], add_generation_prompt=True, **off).endswith("<think></think>")
    assert rendered([USER], PLAIN, add_generation_prompt=True, **off) == "user: Hi\n"
    with pytest.raises(MoejaxError, match="always opens reasoning"):
        rendered([USER], PLAIN + "<think>\n", add_generation_prompt=True, **off)


@pytest.mark.parametrize("messages", [5, [], iter([]), "Hi"])
def test_a_chat_that_is_no_list_of_messages_is_refused(messages):
    with pytest.raises(MoejaxError, match="a chat is a list of at least one message"):
        ChatTemplate("{{ messages }}").render(messages, continue_final_message=True)

"""Every shape of conversation that the interface accepts."""

_USER = {"role": "user", "content": "Héllo 🦙, what's 12345 + 1?"}
_TOOL = {"type": "function", "function": {"name": "add", "description": "Adds <é>", "parameters": {"type": "object"}}}
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 12345, "a": 1}}}
_THOUGHT = {"role": "assistant", "content": "<think>\nCarry none.\n</think>\n\n12346"}
_USING_A_TOOL = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "12346"},
]

CHATS = [
    {"add_generation_prompt": True} | chat
    for chat in [
        {"messages": [_USER]},
        {"messages": [_USER], "enable_thinking": False},
        {"messages": [{"role": "system", "content": "Be brief."}, _USER, _THOUGHT, _USER]},
        {"messages": [_USER, _THOUGHT], "add_generation_prompt": False},
    ]
]
TOOL_CHAT = {"messages": _USING_A_TOOL, "tools": [_TOOL], "add_generation_prompt": True}  # not for every template
# It has a place for all that a chat can hold.
FULL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and (loop.last or preserve_thinking) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
    "{% if reasoning_effort is defined %}[{{ reasoning_effort }}]{% endif %}{% endif %}"
)
THAI = "ที่นี่"  # its combining marks tell Qwen3.5's splitting from Qwen3's
TEXTS = ["", " ½ cafe\u0301\r\n\n  x\t", "1234567 I'M they'll", "<think>日本語</think><|im_end|><|end_of_text|>"]


def assert_same_as_transformers(tokenizer, want, texts):
    prompts = [tokenizer.apply_chat_template(**chat) for chat in CHATS]
    assert prompts == want["prompts"]
    assert [tokenizer.encode(text) for text in texts + prompts] == want["ids"][-len(texts + prompts) :]


def turn(role, content):
    return {"role": role, "content": content}

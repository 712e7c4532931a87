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
        {"messages": _USING_A_TOOL, "tools": [_TOOL]},
    ]
]
THAI = "ที่นี่"  # its combining marks tell Qwen3.5's splitting from Qwen3's
TEXTS = ["", " ½ cafe\u0301\r\n\n  x\t", "1234567 I'M they'll", "<think>日本語</think><|im_end|><|end_of_text|>"]


def assert_same_as_transformers(tokenizer, want, texts):
    prompts = [tokenizer.apply_chat_template(**chat) for chat in CHATS]
    assert prompts == want["prompts"]
    assert [tokenizer.encode(text) for text in texts + prompts] == want["ids"][-len(texts + prompts) :]
    null_content = [message | {"content": message["content"] or None} for message in _USING_A_TOOL]
    assert tokenizer.apply_chat_template(null_content, [_TOOL]) == prompts[-1]

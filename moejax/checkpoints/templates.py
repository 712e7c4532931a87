"""A checkpoint may have several chat templates, by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moejax.text import ChatTemplate

DEFAULT, _FOR_TOOLS = "default", "tool_use"


@dataclass(frozen=True)
class _NamedTemplates(ChatTemplate):
    by_name: Mapping[str, str] = field(default_factory=dict)


def _as_branch(source: str) -> str:
    """Jinja drops a template's last newline, and the white space that touches a tag. So none is left to touch one."""
    return "\n" + source.removesuffix("\n").removesuffix("\r") + '{{ "" }}'


def chat_template(by_name: Mapping[str, str], special_tokens: Mapping[str, str]) -> ChatTemplate:
    """As in transformers and llama.cpp, `tool_use` renders a chat that has tools, and `default` any other."""
    source = by_name.get(DEFAULT)
    if _FOR_TOOLS in by_name:
        otherwise = source or "{{ raise_exception('it has a template only for chats with tools') }}"
        source = (
            f"{{% if tools is defined and tools is not none %}}{_as_branch(by_name[_FOR_TOOLS])}"
            f"{{% else %}}{_as_branch(otherwise)}{{% endif %}}"
        )
    if by_name.keys() <= {DEFAULT}:
        return ChatTemplate(source, special_tokens)
    return _NamedTemplates(source, special_tokens, by_name=by_name)


def templates_by_name(template: ChatTemplate) -> dict[str, str]:
    """The inverse, for saving."""
    if isinstance(template, _NamedTemplates):
        return dict(template.by_name)
    return {DEFAULT: template.source} if template.source else {}

"""Byte-level BPE, as every built-in family uses."""

import codecs
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from moejax.errors import MoejaxError, require_kind
from moejax.text.chat import Message, Tool
from moejax.text.markers import END, HARMONY, HARMONY_STOPS
from moejax.text.template import ChatTemplate

# Checkpoints often name only one of the tokens that end a reply.
_ENDS_OF_TEXT, _END_OF_TURN = ("<|endoftext|>", "<|end_of_text|>"), "<|im_end|>"
# In GLM and DeepSeek, nothing else ends a user's turn.
_STARTS_OF_REPLY = ("<|assistant|>", "<\uff5cAssistant\uff5c>")
_ARGUMENTS_OF_THEIR_OWN = ("messages", "tools", "add_generation_prompt", "continue_final_message")

# Byte-level BPE writes a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """Turns text into token ids and back.

    Attributes:
        bos_id: The beginning token, if the checkpoint names one.
        eos_id: Its main end token.
        end_ids: All the tokens that end a reply.
    """

    def __init__(self, bpe: tokenizers.Tokenizer, template: ChatTemplate, unused_ids: Iterable[int] = ()) -> None:
        bpe.no_padding()
        bpe.no_truncation()
        self._bpe, self._template, self._unused = bpe, template, frozenset(unused_ids)
        self._added = bpe.get_added_tokens_decoder()
        self._encoding = threading.Lock()
        bos, eos = (template.special_tokens.get(key, "") for key in ("bos_token", "eos_token"))
        self.bos_id, self.eos_id = bpe.token_to_id(bos), bpe.token_to_id(eos)
        ends = [id_ for name in (*_ENDS_OF_TEXT, eos, _END_OF_TURN) if (id_ := self._added_id(name)) is not None]
        harmony = {name: id_ for name in (*HARMONY, *HARMONY_STOPS) if (id_ := self._added_id(name)) is not None}
        self._harmony = harmony if len(harmony) == len(HARMONY + HARMONY_STOPS) else {}  # ids, by their names
        self.end_ids = frozenset([*ends, *(id_ for name, id_ in self._harmony.items() if name in HARMONY_STOPS)])
        self._turn_ends = self.end_ids | {id_ for name, id_ in self._harmony.items() if name == END}
        self._turn_ends |= {id_ for name in _STARTS_OF_REPLY if (id_ := self._added_id(name)) is not None}
        self._end_of_text = ends[:1]  # parts documents

    @property
    def size(self) -> int:
        """The number of tokens."""
        return self._bpe.get_vocab_size()

    def _added_id(self, token: str) -> int | None:
        return next((id_ for id_, added in self._added.items() if added.content == token), None)

    def _serialise(self) -> tuple[str, dict[str, Any]]:
        """Returns the text of a tokenizer.json, and plain data for what that file leaves out."""
        template = {"chat_template": self._template.source, "special_tokens": dict(self._template.special_tokens)}
        return self._bpe.to_str(), template | {"unused_ids": sorted(self._unused)}

    def encode(self, text: str, *, add_bos: bool = True, parse_special: bool = True) -> list[int]:
        """Returns a text's ids.

        A beginning token is added only if the checkpoint asks for one. Without `parse_special`, control tokens are
        plain text.
        """
        require_kind("the text", text, str, "a str")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MoejaxError(f"the text is not valid Unicode at character {error.start}") from None
        with self._encoding:
            self._bpe.encode_special_tokens = not parse_special
            return self._bpe.encode(text, add_special_tokens=add_bos).ids

    def token_bytes(self, token_id: int, *, skip_special: bool = False) -> bytes:
        """Returns one token's bytes. Ids that only pad the vocabulary have none."""
        if added := self._added.get(token_id):
            return b"" if added.special and skip_special else added.content.encode()
        if token_id < 0:
            raise MoejaxError(f"token ids cannot be negative, as {token_id} is")
        if token_id >= 2**32:
            raise MoejaxError(f"{token_id} is too large to be a token id")
        piece = "" if token_id in self._unused else self._bpe.id_to_token(token_id) or ""
        return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in piece)

    def decode(self, ids: Iterable[int] | int, *, skip_special: bool = False) -> str:
        """Returns the text of some ids."""
        given: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        listed = list(given) if isinstance(given, Iterable) else [given]
        if not all(hasattr(id_, "__index__") for id_ in listed):
            raise MoejaxError(f"decode takes one sequence of token ids, not {ids!r:.60}")
        pieces = (self.token_bytes(int(id_), skip_special=skip_special) for id_ in listed)
        return b"".join(pieces).decode(errors="replace")

    def _texts(self, ids: Iterable[int]) -> list[str]:
        """Each token's text. A character that spans several tokens belongs to the last, so the pieces join up."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [decoder.decode(self.token_bytes(id_)) for id_ in ids]

    def _text_alone(self, token_id: int) -> str:
        """One token's text, with escapes for any bytes that are only part of a character."""
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | None = None,
        add_generation_prompt: bool = True,
        template: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """Returns a chat as text. The keywords are those of `LanguageModel.prepare`."""
        return self._template.render(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            **template_variables(template, enable_thinking=enable_thinking),
        )


def template_variables(template: Mapping[str, Any] | None, **named: Any) -> dict[str, Any]:
    """Merges the `named` variables that are not None into those of `template`, and checks the result."""
    variables = {} if template is None else template
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise MoejaxError(f"the template's variables must be a dict by name, not {template!r:.60}")
    variables = dict(variables)
    for name in _ARGUMENTS_OF_THEIR_OWN:
        if name in variables:
            raise MoejaxError(f"give {name} on its own, and not among the template's variables")
    for name, value in named.items():
        if value is not None and variables.setdefault(name, value) != value:
            raise MoejaxError(f"{name} is given twice, as {value!r:.60} and as {variables[name]!r:.60}")
    if variables.get("reasoning_effort") == "none":  # OpenAI's word, which templates do not know
        del variables["reasoning_effort"]
        return template_variables(variables, enable_thinking=False)
    if variables.get("enable_thinking") is None:
        variables.pop("enable_thinking", None)
    else:  # templates test for `is false`, which neither 0 nor "false" is
        require_kind("enable_thinking", variables["enable_thinking"], bool, "true or false")
    return variables

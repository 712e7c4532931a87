"""From a prompt and settings, as users give them, to a request that the engine can trust."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from moejax.errors import ContextError, MoejaxError, require_integer, require_one_of
from moejax.inference.reading import require_room_for_trace
from moejax.inference.reply import Request, stop_strings
from moejax.inference.runner import Runner
from moejax.inference.sampling import Sampling
from moejax.media.encoders import Encoders
from moejax.media.inputs import Inputs
from moejax.media.layout import Media, lay_out
from moejax.media.preparing import prepare_media, require_sizes
from moejax.model.inputs import as_array
from moejax.model.points import points_to_record
from moejax.text import Message, Tokenizer
from moejax.text.placeholders import media_parts

Chat = Sequence[Message] | Inputs
Prompt = str | Sequence[int] | Int[ArrayLike, " tokens"] | Chat
_MOST_CHARACTERS_PER_TOKEN = 64  # on average. Text past that is refused without the seconds of tokenizing it
_CHAT_SETTINGS = ("tools", "enable_thinking", "add_generation_prompt", "max_pixels", "fps")
_OWN_SETTINGS = ("max_tokens", "stop", "experts_per_token", "record")


def is_chat(given: Any) -> bool:
    return isinstance(given, Inputs) or (
        isinstance(given, Sequence) and not isinstance(given, str) and any(isinstance(item, Mapping) for item in given)
    )


@dataclass(frozen=True)
class Reader:
    """Of one model's prompts."""

    runner: Runner
    tokenizer: Callable[[], Tokenizer]
    encoders: Encoders

    def _encode(self, text: str, add_bos: bool = False) -> list[int]:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * (limit := self.runner.limit):
            raise ContextError(f"the prompt has {len(text):,} characters, too many for the context of {limit:,}")
        return self.tokenizer().encode(text, add_bos=add_bos)

    def inputs(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool = True,
        add_generation_prompt: bool | None = None,
        max_pixels: int | None = None,
        fps: float | None = None,
    ) -> Inputs:
        """Its patches are still bytes."""
        if isinstance(messages, Inputs) or not is_chat(messages):
            raise MoejaxError(
                f"a chat is a list of messages, each a dict with a role and content, not {messages!r:.60}"
            )
        require_sizes(max_pixels, fps)
        answered = isinstance(last := messages[-1], Mapping) and last.get("role") == "assistant"
        prompted = not answered if add_generation_prompt is None else add_generation_prompt

        def render(messages: Sequence[Message], tools: Any) -> str:
            return self.tokenizer().apply_chat_template(messages, tools, enable_thinking, prompted)

        if not media_parts(messages):
            return Inputs(np.array(self._encode(render(messages, tools)), np.int32))
        return prepare_media(self.encoders, messages, tools, render, self._encode, self.runner.limit, max_pixels, fps)

    def tokens(self, prompt: Any, **chat: Any) -> tuple[Any, Media | None]:
        """Ids that were given as such are left as they are."""
        if isinstance(prompt, str):
            return self._encode(prompt, add_bos=True), None
        if (listed := isinstance(prompt, list | tuple) and prompt) and is_chat(prompt[0]):
            raise MoejaxError("this takes one chat at a time; `generate_batch` and `expert_stats` take several")
        if isinstance(prompt, Mapping | os.PathLike) or (listed and isinstance(prompt[0], str)):
            raise MoejaxError(
                f"a prompt is a str, a list of token ids or a list of messages, not {prompt!r:.60}; "
                "`generate_batch` takes a list of those"
            )
        if not is_chat(prompt):
            return prompt, None
        inputs = prompt if isinstance(prompt, Inputs) else self.inputs(prompt, **chat)
        ids = as_array(inputs.input_ids, "input_ids")
        ids = self.runner.check_ids(ids[0] if ids.shape[:-1] == (1,) else ids, "the prompt")
        return ids, lay_out(self.encoders, inputs, ids, self.runner.model.config.hidden_size)


def make_request(
    reader: Reader,
    prompt: Prompt,
    /,
    *,
    max_tokens: int = 1024,
    stop: str | Sequence[str] | None = None,
    experts_per_token: int | None = None,
    record: str | Sequence[str] | None = None,
    **sampling: Any,
) -> Request:
    runner, chat = reader.runner, {name: sampling.pop(name) for name in _CHAT_SETTINGS if name in sampling}
    for name in sampling:
        require_one_of("the setting", name, [*_OWN_SETTINGS, *_CHAT_SETTINGS, *vars(Sampling())])
    settings, strings = Sampling(**sampling), stop_strings(stop)
    require_integer("max_tokens", max_tokens, 0, 2**31 - 1)
    if experts_per_token is not None:
        runner.model.config._check_experts_per_token(experts_per_token)  # one number, where routing takes a list too
        runner.model.routing.changed(runner.model.config, experts_per_token, None)
    if strings:
        reader.tokenizer()  # stop strings need one
    if isinstance(prompt, Inputs) and chat:
        raise MoejaxError(f"these inputs are prepared already; give {min(chat)} to `prepare`")
    ids, media = reader.tokens(prompt, **chat)
    checked = runner.check_ids(ids, "the prompt", spare=1).tolist()
    max_tokens = min(int(max_tokens), runner.limit - len(checked))
    if points := () if record is None else points_to_record(runner.model.config, record):
        if not max_tokens:
            raise MoejaxError("with max_tokens=0 nothing runs, so nothing can be recorded; use `trace`")
        require_room_for_trace(runner, len(checked) + max_tokens, points)
    return Request(checked, max_tokens, settings, strings, int(experts_per_token or 0), record=points, media=media)

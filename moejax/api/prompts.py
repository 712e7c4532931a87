"""From a prompt and settings, as users give them, to a request that the engine can trust."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from gguf import GGUFValue
from jaxtyping import ArrayLike, Int

from moejax.checkpoints.generation import unsupported_settings
from moejax.decoder.inputs import as_array
from moejax.errors import ContextError, MoejaxError, require_integer, require_kind, require_number, require_one_of
from moejax.inference.full_pass import require_room_for_trace
from moejax.inference.reply import Request, stop_strings
from moejax.inference.runner import Runner
from moejax.inference.sampling import Sampling
from moejax.media.encoders import Encoders
from moejax.media.layout import Inputs, Media, lay_out
from moejax.media.preparing import prepare_media, require_sizes
from moejax.nn.config import ModelConfig
from moejax.nn.points import Places, named_places, with_routing
from moejax.text import Message, Tokenizer
from moejax.text.chat import Tool, ends_with_reply, plain_tools
from moejax.text.grammar import Constraint, grammar_for
from moejax.text.markers import media_parts

Chat = Sequence[Message] | Inputs
Prompt = str | Sequence[int] | Int[ArrayLike, " tokens"] | Chat
Points = str | Sequence[str] | Mapping[str, int | Iterable[int] | None]  # perhaps each with its layers
_MOST_CHARACTERS_PER_TOKEN = 64  # on average. Text past that is refused without the seconds of tokenizing it
CHAT_SETTINGS = (
    "tools", "enable_thinking", "template", "add_generation_prompt", "continue_final_message", "max_pixels", "fps",
)  # fmt: skip
_OWN_SETTINGS = (
    "max_tokens",
    "min_tokens",
    "ignore_eos",
    "ignore_unsupported",
    "stop",
    "experts_per_token",
    "record",
    "schema",
    "regex",
    "logit_bias",
)
_MOST_TOKENS = 2**31 - 1
_BANNED = -1e30  # for a bias of -inf, so that a token can be drawn even if a grammar allows no other
_TOKENS_OF_RAW_TEXT = 1024  # by default. Text that is no chat has no turn to end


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
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the checkpoint's, for settings of `generate`
    metadata: Mapping[str, GGUFValue] = field(default_factory=dict)  # the checkpoint's, with its other settings
    tokens_of_raw_text: int = _TOKENS_OF_RAW_TEXT  # where a reply to it ends, if nothing says and it does not think

    def _encode(self, text: str, add_bos: bool = False) -> list[int]:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * (limit := self.runner.limit):
            raise ContextError(f"the prompt has {len(text):,} characters, too many for the context of {limit:,}")
        return self.tokenizer().encode(text, add_bos=add_bos)

    def inputs(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        enable_thinking: bool | None = None,
        template: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        max_pixels: int | None = None,
        fps: float | None = None,
    ) -> Inputs:
        """Its patches are still bytes."""
        if isinstance(messages, Inputs) or not is_chat(messages):
            raise MoejaxError(
                f"a chat is a list of messages, each a dict with a role and content, not {messages!r:.60}"
            )
        require_sizes(max_pixels, fps)
        if add_generation_prompt and continue_final_message:
            raise MoejaxError("add_generation_prompt starts a new message, so continue_final_message cannot go with it")
        prompted = not ends_with_reply(messages) if add_generation_prompt is None else add_generation_prompt

        def render(messages: Sequence[Message], tools: Any) -> str:
            apply = self.tokenizer().apply_chat_template
            return apply(messages, tools, enable_thinking, prompted, template, bool(continue_final_message))

        if not media_parts(messages):
            return Inputs(np.array(self._encode(render(messages, tools)), np.int32))
        return prepare_media(self.encoders, messages, tools, render, self._encode, self.runner.limit, max_pixels, fps)

    def tokens(self, prompt: Any, **chat: Any) -> tuple[Any, Media | None]:
        """Ids that were given as such are left as they are."""
        if isinstance(prompt, str):
            return self._encode(prompt, add_bos=True), None
        if (listed := isinstance(prompt, list | tuple) and prompt) and is_chat(prompt[0]):
            raise MoejaxError("this takes one chat at a time; `generate_batch` takes several")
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


def _prompt_for_reply(reader: Reader, prompt: Prompt, chat: dict[str, Any]) -> tuple[list[int], Media | None]:
    if isinstance(prompt, Inputs) and chat:
        raise MoejaxError(f"these inputs are prepared already; give {min(chat)} to `prepare`")
    if chat and not is_chat(prompt):
        raise MoejaxError(f"{min(chat)} needs a list of messages, and this prompt is raw text or token ids")
    if is_chat(prompt) and not isinstance(prompt, Inputs) and ends_with_reply(cast(Sequence[Message], prompt)):
        # After a closed turn and no generation prompt, a model would write the next turn's heading.
        chat = {"continue_final_message": "add_generation_prompt" not in chat} | chat
    ids, media = reader.tokens(prompt, **chat)
    return reader.runner.check_ids(ids, "the prompt", spare=1).tolist(), media


def _reply_lengths(
    defaults: Mapping[str, Any], prompt_tokens: int, least: int | None, most: int | None
) -> tuple[int, int | None]:
    """The checkpoint's fill in for those that the caller has not given, and give way to one that the caller has."""
    if most is not None:
        require_integer("max_tokens", most, 0, _MOST_TOKENS)
    if least is not None:
        require_integer("min_tokens", least, 0, _MOST_TOKENS if most is None else most)
    if most is None and "max_tokens" in defaults:
        most = max(defaults["max_tokens"], least or 0)
    elif most is None and (length := defaults.get("max_length")):
        most = max(length - prompt_tokens, least or 0)
        if most < 1:
            raise ContextError(f"the prompt fills the checkpoint's max_length of {length:,} tokens; give max_tokens")
    if least is None:
        least = defaults.get("min_tokens", max(defaults.get("min_length", 0) - prompt_tokens, 0))
    return int(least if most is None else min(least, most)), most


def _refuse_unsupported(reader: Reader, sampling: Sampling, given: Mapping[str, Any]) -> None:
    penalised = "repetition_penalty" not in given and sampling.repetition_penalty != 1
    if keys := unsupported_settings(reader.metadata, sampling.temperature == 0, penalised):
        raise MoejaxError(
            f"the checkpoint asks for generation with {', '.join(keys)}, which moejax cannot apply; "
            "to generate all the same, give ignore_unsupported=True, or take that out of the checkpoint's settings"
        )


def _places_in_generating(config: ModelConfig, record: Points) -> Places:
    places = named_places(config, record)
    if any(point == "attention" for point, _ in places):
        raise MoejaxError(
            "a reply cannot record 'attention', whose keys grow with each token; afterwards, call "
            "lm.trace(reply.prompt_ids + reply.token_ids, record=...)"
        )
    return with_routing(config, places)


def _constraint(schema: Any, regex: Any, tools: Any) -> Constraint | None:
    """A model that has tools may call them in place of answering. The server gives a whole `Constraint`."""
    if isinstance(schema, Constraint):
        return schema
    if schema is not None and regex is not None:
        raise MoejaxError("give either a schema or a regex")
    return None if schema is None and regex is None else Constraint(schema, regex, plain_tools(tools))


def _checked_biases(config: ModelConfig, logit_bias: Mapping[int, float]) -> list[tuple[int, float]]:
    require_kind("logit_bias", logit_bias, Mapping, "a dict from token ids to numbers")
    for id_, amount in logit_bias.items():
        require_integer("in logit_bias, a token id", id_, 0, config.vocabulary_size - 1)
        require_number(f"the logit_bias of token {id_}", amount, -math.inf, 1e6)
    return [(int(id_), max(float(amount), _BANNED)) for id_, amount in logit_bias.items()]


def make_request(
    reader: Reader,
    prompt: Prompt,
    /,
    *,
    max_tokens: int | None = None,
    min_tokens: int | None = None,
    ignore_eos: bool = False,
    ignore_unsupported: bool = False,
    stop: str | Sequence[str] | None = None,
    experts_per_token: int | None = None,
    record: Points | None = None,
    schema: Any = None,
    regex: str | None = None,
    logit_bias: Mapping[int, float] | None = None,
    **settings: Any,
) -> Request:
    """For each setting the caller wins, then the checkpoint, then moejax. None is as good as not given."""
    for name in settings:
        require_one_of("the setting", name, [*_OWN_SETTINGS, *CHAT_SETTINGS, *vars(Sampling())])
    given = {name: value for name, value in settings.items() if value is not None}
    runner, settings = reader.runner, {**reader.defaults, **given}
    if constraint := _constraint(schema, regex, given.get("tools")):
        if min_tokens or ignore_eos:
            raise MoejaxError(
                "a schema, regex or tool call says where a reply ends, so it takes no min_tokens or ignore_eos"
            )
        min_tokens, stop = 0, stop or []  # in place of the checkpoint's
    sampling = Sampling(**{name: settings[name] for name in vars(Sampling()) if name in settings})
    chat = {name: settings[name] for name in CHAT_SETTINGS if name in settings}
    require_kind("ignore_eos", ignore_eos, bool, "True or False")
    require_kind("ignore_unsupported", ignore_unsupported, bool, "True or False")
    if experts_per_token is not None:
        runner.model.config._check_experts_per_token(experts_per_token)  # one number, where routing takes a list too
        runner.model.routing.changed(runner.model.config, experts_per_token, None)
    if strings := stop_strings(settings.get("stop") if stop is None else stop):
        reader.tokenizer()  # stop strings need one
    ids, media = _prompt_for_reply(reader, prompt, chat)
    min_tokens, max_tokens = _reply_lengths(reader.defaults, len(ids), min_tokens, max_tokens)
    if max_tokens != 0 and not ignore_unsupported:
        _refuse_unsupported(reader, sampling, given)
    request = Request(
        ids,
        min(_MOST_TOKENS if max_tokens is None else int(max_tokens), runner.limit - len(ids)),
        sampling,
        strings,
        int(experts_per_token or 0),
        record=() if record is None else _places_in_generating(runner.model.config, record),
        media=media,
        chat=is_chat(prompt),
        tools=plain_tools(chat.get("tools")),
        min_tokens=min_tokens,
        ignore_eos=ignore_eos,
        grammar=grammar_for(constraint, reader.tokenizer(), ids, is_chat(prompt)) if constraint else None,
        logit_bias=() if logit_bias is None else _checked_biases(runner.model.config, logit_bias),
    )
    if max_tokens is None and not request.chat:
        usual = _TOKENS_OF_RAW_TEXT if constraint else reader.tokens_of_raw_text
        request = replace(request, tokens_unless_thinking=max(usual, request.min_tokens))
    if request.record:
        if not request.max_tokens:
            raise MoejaxError("with max_tokens=0 nothing runs, so nothing can be recorded; use `trace`")
        expected = request.tokens_to_reserve if max_tokens is None else len(ids) + request.max_tokens
        require_room_for_trace(runner, (1, expected), request.record)
    return request


def settings_for_each(
    prompts: Sequence[Prompt], each: Sequence[Mapping[str, Any]] | None, shared: Mapping[str, Any]
) -> list[tuple[Prompt, dict[str, Any]]]:
    """Of a batch. If any prompt is a chat, the shared settings for the template are meant for the chats alone."""
    if isinstance(prompts, str | Inputs):
        raise MoejaxError("generate_batch takes a list of prompts, not one string or one `Inputs`")
    prompts = list(prompts)
    each = [{}] * len(prompts) if each is None else list(each)
    if len(each) != len(prompts) or not all(isinstance(own, Mapping) for own in each):
        raise MoejaxError(f"each must be a list of {len(prompts)} dicts of settings, one for every prompt")
    for_text = shared
    if any(map(is_chat, prompts)):
        for_text = {name: value for name, value in shared.items() if name not in CHAT_SETTINGS}
    pairs = zip(prompts, each, strict=True)
    return [(prompt, {**(shared if is_chat(prompt) else for_text), **own}) for prompt, own in pairs]

"""What clients may send: the bodies, their media and tools, and what is turned away."""

import base64
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from moejax.errors import ContextError, MoejaxError, require_known
from moejax.inference.reply import MOST_ALTERNATIVES
from moejax.inference.sampling import Sampling
from moejax.server.service import QueueFull
from moejax.text.chat import Message, Tool, function_of, plain_messages, require_known_keys
from moejax.text.grammar import Constraint
from moejax.text.markers import CALL, END_CALL, is_media
from moejax.text.tokenizer import template_variables

# The bodies that clients send. A field that would change the answer, and is not supported, is refused.

MOST_CHOICES = 128  # prompts times n
Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class _JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # a reply follows its schema either way
    given: Annotated[dict[str, Any], Field(alias="schema")] = {}


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    beside: Annotated[dict[str, Any] | None, Field(alias="schema")] = None  # where llama.cpp's clients put it

    def wanted(self) -> dict[str, Any] | None:
        """The schema that the reply must follow, if any."""
        own = self.json_schema.given if self.json_schema else None
        schemas = [each for each in (own, self.beside) if each is not None]
        if len(schemas) not in {"text": [0], "json_object": [0, 1], "json_schema": [1]}[self.type]:
            raise MoejaxError("response_format: a schema goes in json_schema.schema, with the type json_schema")
        return next(iter(schemas), {"type": "object"} if self.type == "json_object" else None)


class Body(_Strict):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    experts_per_token: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    ignore_unsupported: bool = False
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None
    return_token_ids: bool = False
    user: str = ""

    def constraint(self) -> Constraint | None:
        if (schema := self.response_format.wanted()) is not None and self.regex is not None:
            raise MoejaxError("give either a response_format or a regex")
        return None if schema is None and self.regex is None else Constraint(schema, self.regex)

    def settings(self) -> dict[str, Any]:
        """The settings as `generate` takes them, without the seed."""
        names = {"stop", "experts_per_token", "max_tokens", "min_tokens", "ignore_eos", "ignore_unsupported"}
        names |= vars(Sampling()).keys() - {"seed"}
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        given |= {"schema": self.constraint(), "logit_bias": {int(id_): bias for id_, bias in self.logit_bias.items()}}
        return given | {"top_k": 0} if self.top_k == -1 else given  # as vLLM and llama.cpp turn it off


class CompletionBody(Body):
    prompt: str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=MOST_CHOICES)]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class _Named(BaseModel):
    name: str


class _Function(BaseModel):
    function: _Named


def _as_sent(shape: type[BaseModel]) -> AfterValidator:
    """Validates a dict but keeps it whole and in the client's order, since a chat template writes it out."""
    return AfterValidator(lambda given: shape.model_validate(given) and given)


class _NamedChoice(_Function):
    type: Literal["function"] = "function"


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]  # which are checked as they are rendered
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Annotated[dict[str, Any], _as_sent(_Function)]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    metadata: dict[str, str] = {}
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    def constraint(self) -> Constraint | None:
        """Beside a format for the answer, a model that has tools may call them in its place."""
        answer, choice = super().constraint(), self.tool_choice
        if isinstance(choice, _NamedChoice):
            by_name = {function_of(tool)["name"]: tool for tool in self.tools}
            require_known("tool_choice: the function", choice.function.name, by_name)
            return Constraint(tools=[by_name[choice.function.name]], several_calls=False)
        if choice == "required":
            if not self.tools:
                raise MoejaxError("tool_choice is 'required', and there are no tools")
            answer = Constraint()
        return answer and replace(answer, tools=self.offered_tools, several_calls=self.parallel_tool_calls)

    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        template = template_variables(
            given, enable_thinking=self.enable_thinking, reasoning_effort=self.reasoning_effort
        )
        # In OpenAI's protocol a reply is a new message, even after one of the assistant's.
        prompted = not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        chat = {"add_generation_prompt": prompted, "continue_final_message": self.continue_final_message}
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().settings() | chat | limit | {"template": template}


# OpenAI's content parts as ours. A client's media are only ever bytes that it sent: never an address or a path.

# By a part's type: its kind, and the key of its data. vLLM and llama.cpp added those that OpenAI lacks.
_PARTS = {
    "image_url": ("image", "url"),
    "video_url": ("video", "url"),
    "audio_url": ("audio", "url"),
    "input_audio": ("audio", "data"),
    "input_video": ("video", "data"),
}
_HINTS = frozenset({"detail", "format", "uuid"})  # which clients add to any part; the data itself says more
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


def _inline(part: Any) -> Any:
    name = str(part.get("type")) if isinstance(part, dict) else ""
    has_text = name and any(isinstance(part.get(key), str) for key in ("text", "refusal"))
    if has_text and name not in _PARTS and not is_media(part):
        return part  # which is checked as it is rendered
    if name not in _PARTS:
        raise MoejaxError(f"a part has text, or its type is one of {', '.join(_PARTS)}; not {name or part!r:.60}")
    kind, key = _PARTS[name]
    given = part.get(name)
    require_known_keys(f"the {name} part's key", part, [name], _HINTS)
    if isinstance(given, dict):
        require_known_keys(f"{name}'s key", given, [key], _HINTS)
    text = given.get(key) if isinstance(given, dict) else given
    if not isinstance(text, str):
        raise MoejaxError(f"a part of type {name} needs {name}.{key}")
    if not (header := _DATA_URL.match(text)) and key == "url":
        raise MoejaxError(f"{name}.url must be inline, as data:TYPE;base64,DATA; the server fetches and opens nothing")
    encoded = text[header.end() :] if header else text
    try:
        return {"type": kind, kind: base64.b64decode("".join(encoded.split()), validate=True)}
    except ValueError:
        raise MoejaxError(f"{name}.{key} is not valid base64; the server takes inline data only") from None


def with_inline_media(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": list(map(_inline, content))} if isinstance(content, list) else message


# Tools for a model whose chat template has no place for them: they and their calls are written into the messages.

_HOW_TO_CALL = (
    "To call one, write " + CALL + '{"name": NAME, "arguments": {...}}' + END_CALL + " and wait for its result."
)


def _followed_by(message: Message, text: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": f"\n{text}"}]}
    return {**message, "content": f"{content}\n{text}" if content else text}


def _with_calls_as_text(message: Message) -> Message:
    written: Message = {key: value for key, value in message.items() if key != "tool_calls"}
    for function in map(function_of, message.get("tool_calls", ())):
        call = json.dumps({key: function[key] for key in ("name", "arguments")}, ensure_ascii=False)
        written = _followed_by(written, f"{CALL}\n{call}\n{END_CALL}")
    return written


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Writes the tools and their calls into the messages in Qwen3's form, which is how replies are parsed."""
    # A plain message has only the kind of an image or a sound, so content in parts is kept as it was sent.
    plain = [
        {**each, "content": given["content"]} if isinstance(each["content"], list) else each
        for each, given in zip(plain_messages(messages), messages, strict=True)
    ]
    system, *rest = plain if plain[0]["role"] == "system" else [{"role": "system", "content": ""}, *plain]
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
    instruction = f"You can call these functions:\n{listed}\n{_HOW_TO_CALL}"
    return [_followed_by(system, instruction), *map(_with_calls_as_text, rest)]


# What is turned away before it reaches the engine, and errors in OpenAI's shape.


class UnknownModel(MoejaxError):
    pass


LARGEST_BODY, LARGEST_BODY_WITH_MEDIA = 8 << 20, 64 << 20
_LOCAL_PAGES = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_KINDS = {
    UnknownModel: (404, "model_not_found"),
    QueueFull: (429, "queue_full"),
    ContextError: (400, "context_length_exceeded"),
    MoejaxError: (400, None),
    ClientDisconnect: (400, None),
}
Parsed = TypeVar("Parsed", bound=BaseModel)


def admitted_origins(api_key: str | None) -> str:
    """A pattern for the allowed origins. Any page that the user visits can post to loopback, but lacks the key."""
    return ".*" if api_key else _LOCAL_PAGES


def require_permission(request: Request, api_key: str | None) -> None:
    if api_key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
    if (origin := request.headers.get("origin")) and not re.fullmatch(admitted_origins(api_key), origin):
        raise HTTPException(403, "web pages from other hosts are served only if the server has an API key")


async def read_body(request: Request, shape: type[Parsed], largest: int = LARGEST_BODY) -> Parsed:
    data, announced = bytearray(), int(request.headers.get("content-length", 0))
    if announced <= largest:
        async for chunk in request.stream():
            data += chunk
            if len(data) > largest:
                break
    if max(announced, len(data)) > largest:
        raise HTTPException(413, f"the body is over the limit of {largest >> 20} MiB")
    try:
        given = from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise MoejaxError(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise MoejaxError("the body must be a JSON object")
    for name, value in given.items():
        if value is not None:
            require_known("the field", name, shape.model_fields)
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise MoejaxError(f"{'.'.join(map(str, fault['loc'])):.200}: {fault['msg']}") from None


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns the status and the body of the response to an error."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
    else:
        known = (row for kind, row in _KINDS.items() if isinstance(error, kind))
        (status, code), message = next(known, (500, None)), str(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}

"""The bodies that clients send. A field that would change the answer, and is not supported, is refused."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from moejax.inference.reply import MOST_ALTERNATIVES
from moejax.inference.sampling import Sampling
from moejax.text.tokenizer import template_variables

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


class Body(_Strict):
    model: str = ""  # there is only one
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
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    user: str = ""

    def settings(self) -> dict[str, Any]:
        """As `generate` takes them, but for the seed."""
        names = {"stop", "experts_per_token", "max_tokens", "min_tokens", "ignore_eos", "ignore_unsupported"}
        names |= vars(Sampling()).keys() - {"seed"}
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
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
    """Checked, but left whole and in the client's order, which a chat template writes into the prompt."""
    return AfterValidator(lambda given: shape.model_validate(given) and given)


class _TextFormat(_Strict):
    type: Literal["text"]


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]  # which are checked as they are rendered
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Annotated[dict[str, Any], _as_sent(_Function)]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    response_format: _TextFormat | None = None
    metadata: dict[str, str] = {}
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""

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

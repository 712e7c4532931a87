"""The bodies that clients send. A field that would change the answer, and is not supported, is refused."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from moejax.inference.reply import MOST_ALTERNATIVES
from moejax.inference.sampling import Sampling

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
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    user: str = ""

    def settings(self) -> dict[str, Any]:
        """As `generate` takes them, but for the seed."""
        names = {"stop", "experts_per_token", *vars(Sampling())} - {"seed"}
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class CompletionBody(Body):
    prompt: str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=MOST_CHOICES)]
    max_tokens: Count = 16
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


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[_Function] | None = None


def _as_sent(shape: type[BaseModel]) -> AfterValidator:
    """Checked, but left whole and in the client's order, which a chat template writes into the prompt."""
    return AfterValidator(lambda given: shape.model_validate(given) and given)


class _TemplateSettings(_Strict):
    enable_thinking: bool = True


class _TextFormat(_Strict):
    type: Literal["text"]


class ChatBody(Body):
    messages: Annotated[list[Annotated[dict[str, Any], _as_sent(_Message)]], Field(min_length=1)]
    max_tokens: Count = 2**31 - 1
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Annotated[dict[str, Any], _as_sent(_Function)]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool = True
    chat_template_kwargs: _TemplateSettings = _TemplateSettings()
    response_format: _TextFormat | None = None
    metadata: dict[str, str] = {}
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""

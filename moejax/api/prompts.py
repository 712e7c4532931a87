"""From a prompt and settings, as users give them, to a request that the engine can trust."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import ArrayLike, Int

from moejax.errors import ContextError, MoejaxError, require_integer, require_one_of
from moejax.inference.reading import require_room_for_trace
from moejax.inference.reply import Request, stop_strings
from moejax.inference.runner import Runner
from moejax.inference.sampling import Sampling
from moejax.model.points import points_to_record
from moejax.text import Message, Tokenizer

Prompt = str | Sequence[int] | Int[ArrayLike, " tokens"] | Sequence[Message]
_MOST_CHARACTERS_PER_TOKEN = 64  # on average. Text past that is refused without the seconds of tokenizing it
_OWN_SETTINGS = ("max_tokens", "stop", "enable_thinking", "tools", "experts_per_token", "record")


def _encode(runner: Runner, tokenizer: Tokenizer, text: str, add_bos: bool) -> list[int]:
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * runner.limit:
        raise ContextError(f"the prompt has {len(text):,} characters, too many for the context of {runner.limit:,}")
    return tokenizer.encode(text, add_bos=add_bos)


def make_request(
    runner: Runner,
    tokenizer: Callable[[], Tokenizer],
    prompt: Prompt,
    /,
    *,
    max_tokens: int = 1024,
    stop: str | Sequence[str] | None = None,
    enable_thinking: bool = True,
    tools: Sequence[Mapping[str, Any]] | None = None,
    experts_per_token: int | None = None,
    record: str | Sequence[str] | None = None,
    **sampling: Any,
) -> Request:
    for name in sampling:
        require_one_of("the setting", name, [*_OWN_SETTINGS, *vars(Sampling())])
    settings, strings, ids = Sampling(**sampling), stop_strings(stop), prompt
    require_integer("max_tokens", max_tokens, 0, 2**31 - 1)
    if experts_per_token is not None:
        require_integer("experts per token", experts_per_token, 1, 2**31 - 1)
        runner.model.routing.changed(runner.model.config, experts_per_token, None)
    if strings:
        tokenizer()  # stop strings need one
    if isinstance(prompt, str):
        ids = _encode(runner, tokenizer(), prompt, add_bos=True)
    elif isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt):
        text = tokenizer().apply_chat_template(prompt, tools, enable_thinking)  # type: ignore[arg-type]
        ids = _encode(runner, tokenizer(), text, add_bos=False)
    checked = runner.check_ids(ids, "the prompt", spare=1).tolist()
    max_tokens = min(max_tokens, runner.limit - len(checked))
    if points := () if record is None else points_to_record(runner.model.config, record):
        if not max_tokens:
            raise MoejaxError("with max_tokens=0 nothing runs, so nothing can be recorded; use `trace`")
        require_room_for_trace(runner, len(checked) + max_tokens, points)
    return Request(checked, max_tokens, settings, strings, experts_per_token or 0, record=points)

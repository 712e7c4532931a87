"""The commands that write text, or serve it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from moejax.cli.job import Hosts
from moejax.cli.options import Attachments, Draft, Json, Loading, Model, Reply, Sizes, Text, draft_for, print_json
from moejax.errors import MoejaxError, require_extra

if TYPE_CHECKING:
    from moejax import Completion
    from moejax.inference.generation import Generation

Which = Literal["30b", "235b"]


def _source(model: str | None, which: Which | None) -> str:
    if model is not None and which is None:
        return model
    if model is not None or which is None:
        raise MoejaxError("give either a MODEL or --which 30b or 235b; `granite` is a small model to start with")
    from moejax.checkpoints.selection import ALIASES

    return ALIASES[which]


def _system_turn(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _print_reply(generation: "Generation") -> "Completion":
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    done = generation.finish()
    drafts = (
        f"; {done.accepted_draft_tokens} of {done.draft_tokens} drafted tokens accepted" if done.draft_tokens else ""
    )
    print(
        f"[prefill: {len(done.prompt_ids)} tokens, {done.prefill_tokens_per_second:.1f} tokens/s; "
        f"decode: {len(done.token_ids)} tokens, {done.decode_tokens_per_second:.1f} tokens/s{drafts}"
        f"{'; cut off by --max-tokens, the context or memory' if done.finish_reason == 'length' else ''}]",
        file=sys.stderr,
    )
    return done


def generate(
    model: Model | None = None,
    /,
    *,
    prompt: Text,
    which: Which | None = None,
    raw: bool = False,
    system: Text | None = None,
    as_json: Json = False,
    attachments: Attachments = Attachments(),
    sizes: Sizes = Sizes(),
    reply: Reply = Reply(),
    draft: Draft = "auto",
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Answer one prompt.

    Args:
        prompt: A user's turn in a chat, unless --raw.
        which: Instead of MODEL, Qwen3-30B-A3B (19 GB) or 235B-A22B (142 GB) at Q4_K_M, from the hub.
        raw: Continue the prompt as it is, without the chat template.
        system: A system message.
    """
    parts, settings = attachments.parts(), reply.settings() | sizes.settings()
    if raw and (system is not None or parts):
        raise MoejaxError(f"--{parts[0]['type'] if parts else 'system'} needs the chat template, which --raw turns off")
    source = _source(model, which)
    settings["draft"] = draft_for(draft, loading)
    lm = loading.load(source)
    content = [*parts, {"type": "text", "text": prompt}]
    request: Any = prompt if raw else [*_system_turn(system), {"role": "user", "content": content}]
    if as_json:
        done = lm.generate(request, **settings)
        facts = {name: value for name, value in vars(done).items() if name not in ("prompt_ids", "trace")}
        print_json(facts | {"prompt_tokens": len(done.prompt_ids), "logprobs": done.logprobs.tolist()}, lm)
    else:
        _print_reply(lm.stream(request, **settings))


def chat(
    model: Model,
    /,
    *,
    system: Text | None = None,
    attachments: Attachments = Attachments(),
    sizes: Sizes = Sizes(),
    reply: Reply = Reply(),
    draft: Draft = "auto",
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Hold a conversation, a line for each turn. /clear forgets it; /exit or Ctrl-D ends it.

    Any image, video or sound goes with the first turn.

    Args:
        system: A system message.
    """
    import jax

    from moejax.parallel.job import from_first_process, read_on_first_process

    parts, settings = attachments.parts(), reply.settings() | sizes.settings()
    drafter, lm = draft_for(draft, loading), loading.load(model)
    session = lm._session(keep=True, draft=drafter)
    messages, interactive = _system_turn(system), bool(from_first_process(b"yes" if sys.stdin.isatty() else b""))
    while True:
        print("> " if interactive else "", end="", file=sys.stderr, flush=True)
        typed = read_on_first_process(lambda: sys.stdin.readline().encode(errors="surrogateescape"))
        line = typed.decode(errors="surrogateescape")
        if not line or (line := line.removeprefix("\ufeff").strip()) == "/exit":
            return
        if line == "/clear":
            messages = _system_turn(system)
        elif line:
            content = [*(parts if messages == _system_turn(system) else []), {"type": "text", "text": line}]
            asked = [*messages, {"role": "user", "content": content}]
            try:
                answer = _print_reply(session.stream(lm._request(session, asked, **settings)))
                messages = [*asked, answer.message or {}]
            except (MoejaxError, KeyboardInterrupt) as error:
                # An interruption reaches one process only, which would leave it out of step.
                if not interactive or (isinstance(error, KeyboardInterrupt) and jax.process_count() > 1):
                    raise
                print(f"\nmoejax: that turn was dropped: {str(error) or 'interrupted'}", file=sys.stderr)


# The server's command.


def _named_adapters(given: list[str], base: str) -> dict[str, Path]:
    """Parses NAME=PATH pairs and checks that the files exist. A lone PATH belongs to the base model, and gives {}."""
    if len(given) == 1 and ("=" not in given[0] or Path(given[0]).expanduser().exists()):
        return {}
    named: dict[str, Path] = {}
    for text in given:
        name, _, path = text.partition("=")
        if not name or not path:
            raise MoejaxError(f"of several adapters, each is given as --adapter NAME=PATH, not {text!r:.200}")
        if name in (base, *named):
            raise MoejaxError(f"two models would have the name {name!r}")
        named[name] = Path(path).expanduser()
        if not named[name].exists():
            raise MoejaxError(f"--adapter {name}: {path} does not exist")
    return named


def serve(
    model: Model,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(env_var="MOEJAX_API_KEY")] = None,
    no_api_key: bool = False,
    slots: int = 16,
    max_queue: int = 256,
    sizes: Sizes = Sizes(),
    draft: Draft = "auto",
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Answer OpenAI's chat and completion requests over HTTP.

    Args:
        host: The address to listen on. The default can be reached from this machine only.
        port: 0 takes any that is free.
        api_key: Clients must send it as a bearer token.
        no_api_key: Serve without one, even on an address that other machines can reach.
        slots: Replies made at the same time. Their cache grows as they need it.
        max_queue: Replies that may wait for a slot. Past it, requests are refused.
    """
    require_extra("serve", "fastapi", "uvicorn")
    from moejax.api.loading import with_adapter_file
    from moejax.server import app

    listener, sizing = app.listen(host, port, api_key, no_api_key), sizes.settings()
    name = Path(model).resolve().name if Path(model).exists() else model
    named, drafter = _named_adapters(loading.adapter or [], name), draft_for(draft, loading)
    lm = (replace(loading, adapter=None) if named else loading).load(model)
    adapted = {own: with_adapter_file(lm, path, loading.allow_mismatch) for own, path in named.items()}
    app.serve({name: lm} | adapted, listener, api_key, slots, max_queue, sizing, drafter)

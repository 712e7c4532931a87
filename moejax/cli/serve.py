"""The server's command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from moejax.cli.job import Hosts
from moejax.cli.options import Loading, Model, Sizes
from moejax.errors import require_extra


def serve(
    model: Model,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(env_var="MOEJAX_API_KEY")] = None,
    slots: int = 16,
    max_queue: int = 256,
    sizes: Sizes = Sizes(),
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Answer OpenAI's chat and completion requests over HTTP. --context defaults to 4096.

    Args:
        host: The address to listen on. The default can be reached from this machine only.
        port: 0 takes any that is free.
        api_key: Clients must send it as a bearer token.
        slots: Replies made at the same time. Each has a cache of --context tokens.
        max_queue: Replies that may wait for a slot. Past it, requests are refused.
    """
    require_extra("serve", "fastapi", "uvicorn")
    from moejax.server import serving

    listener, sizing = serving.listen(host, port, api_key), sizes.settings()
    name = Path(model).resolve().name if Path(model).exists() else model
    serving.serve(loading.load(model), name, listener, api_key, slots, max_queue, sizing)

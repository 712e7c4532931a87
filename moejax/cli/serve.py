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
    no_api_key: bool = False,
    slots: int = 16,
    max_queue: int = 256,
    sizes: Sizes = Sizes(),
    loading: Loading = Loading(),
    hosts: Hosts = Hosts(),
) -> None:
    """Answer OpenAI's chat and completion requests over HTTP.

    Args:
        host: The address to listen on. The default can be reached from this machine only.
        port: 0 takes any that is free.
        api_key: Clients must send it as a bearer token.
        no_api_key: Serve without one, even on an address that other machines can reach.
        slots: Replies made at the same time. Their caches grow as needed, or are made at once for a given --context.
        max_queue: Replies that may wait for a slot. Past it, requests are refused.
    """
    require_extra("serve", "fastapi", "uvicorn")
    from moejax.server import serving

    listener, sizing = serving.listen(host, port, api_key, no_api_key), sizes.settings()
    name = Path(model).resolve().name if Path(model).exists() else model
    serving.serve(loading.load(model), name, listener, api_key, slots, max_queue, sizing)

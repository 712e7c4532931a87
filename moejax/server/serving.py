"""Starting and stopping: the socket, the engine's thread and uvicorn."""

import ipaddress
import signal
import socket
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import uvicorn

from moejax.api.language_model import LanguageModel
from moejax.errors import MoejaxError, require_integer
from moejax.parallel.job import wait_for_all
from moejax.server.app import make_app
from moejax.server.service import Service

_FIRST_SLOT_TOKENS = 4096  # unless a context is given. The slots grow when a request needs more
_SECONDS_TO_FINISH = 5  # for replies under way, once the server is told to stop


def listen(host: str, port: int, api_key: str | None, no_api_key: bool = False) -> socket.socket | None:
    """Before the model is loaded, so that a port in use is found at once. In a job, only process 0 listens."""
    require_integer("the port", port, 0, 65535)
    if api_key is not None and not api_key.strip():
        raise MoejaxError("the API key is empty")
    if jax.process_index():
        return None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        *_, address = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        if not (api_key or no_api_key or ipaddress.ip_address(address[0]).is_loopback):
            advice = "give --api-key, or --no-api-key if that is meant"
            raise MoejaxError(f"anyone who can reach {address[0]} could use this server; {advice}")
        return socket.create_server(address, family=family)
    except OSError as error:
        raise MoejaxError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def make_service(lm: LanguageModel, slots: int, max_queue: int) -> Service:
    require_integer("the queue's length", max_queue, 0, 1 << 16)
    engine = lm._session().engine(slots, lm.context or _FIRST_SLOT_TOKENS, interactive=True)
    return Service(engine, lm._reader(engine.runner), max_queue)


def serve(
    lm: LanguageModel,
    name: str,
    listener: socket.socket | None,
    api_key: str | None,
    slots: int,
    max_queue: int,
    sizing: Mapping[str, Any],
) -> None:
    """Until SIGINT or SIGTERM. In a job, every process calls this. `sizing` has keywords of `prepare`."""
    tokenizer, service = lm.tokenizer, make_service(lm, slots, max_queue)
    service.engine.warm_up()
    wait_for_all()
    if not listener:
        return service.run()
    app = make_app(service, tokenizer, name, api_key, sizing)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH))
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again, which would skip telling the others
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(
        f"Serving {name} at {address}: {slots} slots of up to {service.engine.runner.limit:,} tokens", file=sys.stderr
    )
    with ThreadPoolExecutor(1, "moejax-engine") as thread:
        engine = thread.submit(service.run)
        engine.add_done_callback(lambda _: setattr(server, "should_exit", True))
        try:
            server.run([listener])
        finally:
            service.stop()
    engine.result()

"""Starting and stopping: the socket, the engine's thread and uvicorn."""

import ipaddress
import signal
import socket
import sys
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import uvicorn

from moejax.api.language_model import LanguageModel
from moejax.errors import MoejaxError, require_integer
from moejax.parallel.job import wait_for_all
from moejax.server.app import make_app
from moejax.server.service import Service

_DEFAULT_CONTEXT = 4096
_SECONDS_TO_FINISH = 5  # for replies under way, once the server is told to stop


def listen(host: str, port: int, api_key: str | None) -> socket.socket | None:
    """Before the model is loaded, so that a port in use is found at once. In a job, only process 0 listens."""
    require_integer("the port", port, 0, 65535)
    if api_key is not None and not api_key.strip():
        raise MoejaxError("the API key is empty")
    if jax.process_index():
        return None
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise MoejaxError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warnings.warn(f"anyone who can reach {host} may use this server; consider --api-key", stacklevel=2)
    return listener


def make_service(lm: LanguageModel, slots: int, max_queue: int) -> Service:
    require_integer("the queue's length", max_queue, 0, 1 << 16)
    context = lm.context or min(_DEFAULT_CONTEXT, lm.config.max_positions)
    engine = replace(lm, context=context)._session().engine(slots, context, interactive=True)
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
    print(f"Serving {name} at {address}: {slots} slots of {service.engine.runner.limit:,} tokens", file=sys.stderr)
    with ThreadPoolExecutor(1, "moejax-engine") as thread:
        engine = thread.submit(service.run)
        engine.add_done_callback(lambda _: setattr(server, "should_exit", True))
        try:
            server.run([listener])
        finally:
            service.stop()
    engine.result()

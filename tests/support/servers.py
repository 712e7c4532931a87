"""Real servers on loopback."""

import re
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
import uvicorn

from moejax.server.app import listen, make_app, make_service
from tests.support import jobs


def client_of(address, api_key="none"):
    return openai.OpenAI(base_url=address, api_key=api_key, max_retries=0, http_client=httpx2.Client(trust_env=False))


def health(client):
    return httpx2.get(str(client.base_url.join("/health")), trust_env=False).json()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def in_this_process(lm, slots=4, max_queue=8, api_key=None, warm=False, **adapted):
    """A client, and the service behind it."""
    service, listener = make_service(lm, slots, max_queue, adapted=[*adapted.values()]), listen("127.0.0.1", 0, api_key)
    if warm:
        service.engine.warm_up()
    server = uvicorn.Server(
        uvicorn.Config(make_app(service, lm.tokenizer, ["small", *adapted], api_key), log_level="warning")
    )
    threads = [threading.Thread(target=service.run), threading.Thread(target=server.run, args=[[listener]])]
    with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key or "none") as client:
        for thread in threads:
            thread.start()
        try:
            yield client, service
        finally:
            service.stop()
            server.should_exit = True
            for thread in threads:
                thread.join()


@contextmanager
def by_command(*arguments, processes=1):
    """A client, and the processes of `moejax serve`."""
    mesh = jobs.SHARING_EXPERTS if processes > 1 else ()
    with jobs.started(*[["-m", "moejax", "serve", *arguments, *mesh, "--port", 0]] * processes) as started:
        announcement = started[0].stderr.readline()
        address = re.search(r"http://127\.0\.0\.1:\d+/v1", announcement)
        assert address, announcement
        with client_of(address[0]) as client:
            yield client, started

"""Bad requests, limits, clients that leave and steps that fail."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from moejax import MoejaxError
from moejax.server.app import listen
from moejax.server.protocol import LARGEST_BODY
from tests.support.servers import client_of, health, in_this_process, wait_until

HELLO = {"messages": [{"role": "user", "content": "hi"}]}


def post(client, route, body, **options):
    content = json.dumps(body) if isinstance(body, dict | list) else body
    return httpx2.post(f"{client.base_url}{route}", content=content, trust_env=False, **{"timeout": 60} | options)


def complete(client, **settings):
    return client.completions.create(**{"model": "small", "prompt": "x", "max_tokens": 2} | settings)


@pytest.mark.parametrize(
    ("route", "body", "status", "complaint"),
    [
        ("completions", b"{", 400, "not JSON"),
        ("completions", b'{"prompt": "\xff"}', 400, "UTF-8"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "not JSON"),
        ("completions", b'{"prompt": "x", "temperature": NaN}', 400, "not JSON"),
        pytest.param("completions", b"[" * 100_000, 400, "recursion", id="deep"),
        pytest.param("completions", b" " * (LARGEST_BODY + 1), 413, "8 MiB", id="large"),
        pytest.param("completions", [b" " * 2**20] * 9, 413, "8 MiB", id="chunked"),
        ("completions", b"[]", 400, "object"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": [10**30]}, 400, "token ids"),
        ("completions", {"prompt": [300]}, 400, "vocabulary"),
        ("completions", {"prompt": "x" * 2048}, 400, "context of 2,048"),
        ("completions", {"prompt": "x" * 10**6}, 400, "characters"),
        ("completions", {"prompt": "x", "temprature": 1}, 400, "did you mean 'temperature'"),
        ("completions", {"prompt": "x", "top_p": 2}, 400, "top_p"),
        ("completions", {"prompt": "x", "experts_per_token": 11}, 400, "experts"),
        ("completions", {"prompt": ["x", "y"], "n": 100}, 400, "at most 128"),
        ("completions", {"prompt": "x", "n": 13}, 429, "queue"),
        ("completions", {"prompt": "x", "logit_bias": {"300": 5}}, 400, "logit_bias"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "robot", "content": "x"}]}, 400, "role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "text"),
        ("chat/completions", HELLO | {"tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", HELLO | {"tools": [{}]}, 400, "tools"),
        ("chat/completions", {"messages": [{"role": "user", "contnet": "x"}]}, 400, "did you mean 'content'"),
        ("chat/completions", HELLO | {"reasoning_effort": "none", "enable_thinking": True}, 400, "given twice"),
        ("chat/completions", HELLO | {"chat_template_kwargs": {"messages": []}}, 400, "messages on its own"),
        ("chat/completions", HELLO | {"min_tokens": 3, "max_completion_tokens": 2}, 400, "min_tokens"),
        ("chat/completions", HELLO | {"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ("embeddings", {}, 404, "Not Found"),
    ],
)
def test_errors_have_openais_shape(client, route, body, status, complaint):
    response = post(client, route, iter(body) if isinstance(body, list) else body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert complaint in response.json()["error"]["message"]


def test_a_byte_order_mark_and_nulls_are_harmless(client):
    body = json.dumps({"prompt": "x", "max_tokens": 1, "stop": None, "n": None}).encode("utf-8-sig")
    assert post(client, "completions", body).json()["usage"]["total_tokens"] == 2


def test_other_loaders_pages_need_a_key(client):
    assert post(client, "completions", {"prompt": "x"}, headers={"Origin": "https://example.org"}).status_code == 403


def preflight(client, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization, content-type"
    response = httpx2.options(f"{client.base_url}chat/completions", headers=headers, trust_env=False)
    return response.headers.get("access-control-allow-origin") if response.is_success else None


def test_local_pages_may_read_replies_and_errors(client):
    page = "http://localhost:3000"
    assert (preflight(client, page), preflight(client, "http://localhost.example.org")) == (page, None)
    for body in ({"prompt": "x", "max_tokens": 1}, {}):
        response = post(client, "completions", body, headers={"Origin": page})
        assert response.headers["access-control-allow-origin"] == page


def test_an_address_that_others_can_reach_needs_a_key(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda address, family: address)
    with pytest.raises(MoejaxError, match="give --api-key, or --no-api-key"):
        listen("0.0.0.0", 8, None)
    assert listen("0.0.0.0", 8, "secret") == listen("0.0.0.0", 8, None, no_api_key=True) == ("0.0.0.0", 8)


def test_the_api_key(lm):
    with in_this_process(lm, api_key="secret") as (client, _), client_of(client.base_url, "guess") as stranger:
        assert client.models.list().data
        assert preflight(stranger, "https://example.org") == "https://example.org"
        assert health(stranger)["status"] == "ok"
        for call in (stranger.models.list, lambda: complete(stranger)):
            with pytest.raises(openai.AuthenticationError):
                call()


def test_a_port_in_use_gets_a_message():
    with listen("127.0.0.1", 0, None) as taken, pytest.raises(MoejaxError, match="cannot listen"):
        listen(*taken.getsockname(), None)


@pytest.fixture
def permits(served, monkeypatch):
    """The engine takes a step for each one."""
    semaphore, step = threading.Semaphore(0), served[1].engine.step
    monkeypatch.setattr(served[1].engine, "step", lambda: semaphore.acquire(timeout=0.01) and step())
    return semaphore


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots_and_its_place_in_the_queue(client, permits, stream):
    permits.release(3)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(post, client, "completions", {"prompt": "x", "n": 12, "stream": stream}, timeout=3)
        wait_until(lambda: sum(health(client)[state] for state in ("running", "waiting")) == 12)
        with pytest.raises(openai.RateLimitError):
            complete(client)
    assert isinstance(waiting.exception(), httpx2.ReadTimeout)
    wait_until(lambda: health(client) == {"status": "ok", "running": 0, "waiting": 0})


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_that_fails_takes_only_its_own_requests(served, monkeypatch, stream):
    client, service = served
    want = complete(client, temperature=0).choices[0].text
    monkeypatch.setattr(service.engine.cache, "advance_all", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(complete(client, stream=stream))
    assert complete(client, temperature=0).choices[0].text == want

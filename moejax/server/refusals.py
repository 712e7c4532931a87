"""What is turned away before it reaches the engine, and errors in OpenAI's shape."""

import re
import secrets
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from moejax.errors import ContextError, MoejaxError, require_known
from moejax.server.service import QueueFull

LARGEST_BODY, LARGEST_BODY_WITH_MEDIA = 8 << 20, 64 << 20
_LOCAL_PAGES = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_KINDS = {
    QueueFull: (429, "queue_full"),
    ContextError: (400, "context_length_exceeded"),
    MoejaxError: (400, None),
    ClientDisconnect: (400, None),
}
Parsed = TypeVar("Parsed", bound=BaseModel)


def admitted_origins(api_key: str | None) -> str:
    """As a pattern. Any page that the user visits can post to loopback, but it does not know the key."""
    return ".*" if api_key else _LOCAL_PAGES


def require_permission(request: Request, api_key: str | None) -> None:
    if api_key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
    if (origin := request.headers.get("origin")) and not re.fullmatch(admitted_origins(api_key), origin):
        raise HTTPException(403, "web pages from other hosts are served only if the server has an API key")


async def read_body(request: Request, shape: type[Parsed], largest: int = LARGEST_BODY) -> Parsed:
    data, announced = bytearray(), int(request.headers.get("content-length", 0))
    if announced <= largest:
        async for chunk in request.stream():
            data += chunk
            if len(data) > largest:
                break
    if max(announced, len(data)) > largest:
        raise HTTPException(413, f"the body is over the limit of {largest >> 20} MiB")
    try:
        given = from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise MoejaxError(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise MoejaxError("the body must be a JSON object")
    for name, value in given.items():
        if value is not None:
            require_known("the field", name, shape.model_fields)
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise MoejaxError(f"{'.'.join(map(str, fault['loc'])):.200}: {fault['msg']}") from None


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """A status, and a body."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
    else:
        known = (row for kind, row in _KINDS.items() if isinstance(error, kind))
        (status, code), message = next(known, (500, None)), str(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}

"""All of a content part reaches the chat, or the part is refused."""

import pytest

from moejax import MoejaxError
from moejax.server.protocol import with_inline_media

URL = {"url": "data:image/png;base64,eA=="}
IMAGE = {"type": "image_url", "image_url": URL}


def taken(part):
    return with_inline_media({"role": "user", "content": [part]})["content"][0]


def test_what_clients_send_is_taken():
    usual = IMAGE | {"image_url": URL | {"detail": "auto"}, "text": None, "cache_control": {"type": "ephemeral"}}
    assert taken(usual) == {"type": "image", "image": b"x"}
    assert taken(refusal := {"type": "refusal", "refusal": "No"}) == refusal


@pytest.mark.parametrize(("key", "value"), [("max_pixels", 4096), ("resized_height", 64), ("text", "Describe it.")])
def test_a_spare_key_is_named(key, value):
    for part in (IMAGE | {key: value}, IMAGE | {"image_url": URL | {key: value}}):
        with pytest.raises(MoejaxError, match=key):
            taken(part)

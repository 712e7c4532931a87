"""Media through the commands and the server."""

import base64
import io
import json
import sys

import numpy as np
import openai
import pytest

from moejax.cli import main
from tests.support import jobs
from tests.support.media_files import (
    audio,
    chat,
    film,
    image,
    image_file,
    picture,
    sound,
    sound_file,
    video,
    video_file,
)
from tests.support.servers import by_command, in_this_process

GREEDY = {"max_tokens": 3, "temperature": 0}
FILES = {"image": image_file(picture(64, 96)), "video": video_file(film(4)), "audio": sound_file(sound(1))}
HEARD = {"type": "input_audio", "input_audio": {"data": base64.b64encode(FILES["audio"]).decode(), "format": "wav"}}


def by_url(kind, given):
    url = given if isinstance(given, str) else f"data:{kind}/any;base64,{base64.b64encode(given).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def ask(client, *parts, **settings):
    return client.chat.completions.create(model="any", messages=chat(*parts), logprobs=True, **GREEDY | settings)


def assert_answers_as(lm, got, *parts):
    want = lm.generate(chat(*parts), **GREEDY)
    assert got.usage.prompt_tokens == len(want.prompt_ids)
    for choice in got.choices:
        np.testing.assert_allclose([token.logprob for token in choice.logprobs.content], want.logprobs, atol=2e-5)


@pytest.fixture(scope="module")
def client(omni):
    with in_this_process(omni) as (client, _):
        yield client


def test_openais_parts(client, omni):
    got = ask(client, by_url("image", FILES["image"]), "a", by_url("video", FILES["video"]), HEARD, n=2)
    assert_answers_as(omni, got, image(FILES["image"]), "a", video(FILES["video"]), audio(FILES["audio"]))


def test_the_same_text_with_another_image_shares_nothing_from_there_on(client, omni):
    files = [image_file(picture(64, 96, seed)) for seed in (1, 2, 2)]
    replies = [ask(client, by_url("image", file), "x" * 90) for file in files]
    for file, reply in zip(files, replies, strict=True):
        assert_answers_as(omni, reply, image(file), "x" * 90)
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached[1] <= len("_user\n_") < 100 < cached[2]


def test_nothing_is_fetched_or_opened_for_a_client(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, data in FILES.items():
        (path := tmp_path / kind).write_bytes(data)
        parts = [by_url(kind, url) for url in (str(path), kind, path.as_uri(), f"{client.base_url}models")]
        for part in parts:
            with pytest.raises(openai.BadRequestError, match="must be inline"):
                ask(client, part)
        with pytest.raises(openai.BadRequestError, match=f"not '{kind}'"):
            ask(client, {"type": kind, kind: str(path), "text": ""})
    for part, complaint in [
        (by_url("video", b"ffconcat version 1.0\nfile video\n"), "does not decode"),
        (by_url("image", b"image"), "does not decode"),
        (by_url("image", "data:image/png;base64,!"), "not valid base64"),
        ({"type": "input_audio", "input_audio": {"data": "./audio"}}, "not valid base64"),
        ({"type": "image_url", "image_url": {"url": 7}}, "needs image_url.url"),
    ]:
        with pytest.raises(openai.BadRequestError, match=complaint):
            ask(client, part)


def test_media_that_wait_are_limited(client, monkeypatch):
    monkeypatch.setattr("moejax.server.service._MOST_MEDIA_BYTES", -1)
    with pytest.raises(openai.RateLimitError, match="of media"):
        ask(client, HEARD)
    assert ask(client, "text").choices


@pytest.mark.exhaustive
def test_across_two_hosts(omni, omni_folder):
    with by_command(omni_folder, "--context", 128, "--slots", 2, processes=2) as (client, processes):
        got = ask(client, by_url("image", FILES["image"]), HEARD, n=2)
        processes[0].terminate()
        assert [jobs.ending(process) for process in processes] == [(0, "", "")] * 2
    assert_answers_as(omni, got, image(FILES["image"]), audio(FILES["audio"]))


def test_the_commands(omni, omni_folder, tmp_path, capsys, monkeypatch):
    flags = ["--max-tokens", "3", "--temperature", "0", "--max-pixels", "4096"]
    for kind, data in FILES.items():
        (tmp_path / kind).write_bytes(data)
        flags += [f"--{kind}", str(tmp_path / kind)]
    messages = chat(image(FILES["image"]), video(FILES["video"]), audio(FILES["audio"]), "hi")
    want = omni.generate(messages, max_pixels=4096, **GREEDY)
    main(["generate", str(omni_folder), "--prompt", "hi", "--json", *flags])
    got = json.loads(capsys.readouterr().out)
    assert (got["prompt_tokens"], got["token_ids"]) == (len(want.prompt_ids), want.token_ids)
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n/clear\nhi\n"))
    main(["chat", str(omni_folder), *flags])
    assert capsys.readouterr().out == f"{want.text}\n" * 2
    for more, complaint in [
        (["--image", "none.png"], "'none.png' is not a file"),
        (["--raw", *flags], "--image needs"),
    ]:
        with pytest.raises(SystemExit):
            main(["generate", "not loaded", "--prompt", "hi", *more])
        assert complaint in capsys.readouterr().err

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.selection import select_files
from tests.support.media_files import image_file, picture
from tests.support.models import write_gguf
from tests.support.multimodal import write_mmproj, write_multimodal

LISTING = [
    "README.md", "config.json", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf", "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("tag", "want"),
    [(None, LISTING[2:3]), ("q4_k", LISTING[4:5]), ("UD-Q4_K_M", LISTING[3:4]), ("Q8_0", LISTING[:-3:-1])],
)
def test_a_tag_picks_exactly_its_files(tag, want):
    assert select_files("repo", LISTING, tag) == want


def test_an_absent_tag_lists_the_choices():
    with pytest.raises(CheckpointError, match=r"no GGUF models for F16.*m-BF16"):
        select_files("repo", LISTING, "F16")


def test_pickles_and_code_are_never_selected():
    names = ["config.json", "model.safetensors", "pytorch_model.bin", "modeling.py", "tokenizer.json"]
    assert select_files("repo", names, None) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(
    "source", ["", "nothing", "models/absent.gguf", "/absent/folder", Path("owner/name"), "x" * 5000]
)
def test_a_mistyped_path_does_not_go_to_the_hub(source):
    with pytest.raises(CheckpointError, match="is not a file or folder"):
        open_checkpoint(source)


def test_an_existing_path_beats_an_alias(packed_file, tmp_path, monkeypatch):
    (tmp_path / "granite").symlink_to(packed_file)
    monkeypatch.chdir(tmp_path)
    assert open_checkpoint("granite").config.family == "qwen3moe"


@pytest.mark.parametrize("format", ["safetensors", "orbax"])
def test_the_tokenizer_is_found_after_a_change_of_directory(small, tmp_path, monkeypatch, format):
    small.save(tmp_path / "model", format)
    monkeypatch.chdir(tmp_path)
    checkpoint = open_checkpoint("model")
    monkeypatch.chdir(tmp_path.parent)
    assert checkpoint.load_tokenizer().encode("é ab") == small.tokenizer.encode("é ab")


def test_the_source_is_not_overwritten_after_a_change_of_directory(small_file, tmp_path, monkeypatch):
    source = shutil.copy(small_file, tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
    lm = moejax.load("model.gguf")
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(CheckpointError, match="is the source"):
        lm.save(source)


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files, headers = unquote(urlparse(self.path).path), self.server.files, {}
        status, body = self.server.status, b"{}"
        if status == 200 and "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            body = json.dumps(entries).encode()
        elif status == 200:
            body = files.get(path.partition("/resolve/")[2].partition("/")[2], body)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """A server on loopback, and a way to run the command against it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.status, server.files = 200, {}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        server.run = lambda *arguments: subprocess.run(
            [sys.executable, "-m", "moejax", *arguments], env=environment, text=True, capture_output=True
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_split_model_is_announced_fetched_once_and_kept(hub, tmp_path):
    write_gguf(tmp_path / "m-Q4_K_M.gguf", mix="Q4_K_M", split_max_tensors=14)
    hub.files = {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")} | {"m-Q8_0.gguf": b"x"}
    arguments = "generate", "--which", "235b", "--prompt", "hi", "--max-tokens", "2", "--temperature", "0"
    first = hub.run(*arguments)
    assert first.returncode == 0, first.stderr
    assert "Downloading 0.01 GB of Qwen/Qwen3-235B-A22B-GGUF" in first.stderr
    assert not list((tmp_path / "hub").rglob("m-Q8_0.gguf"))
    assert "Downloading" not in hub.run("inspect", "235b").stderr
    hub.status = 403
    later = hub.run(*arguments)
    assert later.stdout == first.stdout
    assert "using the cached copy" in later.stderr


@pytest.mark.slow
def test_an_mmproj_is_fetched_only_for_an_image(hub, tmp_path):
    moejax.load(folder := write_multimodal(tmp_path / "source")).save(tmp_path / "m.gguf")
    write_mmproj(tmp_path / "encoders", folder)
    (tmp_path / "a.png").write_bytes(image_file(picture(64, 96)))
    hub.files = {"m-Q6_K.gguf": (tmp_path / "m.gguf").read_bytes(), "mmproj-m-Q8_0.gguf": b"x"}
    hub.files["mmproj-m-F16.gguf"] = (tmp_path / "encoders").read_bytes()
    arguments = "generate", "owner/name:Q6_K", "--prompt", "hi", "--max-tokens", "1"
    for more, want in [([], []), (["--image", tmp_path / "a.png"], ["mmproj-m-F16.gguf"])]:
        assert (done := hub.run(*arguments, *more)).returncode == 0, done.stderr
        assert [path.name for path in (tmp_path / "hub").rglob("mmproj*")] == want


@pytest.mark.parametrize("status", [403, 404])
def test_a_hub_that_refuses(hub, status):
    hub.status = status
    done = hub.run("inspect", "owner/name:Q4_K_M")
    assert done.returncode == 1
    assert done.stderr.startswith(f"moejax: error: cannot download owner/name: the hub refused (HTTP {status})")
    assert done.stderr.count("\n") == 1

import re
import shutil
from pathlib import Path

import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.selection import Address, parse_address, select_files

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


@pytest.mark.parametrize("draft", ["mtp", "dflash", "dspark", "eagle3"])
@pytest.mark.parametrize("tag", [None, "Q8_0", "m-Q8_0"])
def test_a_draft_head_is_not_a_model(draft, tag):
    assert select_files("repo", [f"{draft}-m-Q8_0.gguf", "m-Q8_0.gguf"], tag) == ["m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("tag", "want"),
    [
        ("m-Q8_0", [0]),
        ("m-Q8_0.gguf", [0]),
        ("m-imatrix-Q4_0", [2]),
        ("m-Q6_K", [3, 4]),
        ("Q6_K/m-Q6_K-00002-of-00002.gguf", [3, 4]),
    ],
)
def test_an_exact_name_wins(tag, want):
    names = ["m-Q8_0.gguf", "big-m-Q8_0.gguf", "m-imatrix-Q4_0.gguf"]
    names += ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf", "big-m-Q6_K.gguf"]
    assert select_files("repo", names, tag) == [names[index] for index in want]


@pytest.mark.parametrize(
    ("source", "revision", "want"),
    [
        ("a/b", None, ("a/b", "main", None)),
        ("a/b@v1.0:Q6_K", None, ("a/b", "v1.0", "Q6_K")),
        ("a/b:Q6_K@refs/pr/3", None, ("a/b", "refs/pr/3", "Q6_K")),
        ("a/b:Q6_K@v1", "v1", ("a/b", "v1", "Q6_K")),
        ("30B@v1", None, ("Qwen/Qwen3-30B-A3B-GGUF", "v1", "Q4_K_M")),
        ("30b:Q8_0", "v1", ("Qwen/Qwen3-30B-A3B-GGUF", "v1", "Q8_0")),
    ],
)
def test_a_revision_and_a_tag_in_either_order(source, revision, want):
    assert parse_address(source, revision) == Address(*want)


@pytest.mark.parametrize(
    ("source", "revision", "complaint"),
    [
        ("a/b@v1", "v2", "two revisions, v1 and v2"),
        ("a/b@", None, "not the name of a branch"),
        ("a/b", "../../x", "not the name of a branch"),
        ("a/b", 7, "not the name of a branch"),
        (".", "v1", "only the hub has revisions"),
        ("gs://bucket/model", None, "is a gs:// address"),
        (Path("s3://bucket/model.gguf"), None, "is a s3:// address"),
        ("hf://a/b@v1", None, "on the hub as a/b@v1"),
        ("https://huggingface.co/a/b/resolve/main/m-Q8_0.gguf?download=true", None, "on the hub as a/b:m-Q8_0"),
    ],
)
def test_a_source_that_cannot_be_meant(source, revision, complaint):
    with pytest.raises(CheckpointError, match=re.escape(complaint)):
        open_checkpoint(source, revision=revision)


def test_an_absent_tag_lists_the_choices():
    with pytest.raises(CheckpointError, match=r"no GGUF models for F16.*m-BF16"):
        select_files("repo", LISTING, "F16")


def test_named_chat_templates_come_with_a_folder():
    names = ["additional_chat_templates/tool_use.jinja", "config.json", "model.safetensors"]
    assert select_files("repo", names, None) == names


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

"""Downloads and the cache, with the hub's own client and a mock hub."""

import json
import threading
import warnings

import huggingface_hub
import pytest
from huggingface_hub import constants

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.sources import open_outline
from tests.support.folders import write_hugging_face
from tests.support.mock_hub import MockHub
from tests.support.models import LOPSIDED, write_gguf
from tests.support.multimodal import write_mmproj, write_multimodal

TINY = LOPSIDED | {"hidden_size": 64, "num_experts": 3, "moe_intermediate_size": 32, "num_hidden_layers": 1}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def gguf_of(tmp_path_factory):
    """A file's bytes by its type, which tells a test which file was opened."""
    folder = tmp_path_factory.mktemp("files")
    return {kind: write_gguf(folder / f"{kind}.gguf", TINY, kind).read_bytes() for kind in ("Q4_0", "Q5_0", "Q8_0")}


@pytest.fixture(scope="module")
def folder_files(tmp_path_factory):
    """With shards named as in Qwen's FP8 repositories."""
    folder = write_hugging_face(tmp_path_factory.mktemp("folder"), TINY, shards=2)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    shards = sorted(name for name in files if name.endswith(".safetensors"))
    for old, new in zip(shards, ["layers-0.safetensors", "outside.safetensors"], strict=True):
        files[new], files[INDEX] = files.pop(old), files[INDEX].replace(old.encode(), new.encode())
    return files


def kind(source, **options):
    return open_checkpoint(source, **options).tensors[0, "up"].type_name


def index_of(*shards):
    return {INDEX: json.dumps({"weight_map": dict(enumerate(shards))}).encode()}


def refuse(repository, size):
    raise CheckpointError(f"no room for {size}")


def test_a_split_model_is_announced_fetched_once_and_kept(hub, tmp_path, capsys):
    write_gguf(tmp_path / "m-Q4_K_M.gguf", TINY, "Q4_0", split_max_tensors=9)
    parts = {f"Q4_K_M/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    commit = hub.commit(parts | {"m-Q8_0.gguf": b"x"})
    assert kind("235b") == "Q4_0"
    assert "Downloading 0.00 GB of Qwen/Qwen3-235B-A22B-GGUF" in capsys.readouterr().err
    assert kind("235b") == "Q4_0"
    assert "Downloading" not in capsys.readouterr().err
    assert hub.sent == list(parts)
    hub.status = 403
    with pytest.warns(UserWarning, match=f"using the cached copy .* {commit}"):
        assert kind("235b") == "Q4_0"


@pytest.mark.parametrize("status", [403, 404])
def test_a_hub_that_refuses(hub, status):
    hub.status = status
    with pytest.raises(CheckpointError, match=rf"^cannot download a/b: the hub refused \(HTTP {status}\)[^\n]*$"):
        open_checkpoint("a/b:Q4_K_M")


def test_the_shards_are_those_that_the_index_lists(hub, folder_files):
    hub.commit(folder_files | {"model-old.safetensors": b"x", "model/more.safetensors": b"x", "model.bin": b"x"})
    assert {path.name for path in open_checkpoint("a/b").files} == {"layers-0.safetensors", "outside.safetensors"}
    assert sorted(hub.sent) == sorted(folder_files)
    with pytest.raises(CheckpointError, match=f"no room for {sum(map(len, folder_files.values()))}"):
        open_checkpoint("a/other", refuse)


def test_an_index_left_from_a_conversions_source_is_passed_over(hub, tmp_path):
    files = {path.name: path.read_bytes() for path in write_hugging_face(tmp_path / "m", TINY).iterdir()}
    hub.commit(files | index_of("model-00001-of-00009.safetensors"))
    assert kind("a/b") == "F32"


@pytest.mark.parametrize(
    ("shard", "complaint"),
    [
        ("../outside.safetensors", "in its own folder"),
        ("/outside.safetensors", "in its own folder"),
        ("model.bin", "must name safetensors files"),
        (["outside.safetensors"], "must name safetensors files"),
        ("gone.safetensors", "lists gone.safetensors, which the repository lacks"),
    ],
)
def test_a_bad_index_is_refused_before_any_weights_come(hub, folder_files, shard, complaint):
    hub.commit(folder_files | index_of("layers-0.safetensors", shard) | {"model.bin": b"x"})
    with pytest.raises(CheckpointError, match=complaint):
        open_checkpoint("a/b")
    assert hub.sent == ["config.json", INDEX]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type is 'linear'"),
        ({"dual_chunk_attention_config": {"chunk_size": 4}}, "dual_chunk_attention_config"),
        ({"top_p": 2}, "top_p must be"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method is 'bitsandbytes'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 5}}, "bits is 5"),
        ({"text_config": {"quantization_config": {"quant_method": "awq", "version": "gemv"}}}, "version is 'gemv'"),
    ],
)
def test_the_config_is_checked_before_any_weights_come(hub, folder_files, change, complaint):
    hub.commit(folder_files | {"config.json": json.dumps(json.loads(folder_files["config.json"]) | change).encode()})
    with pytest.raises(CheckpointError, match=complaint):
        open_checkpoint("a/b")
    assert hub.sent == ["config.json", INDEX]


def test_a_file_that_was_replaced_is_a_download_like_any_other(hub, gguf_of, capsys):
    hub.commit({"m.gguf": gguf_of["Q4_0"]})
    assert kind("a/b") == "Q4_0"
    hub.commit({"m.gguf": gguf_of["Q8_0"]})
    capsys.readouterr()
    with pytest.raises(CheckpointError, match="planning downloads nothing"):
        open_outline("a/b")
    with pytest.raises(CheckpointError, match=f"no room for {len(gguf_of['Q8_0'])}"):
        open_checkpoint("a/b", refuse)
    assert hub.sent == ["m.gguf"]
    assert kind("a/b") == "Q8_0"
    assert "Downloading 0.00 GB of a/b" in capsys.readouterr().err


def test_a_commit_that_leaves_the_model_alone_costs_no_download(hub, gguf_of):
    hub.commit({"m.gguf": gguf_of["Q4_0"]})
    kind("a/b")
    hub.commit({"README.md": b"new"})
    assert open_outline("a/b").types[0, "up"] == kind("a/b", approve=refuse) == "Q4_0"
    assert hub.sent == ["m.gguf"]


def test_planning_does_not_even_fetch_a_config(hub, folder_files):
    hub.commit(folder_files)
    with pytest.raises(CheckpointError, match="planning downloads nothing"):
        open_outline("a/b")
    assert not hub.sent


def test_all_files_are_of_one_commit_while_the_branch_moves(hub, folder_files):
    hub.commit(folder_files)
    hub.after_answer = lambda: hub.commit({"generation_config.json": b"{}" + b" " * len(hub.commits)})
    folder = open_checkpoint("a/b").path
    assert list(folder.parent.iterdir()) == [folder]
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.commits[folder.name]


def test_a_branch_a_tag_or_a_commit(hub, gguf_of):
    first = hub.commit({"m-Q.gguf": gguf_of["Q4_0"]})
    hub.commit({"m-Q.gguf": gguf_of["Q8_0"]})
    hub.commit({"m-Q.gguf": gguf_of["Q5_0"]}, "refs/pr/1")
    with pytest.raises(CheckpointError, match="a/b@v9: the hub has no such branch, tag or commit"):
        open_checkpoint("a/b@v9")
    with warnings.catch_warnings(action="error"):
        for _ in ("online", "offline"):
            assert [kind("a/b"), kind("a/b:Q@refs/pr/1"), kind(f"a/b@{first}:Q")] == ["Q8_0", "Q5_0", "Q4_0"]
            assert kind("a/b", revision=first) == "Q4_0"
            hub.go_offline()


def test_the_client_finds_offline_what_moejax_fetched(hub, gguf_of):
    hub.commit({"m.gguf": gguf_of["Q4_0"]})
    path = open_checkpoint("a/b").path
    assert huggingface_hub.hf_hub_download("a/b", "m.gguf", local_files_only=True) == str(path)


def test_offline_the_newest_snapshot_with_the_model_serves(hub, gguf_of):
    hub.commit({"m-Q4_K_M.gguf": gguf_of["Q4_0"], "m-Q8_0.gguf": gguf_of["Q8_0"]})
    kind("a/b:Q4_K_M")
    second = hub.commit({"m-Q4_K_M.gguf": gguf_of["Q5_0"]})
    kind("a/b:Q4_K_M")
    hub.commit({"README.md": b"new"})
    kind("a/b:Q8_0")
    hub.go_offline()
    assert kind("a/b:Q8_0") == "Q8_0"
    with pytest.warns(UserWarning, match=second):
        assert kind("a/b:Q4_K_M") == "Q5_0"


def test_offline_a_copy_that_the_client_fetched_by_commit_serves(hub, gguf_of):
    commit = hub.commit({"m.gguf": gguf_of["Q4_0"]})
    huggingface_hub.hf_hub_download("a/b", "m.gguf", revision=commit)
    hub.go_offline()
    with pytest.warns(UserWarning, match=commit):
        assert kind("a/b") == "Q4_0"


@pytest.mark.parametrize(
    ("fetched", "asked"),
    [("a/b:Q8_0", "a/b"), ("a/b:UD-Q4_K_M", "a/b:Q4_K_M"), ("a/b@other", "a/b"), ("a/b", "a/b@v1")],
)
def test_offline_no_other_model_stands_in(hub, gguf_of, fetched, asked):
    hub.commit({f"m-{tag}.gguf": gguf_of["Q4_0"] for tag in ("Q4_K_M", "UD-Q4_K_M", "Q8_0")})
    hub.commit({"m-Q4_K_M.gguf": gguf_of["Q5_0"]}, "other")
    kind(fetched)
    hub.go_offline()
    with pytest.raises(CheckpointError, match=f"HF_HUB_OFFLINE is set; the cache has no whole copy of {asked}"):
        open_checkpoint(asked)


@pytest.mark.parametrize("lost", ["outside.safetensors", "tokenizer_config.json"])
def test_offline_a_snapshot_that_lacks_a_file_does_not_serve(hub, folder_files, lost):
    hub.commit(folder_files | {"tokenizer_config.json": b"{}"})
    folder = open_checkpoint("a/b").path
    hub.go_offline()
    assert kind("a/b") == "F32"
    (folder / lost).unlink()
    with pytest.raises(CheckpointError, match="no whole copy"):
        open_checkpoint("a/b")


def test_an_mmproj_comes_at_first_use_and_from_the_models_commit(hub, tmp_path):
    moejax.load(folder := write_multimodal(tmp_path / "source")).save(tmp_path / "m.gguf")
    write_mmproj(tmp_path / "encoders", folder)
    files = {"big/m-Q6_K/m-Q6_K.gguf": tmp_path / "m.gguf", "big/mmproj-m-F16.gguf": tmp_path / "encoders"}
    hub.commit({name: path.read_bytes() for name, path in files.items()} | {"big/mmproj-m-Q8_0.gguf": b"x"})
    checkpoint = open_checkpoint("a/b:Q6_K")
    assert hub.sent == list(files)[:1]
    hub.commit({"big/mmproj-m-F16.gguf": b"replaced", "big/mmproj-m-BF16.gguf": b"added"})
    assert checkpoint.encoders.stored.origin.read_bytes() == (tmp_path / "encoders").read_bytes()
    assert hub.sent == list(files)


def test_damaged_notes_do_not_keep_a_model_from_loading(hub, gguf_of, tmp_path):
    hub.commit({"m-Q8_0.gguf": gguf_of["Q8_0"]})
    assert kind("a/b") == "Q8_0"
    (notes,) = (tmp_path / "assets").rglob("*.json")
    notes.write_text("")  # as a power cut may leave it
    assert kind("a/b") == "Q8_0"
    assert json.loads(notes.read_text())["sizes"] == {"m-Q8_0.gguf": len(gguf_of["Q8_0"])}

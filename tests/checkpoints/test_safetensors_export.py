"""Saving for transformers. The files are read by the safetensors library."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moejax
from moejax import RouterConfig
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.hugging_face import safetensors_file
from moejax.nn.tree import weights_of
from tests.support import jobs
from tests.support.adapters import write_lora
from tests.support.chats import CHATS, TEXTS
from tests.support.exports import SMALL, strided, with_random_adapter
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED, VARIANTS, byte_vocabulary, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

PLAIN = LOPSIDED | SMALL


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("small") / "model.gguf", PLAIN)


def _tensors(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in load_file(file).items()}


def _assert_same_tensors(folder, want):
    got = _tensors(folder)
    assert got.keys() == want.keys()
    for name, array in want.items():
        assert (got[name].dtype, got[name].shape, got[name].tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(
    ("variant", "dtype", "stored_as"),
    [("interleaved-yarn", None, "BF16"), ("dense", np.float16, "F16"), ("granite", "float32", "F32")],
)
def test_a_gguf_file_becomes_the_published_folder(tmp_path, variant, dtype, stored_as):
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", config := VARIANTS[variant] | SMALL))
    lm.save(tmp_path / "out", "safetensors", dtype=dtype)
    published = write_hugging_face(tmp_path / "published", config, stored_as=stored_as)
    _assert_same_tensors(tmp_path / "out", _tensors(published))
    back = moejax.load(tmp_path / "out")
    assert back.config == lm.config
    assert open_checkpoint(tmp_path / "out").end_ids == {256, 258}
    assert back.tokenizer.apply_chat_template(**CHATS[1]) == lm.tokenizer.apply_chat_template(**CHATS[1])
    assert [back.tokenizer.encode(text) for text in TEXTS] == [lm.tokenizer.encode(text) for text in TEXTS]


def test_packed_weights_are_decoded_into_shards(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "SHARD_BYTES", 10**7)
    lm.save(folder := tmp_path / "out", "safetensors", dtype="float32")
    want = _tensors(write_hugging_face(tmp_path / "published", mix="Q4_K_M"))
    _assert_same_tensors(folder, want)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in folder.glob("model-0000?-of-00004.safetensors")}
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in want.values())
    assert open_checkpoint(folder).config == lm.config


def test_a_pruned_model_is_saved_from_a_mesh(small_file, tmp_path):
    lm = moejax.load(small_file, mesh={"expert": 3}, placement=[2, 0, 1, 1, 0, 2, 1, 0, 2, 2])
    lm.prune([(0, 0), (1, 4)]).save(tmp_path / "out", "safetensors", dtype="float32")
    got, values = _tensors(tmp_path / "out"), tensor_values(PLAIN)
    for layer, lost in enumerate((0, 4)):
        mixture = f"model.layers.{layer}.mlp"
        stack = [got[f"{mixture}.experts.{expert}.up_proj.weight"] for expert in range(9)]
        for found, name in [(stack, "up_exps"), (got[f"{mixture}.gate.weight"], "gate_inp")]:
            np.testing.assert_array_equal(found, np.delete(values[f"blk.{layer}.ffn_{name}"], lost, axis=0))
    assert open_checkpoint(tmp_path / "out").config.expert_count == 9


def test_weights_in_any_memory_order_are_saved_by_their_rows(rng, small_file, tmp_path):
    lm = moejax.load(small_file)
    nnx.update(lm.model, jax.tree.map(lambda like: strided(rng, like.shape), nnx.state(lm.model, nnx.Param)))
    assert not lm.model.weights()[1, "down"].flags.c_contiguous
    lm.save(tmp_path / "out", "safetensors", dtype="float32")
    jax.tree.map(
        np.testing.assert_array_equal,
        *(weights_of(each.model.layers[1]) for each in (moejax.load(tmp_path / "out"), lm)),
    )


def test_tokens_that_only_pad_a_gguf_file_stay_silent(tmp_path):
    tokens, types, merges = byte_vocabulary(300)
    source = write_gguf(tmp_path / "model.gguf", PLAIN, vocabulary=(tokens, types[:290] + [5] * 10, merges))
    moejax.load(source).save(tmp_path / "out", "safetensors")
    assert moejax.load(tmp_path / "out").tokenizer.decode([289, 290, 299]) == "w289"


def _changed(small_file, **changes):
    return moejax.init(replace(open_checkpoint(small_file).config, **changes))


@pytest.mark.parametrize(
    ("changes", "model_type"),
    [
        ({"family": "qwen3"}, "qwen3_moe"),
        ({"expert_count": 0}, "qwen3"),
        ({"attention_scale": 0.25}, "qwen3_moe"),
        ({"family": "qwen3vlmoe", "rope_sections": (4, 2, 2)}, "qwen3_moe"),
    ],
)
def test_the_family_is_the_one_that_fits(small_file, tmp_path, changes, model_type):
    _changed(small_file, **changes).save(tmp_path / "out", "safetensors")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == model_type
    assert moejax.load(tmp_path / "out").config.expert_count == changes.get("expert_count", 10)


GRANITE = {"family": "granitemoe", "qk_norm": False}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert_counts": (10, 7)}, r"uneven experts \(7 to 10"),
        ({"router": RouterConfig(scoring="sigmoid", biased=True)}, "scoring=sigmoid or a router with biased=True"),
        ({"router": RouterConfig(groups=2)}, "groups=2"),
        ({"residual_scale": 0.5}, "Qwen3MoeForCausalLM cannot express residual_scale=0.5"),
        ({"attention_scale": 0.5, "expert_count": 0}, "Qwen3ForCausalLM cannot express attention_scale=0.5"),
        ({"qk_norm": False}, "qk_norm=False"),
        (GRANITE | {"dense_layers": (1,)}, "dense_layers"),
        (GRANITE | {"router": RouterConfig(renormalise=False)}, "renormalise=False"),
    ],
)
def test_what_transformers_cannot_express_is_refused(small_file, tmp_path, changes, cause):
    with pytest.raises(moejax.MoejaxError, match=cause):
        _changed(small_file, **changes).save(tmp_path / "new/out", "safetensors")
    assert not any(tmp_path.iterdir())


def test_a_weight_too_large_for_float16_leaves_nothing(tmp_path):
    name = "model.layers.1.mlp.experts.7.down_proj.weight"
    lm = moejax.load(write_hugging_face(tmp_path / "source", PLAIN, edit=lambda tensors: tensors[name].put(5, 7e4)))
    with pytest.raises(moejax.MoejaxError, match=r"down of layer 1 .* too large for F16 \(expert 7"):
        lm.save(tmp_path / "out", "safetensors", dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    with pytest.raises(moejax.MoejaxError, match="exists already"):
        lm.save(tmp_path / "source", "safetensors")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out", {"format": "onnx"}, "the choices are gguf, orbax, safetensors"),
        ("out.gguf", {"format": "safetensors"}, "out.gguf contradicts the format 'safetensors'"),
        ("out.safetensors", {}, "contradicts the format 'orbax'"),
        ("out", {"dtype": "float32"}, "dtype goes only with"),
        ("out.gguf", {"dtype": "float16"}, "dtype goes only with"),
        ("out", {"format": "safetensors", "dtype": np.int8}, "dtype 'int8' is not supported"),
    ],
)
def test_contradictions_are_refused(lm, tmp_path, name, options, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        lm.save(tmp_path / name, **options)
    assert not any(tmp_path.iterdir())


_SAVE_IN_A_JOB = """
import os, sys
import moejax
from moejax.parallel.job import start_job
from moejax.parallel.cluster import Job, find_job
from tests.support.exports import with_random_adapter

start_job(find_job(Job(), os.environ), 120)
lm, _ = with_random_adapter(moejax.load(sys.argv[1], mesh={"expert": 2}))
lm.save(sys.argv[2] + "/model", "safetensors")
lm.save_adapter(sys.argv[2] + "/adapter", "peft")
"""


@pytest.mark.slow
def test_two_processes_write_what_one_does(small_file, tmp_path):
    jobs.run(*[["-c", _SAVE_IN_A_JOB, small_file, tmp_path / "job"]] * 2)
    lm, _ = with_random_adapter(moejax.load(small_file))
    lm.save(tmp_path / "alone/model", "safetensors")
    lm.save_adapter(tmp_path / "alone/adapter", "peft")
    job, alone = (
        {path.relative_to(home): path.read_bytes() for path in home.glob("*/*")}
        for home in (tmp_path / "job", tmp_path / "alone")
    )
    assert len(job) == 8
    assert job == alone


@pytest.mark.slow
def test_a_run_saves_both_formats(small_file, tmp_path):
    write_lora(tmp_path / "lora.gguf", PLAIN)
    model, steps = (
        {"source": str(small_file), "adapter": "lora.gguf"},
        [{"save": {"format": kind}} for kind in ("safetensors", "peft")],
    )
    (tmp_path / "run.yaml").write_text(json.dumps({"model": model, "steps": steps, "output": str(tmp_path / "out")}))
    moejax.run(tmp_path / "run.yaml")
    want = forward(PLAIN, write_lora(tmp_path / "again.gguf", PLAIN), ids := [5, 9, 200])
    assert nmse(moejax.load(tmp_path / "out/0-save/model").logits(ids), want) < 1e-3
    assert nmse(moejax.load(small_file, adapter=tmp_path / "out/1-save/adapter").logits(ids), want) < 1e-9

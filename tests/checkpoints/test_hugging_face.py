import json

import gguf
import numpy as np
import pytest
import tokenizers

import moejax
from moejax import CheckpointError, MoejaxError
from moejax.checkpoints import open_checkpoint
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED, YARN, tensor_values
from tests.support.numpy_model import forward
from tests.support.weights import FLOAT_TYPES, decode, nmse

IDS = np.arange(0, 300, 15)


@pytest.fixture
def folder(tmp_path):
    return write_hugging_face(tmp_path, shards=3, stored_as="BF16")


def rewrite_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("stored_as", ["F16", "BF16"])
def test_sharded_16_bit_floats_on_the_fast_kernels(tmp_path, stored_as):
    values = {name: w.astype(FLOAT_TYPES[stored_as]).astype(float) for name, w in tensor_values(LOPSIDED).items()}
    lm = moejax.load(write_hugging_face(tmp_path, stored_as=stored_as, shards=3), backend="cpu")
    assert nmse(lm.logits(IDS), forward(LOPSIDED, values, IDS)) < 1e-9


def test_packing_while_loading(tmp_path):
    def packed(name, weight):
        if weight.ndim == 1 or "gate_inp" in name:
            return weight
        return decode(gguf.quantize(weight.astype(np.float32), gguf.GGMLQuantizationType.Q8_0), "Q8_0")

    want = forward(LOPSIDED, {name: packed(name, weight) for name, weight in tensor_values(LOPSIDED).items()}, IDS)
    lm = moejax.load(write_hugging_face(tmp_path), quantize="q8_0", backend="reference", dtype="float32")
    assert nmse(lm.logits(IDS), want) < 1e-9
    with pytest.raises(MoejaxError, match=r"'Q9' is not supported.*Q8_0"):
        moejax.load(tmp_path, quantize="Q9")


def test_the_config_layouts_of_transformers_4_and_5_agree(folder):
    rewrite_config(folder, LOPSIDED | YARN)
    old = open_checkpoint(folder).config
    new = {key: value for key, value in LOPSIDED.items() if key not in ("rope_theta", "num_experts")}
    rewrite_config(
        folder, new | {"num_local_experts": 10, "rope_parameters": YARN["rope_scaling"] | {"rope_theta": 5e3}}
    )
    assert open_checkpoint(folder).config == old
    assert (old.rope_theta, old.yarn) == (5000, moejax.Yarn(8.0, 256))


def test_a_config_saved_by_notepad(folder):
    clean = open_checkpoint(folder).config
    (folder / "config.json").write_text(json.dumps(LOPSIDED, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(folder).config == clean


def test_end_tokens_come_from_every_source(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert open_checkpoint(folder).end_ids == {7, 9, 258}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "256"}, "hidden_size must be a whole number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"num_experts_per_tok": 11}, "experts per token"),
        ({"num_experts": 11}, r"experts\.10\.gate_proj\.weight is missing|gate\.weight has shape"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place"),
        ({"moe_intermediate_size": 500}, r"has shape \(512, 256\), where the settings give \(500, 256\)"),
    ],
)
def test_a_config_that_cannot_be_honoured(folder, change, complaint):
    rewrite_config(folder, LOPSIDED | change)
    with pytest.raises(CheckpointError, match=complaint):
        moejax.load(folder)


@pytest.mark.parametrize(
    ("name", "spoil", "complaint"),
    [
        ("config.json", lambda data: data[:-1], "valid JSON"),
        ("config.json", lambda data: b"[" * 10**5, "valid JSON"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "not UTF-8"),
        ("model-00002-of-00003.safetensors", None, "is missing"),
        ("model-00002-of-00003.safetensors", lambda data: data[:-1], "cut short"),
        ("model-00002-of-00003.safetensors", lambda data: data[:20], "cut short"),
        ("model-00002-of-00003.safetensors", lambda data: b"version https://git-lfs", "LFS pointer"),
        ("model-00002-of-00003.safetensors", lambda data: b"\xff" * 99, "not a safetensors file"),
        ("model-00002-of-00003.safetensors", lambda data: data.replace(b'"BF16"', b'"FP16"'), "has type 'FP16'"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model-', b'"../model-'), "its own folder"),
    ],
)
def test_a_damaged_file_is_named(folder, name, spoil, complaint):
    path = folder / name
    if spoil:
        path.write_bytes(spoil(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(CheckpointError, match=f"{name}.*{complaint}"):
        moejax.load(folder)


def test_a_missing_head_is_not_taken_for_a_tied_one(tmp_path):
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is missing"):
        moejax.load(write_hugging_face(tmp_path, edit=lambda tensors: tensors.pop("lm_head.weight")))


def test_a_shard_stands_for_its_folder_and_another_file_does_not(folder, monkeypatch):
    shards = sorted(folder.glob("*.safetensors"))
    (folder / "tuned.safetensors").write_bytes(shards[0].read_bytes())
    monkeypatch.chdir(folder)
    assert open_checkpoint(shards[1]).files == open_checkpoint(shards[1].name).files == set(shards)
    with pytest.raises(CheckpointError, match=r"tuned\.safetensors is not part of the model in its folder"):
        open_checkpoint(folder / "tuned.safetensors")


def test_an_index_may_list_a_name_that_no_file_can_have(folder):
    names = [path.name for path in folder.glob("*.safetensors")] + ["x" * 300]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(names))}))
    with pytest.raises(CheckpointError, match="xxx is missing"):
        open_checkpoint(folder)


def test_gguf_refuses_a_tokenizer_that_is_not_bpe(folder, tmp_path_factory):
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram([("a", -1.0), ("b", -2.0)], 0))
    unigram.decoder = tokenizers.decoders.ByteLevel()
    unigram.save(str(folder / "tokenizer.json"))
    with pytest.raises(CheckpointError, match="must be BPE, not Unigram"):
        moejax.quantize(folder, tmp_path_factory.mktemp("out") / "model.gguf", "F32")

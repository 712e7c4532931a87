"""The forms in which the families are published. tests/references holds their plain forms to the peers."""

import json
import shutil
from functools import cache

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import moejax
from moejax import CheckpointError, MoejaxError
from moejax.checkpoints import open_checkpoint
from tests.support.families import CONFIGS, random_model
from tests.support.weights import decode, nmse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = list(range(5, 250, 11))
TABLE = "per_layer_token_embd.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Gives a family's folder of float32 safetensors."""

    @cache
    def folder(family):
        path = tmp_path_factory.mktemp("families") / family
        random_model(CONFIGS[family]).save(path, format="safetensors", dtype="float32")
        return path

    return folder


@pytest.fixture
def changed(plain, tmp_path):
    """Gives a copy of that with more keys, and with its tensors edited."""

    def folder(family, keys=None, edit=lambda tensors: None):
        path = shutil.copytree(plain(family), tmp_path / family, dirs_exist_ok=True)
        (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | (keys or {})))
        edit(tensors := load_file(path / "model.safetensors"))
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        return path

    return folder


ADDED_BY_PUBLISHERS = {
    "olmoe": {"attention_bias": False, "clip_qkv": None, "rope_scaling": None, "router_aux_loss_coef": 0.01},
    "qwen2moe": {"sliding_window": 32768, "max_window_layers": 21, "use_sliding_window": False},
    "gpt-oss": {"experts_per_token": 2, "initial_context_length": 4096, "output_router_logits": False},
    "deepseek2": {
        "auto_map": {"AutoConfig": "configuration_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"},
        "aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "pretraining_tp": 1, "moe_layer_freq": 1,
        "attention_bias": False, "partial_rotary_factor": 1.0, "num_nextn_predict_layers": 1,
    },
}  # fmt: skip


@pytest.mark.parametrize("family", ADDED_BY_PUBLISHERS)
def test_the_keys_that_publishers_add_change_nothing(plain, changed, family):
    assert open_checkpoint(changed(family, ADDED_BY_PUBLISHERS[family])).config == open_checkpoint(plain(family)).config


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("olmoe", "attention_bias", True),
        ("qwen2moe", "use_sliding_window", True),
        ("qwen2moe", "qkv_bias", False),
        ("qwen2moe", "clip_qkv", 8.0),
        ("gpt-oss", "attention_bias", False),
        ("gpt-oss", "layer_types", ["chunked_attention", "full_attention"]),
        ("deepseek2", "rope_interleave", False),
        ("deepseek2", "moe_layer_freq", 2),
        ("deepseek2", "num_key_value_heads", 2),
        ("deepseek2", "index_topk", 2048),
        ("deepseek2", "auto_map", {"AutoModelForCausalLM": "modeling_kimi.Model"}),
        ("qwen4exp", "indexer_kv_heads", 2),
        ("qwen4exp", "output_gate_type", "relu"),
        ("qwen4exp", "ple_layer_ids", [1, 2]),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(changed, family, key, value):
    with pytest.raises(CheckpointError, match=key):
        open_checkpoint(changed(family, {key: value}))


def test_gpt_oss_experts_stay_mxfp4(changed, tmp_path, rng):
    levels, want = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            codes = rng.integers(0, 16, (experts, rows, columns // 32, 32), np.uint8)
            tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = scales = rng.integers(120, 124, codes.shape[:-1], np.uint8)
            want[name] = (levels[codes] * 2.0 ** (scales[..., None] - 127.0)).reshape(experts, rows, columns)

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    lm = moejax.load(changed("gpt-oss", {"quantization_config": settings}, pack))
    lm.save(tmp_path / "model.gguf")
    in_file = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    both, down = (want[f"model.layers.1.mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
    for role, values in {"gate": both[:, 0::2], "up": both[:, 1::2], "down": down}.items():
        label = f"blk.1.ffn_{role}_exps.weight"
        assert lm.types[label] == "MXFP4"
        np.testing.assert_array_equal(lm.tensors(label)[label], values)
        np.testing.assert_array_equal(decode(in_file[label].data, "MXFP4"), values)


def test_rounding_to_mxfp4_beats_gguf_pys_and_keeps_what_is_mxfp4_already(rng):
    values = (rng.standard_normal((8, 256)) * 10.0 ** rng.uniform(-6, 3, (8, 1))).astype(np.float32)
    values[0, :32] = 0
    theirs = decode(gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4), "MXFP4")
    assert (nmse(moejax.rounded(values, "MXFP4"), values, axis=-1) <= nmse(theirs, values, axis=-1) * 1.0001).all()
    np.testing.assert_array_equal(moejax.rounded(theirs, "MXFP4"), theirs)


def test_a_table_in_fp8_shards_is_read_from_its_file(plain, changed, tmp_path):
    want = {}

    def shard(tensors):
        (name,) = (name for name in tensors if "ngram_embedding." in name)
        module, codes = name.partition("ngram_embedding.")[0], (4 * tensors.pop(name)).astype(ml_dtypes.float8_e4m3fn)
        for number, rows in enumerate(np.array_split(np.concatenate([codes, codes[:12]]), 12)):  # with spare rows
            tensors[f"{module}ngram_embedding.shard_{number}.weight"] = rows
        tensors[f"{module}ngram_embedding.weight_scale"] = np.full(1, 0.25, np.float32)
        want[TABLE] = codes.astype(np.float32) / 4

    lm = moejax.load(folder := changed("qwen4exp", edit=shard))
    shutil.rmtree(folder)
    assert not any(leaf.shape == want[TABLE].shape for leaf in jax.tree.leaves(lm))
    assert nmse(lm.logits(IDS), moejax.load(plain("qwen4exp")).replace(want).logits(IDS)) < 1e-10
    lm.save(tmp_path / "model.gguf")
    np.testing.assert_array_equal(moejax.load(tmp_path / "model.gguf").tensors(TABLE)[TABLE], want[TABLE])


def test_deepseeks_draft_layer_is_skipped_with_a_warning(plain, changed, tmp_path):
    def add(tensors):
        tensors["model.layers.2.eh_proj.weight"] = np.zeros((64, 128), np.float32)

    with pytest.warns(UserWarning, match="draft head"):
        lm = moejax.load(changed("deepseek2", {"num_nextn_predict_layers": 1}, add))
    assert lm.config == open_checkpoint(plain("deepseek2")).config
    with pytest.raises(MoejaxError, match="draft head"):
        lm.generate(IDS, draft="head", max_tokens=1)
    with pytest.raises(MoejaxError, match=r"draft head cannot be written; `save\(..., draft=False\)`"):
        lm.save(tmp_path / "out.gguf")
    lm.save(tmp_path / "out.gguf", draft=False)
    assert moejax.load(tmp_path / "out.gguf").config.layer_count == lm.config.layer_count


def rewritten(source, path, edit):
    """By gguf-py. `edit` is given the keys' values and the tensors."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith(("GGUF.", "general.arch"))}
    keys, tensors = {key: field.contents() for key, field in fields.items()}, {t.name: t.data for t in reader.tensors}
    edit(keys, tensors)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, value in keys.items():
        writer.add_key_value(key, value, *(fields[key].types if key in fields else [gguf.GGUFValueType.UINT32]))
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_before_the_split(keys, tensors):
    for kind in ("key", "value"):
        keys[f"deepseek2.attention.{kind}_length"] = keys.pop(f"deepseek2.attention.{kind}_length_mla")
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
    for layer in range(2):
        of_keys, of_values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.hstack([of_keys.swapaxes(1, 2), of_values]).reshape(-1, 32)


def with_a_draft_layer(keys, tensors):
    keys |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    tensors |= {name.replace("blk.1", "blk.2"): data for name, data in tensors.items() if name.startswith("blk.1")}
    tensors["blk.2.nextn.eh_proj.weight"] = np.zeros((64, 128), np.float32)
    tensors |= {f"blk.2.nextn.{name}.weight": np.ones(64, "f") for name in ("enorm", "hnorm", "shared_head_norm")}


@pytest.mark.parametrize("edit", [as_before_the_split, with_a_draft_layer])
def test_other_forms_of_latent_attentions_gguf(plain, tmp_path, edit):
    (lm := moejax.load(plain("deepseek2"))).save(tmp_path / "ours.gguf")
    other = moejax.load(rewritten(tmp_path / "ours.gguf", tmp_path / "theirs.gguf", edit))
    assert nmse(other.logits(IDS), lm.logits(IDS)) < 1e-10
    other.save(tmp_path / "again.gguf")
    assert nmse(moejax.load(tmp_path / "again.gguf").logits(IDS), lm.logits(IDS)) < 1e-10
    has_head = any("nextn" in tensor.name for tensor in gguf.GGUFReader(tmp_path / "again.gguf").tensors)
    assert has_head == (edit is with_a_draft_layer)
    moejax.quantize(tmp_path / "theirs.gguf", tmp_path / "packed.gguf", "F16")
    assert nmse(moejax.load(tmp_path / "packed.gguf").logits(IDS), lm.logits(IDS)) < 1e-4

"""Qwen3-Next's and Qwen3.5's files, in the forms that are in circulation."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

import moejax
from moejax import CheckpointError, MoejaxError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.selection import select_files
from moejax.quant import dequantize
from tests.support import schemes
from tests.support.hybrid_folders import write_hybrid_folder
from tests.support.hybrids import (
    FAMILIES,
    NEXT,
    QWEN35,
    TINY,
    in_transformers_order,
    joined,
    write_hybrid_gguf,
)

SHORT = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 4}
ZEROS = np.zeros(4, np.uint8), (1,), "F32"


def contents(source):
    checkpoint = open_checkpoint(source)
    return {name: np.asarray(dequantize(tensor.read())) for name, tensor in checkpoint.tensors.items()}


def assert_same_model(source, other, tolerance=0):
    configs = (replace(open_checkpoint(each).config, dense_width=1, norm_epsilon=1) for each in (source, other))
    assert next(configs) == next(configs)
    want = contents(other)
    for name, values in contents(source).items():
        np.testing.assert_allclose(values, want[name], rtol=tolerance, atol=tolerance / 100, err_msg=str(name))


def merge(tensors, name, *parts, join=lambda *rows: np.concatenate(rows)):
    data, shapes, types = zip(*(tensors.pop(f"blk.0.{part}") for part in parts), strict=True)
    tensors[f"blk.0.{name}"] = join(*data), (sum(shape[0] for shape in shapes), shapes[0][1]), types[0]


def set_key(writer, key, value):
    writer.kv_data[0].pop(key := f"{writer.arch}.{key}", None)
    if value is not None:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def early(writer, tensors):
    merge(tensors, "ssm_in", "attn_qkv", "attn_gate", join=lambda *parts: joined(NEXT, *parts))
    set_key(writer, "full_attention_interval", None)


def with_draft_head(writer, tensors):
    tensors |= {name.replace("blk.1", "blk.2"): entry for name, entry in tensors.items()} | {"blk.2.nextn.enorm": ZEROS}
    set_key(writer, "block_count", 3)
    set_key(writer, "nextn_predict_layers", 1)


def newest(writer, tensors):
    set_key(writer, "full_attention_interval", 4)
    set_key(writer, "attention.recurrent_layers", [True, False])
    merge(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    merge(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    data, shape, kind = tensors["blk.0.ffn_gate_inp_shexp"]
    tensors["blk.0.ffn_gate_inp_shexp"] = data[0], shape[1:], kind
    (gate, shape, kind), (up, *_) = (tensors.pop(f"blk.0.ffn_{role}_exps") for role in ("gate", "up"))
    tensors["blk.0.ffn_gate_up_exps"] = np.concatenate([gate, up], axis=1), (shape[0], 2 * shape[1], shape[2]), kind


def ollama(writer, tensors):
    tensors |= {"blk.0.ssm_dt": tensors.pop("blk.0.ssm_dt.bias"), "v.blk.0.attn_q": ZEROS, "mtp.fc": ZEROS}
    set_key(writer, "rope.dimension_sections", QWEN35["mrope_section"])
    set_key(writer, "attention.head_count_kv", [0, 2])
    set_key(writer, "ssm.v_head_reordered", True)


def heads_not_reordered(writer, tensors):
    set_key(writer, "ssm.v_head_reordered", False)
    for name, (data, shape, kind) in tensors.items():
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
        tensors[name] = np.ascontiguousarray(in_transformers_order(QWEN35, name, values)).view(np.uint8), shape, "F32"


@pytest.mark.parametrize(
    ("config", "edit"),
    [(NEXT, early), *((QWEN35, edit) for edit in (with_draft_head, newest, ollama, heads_not_reordered))],
)
@pytest.mark.filterwarnings("ignore:the draft head does not fit")
def test_each_variant_is_the_same_model_and_is_written_plainly(tmp_path, config, edit):
    plain = write_hybrid_gguf(tmp_path / "plain.gguf", config | SHORT, "Q4_K_M")
    variant = write_hybrid_gguf(tmp_path / "variant.gguf", config | SHORT, "Q4_K_M", edit)
    assert_same_model(variant, plain)
    moejax.quantize(variant, tmp_path / "out.gguf", "F32", allow_requantize=True)
    assert_same_model(tmp_path / "out.gguf", plain)
    keys = " ".join(open_checkpoint(tmp_path / "out.gguf").metadata)
    assert not any(stale in keys for stale in ("reordered", "recurrent_layers"))
    assert ("nextn_predict_layers" in keys) == (edit is with_draft_head)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_format_holds_the_same_model_through_saving(tmp_path, family):
    config = FAMILIES[family] | SHORT
    packed = write_hybrid_gguf(tmp_path / "packed.gguf", config, "Q4_K_M")
    assert_same_model(write_hybrid_folder(tmp_path / "folder", config, "Q4_K_M"), packed, 1e-5)
    lm = moejax.load(packed, backend="reference")
    lm.save(tmp_path / "again.gguf")
    lm.save(tmp_path / "orbax")
    lm.save(tmp_path / "exported", "safetensors", dtype="float32")
    for name, tolerance in {"again.gguf": 0, "orbax": 0, "exported": 1e-5}.items():
        assert_same_model(tmp_path / name, packed, tolerance)


@pytest.mark.parametrize("config", [NEXT, QWEN35], ids=["next", "3.5"])
@pytest.mark.parametrize(
    "scheme", [schemes.fp8(), schemes.awq(), schemes.gptq(group=32, desc_act=True)], ids=["fp8", "awq", "reordered"]
)
def test_quantized_folders_stay_packed(tmp_path, config, scheme):
    packed, floats = (
        write_hybrid_folder(tmp_path / name, config | SHORT, scheme=own)
        for name, own in {"packed": scheme, "floats": scheme.as_floats}.items()
    )
    assert_same_model(packed, floats, 1e-5)
    assert "F32" not in {open_checkpoint(packed).tensors[0, role].type_name for role in ("delta_output", "delta_gate")}


def test_layers_in_any_pattern_are_written_and_read(tmp_path, hybrid):
    delta = replace(hybrid.config.delta, layers=[1, 1])
    lm = moejax.init(replace(hybrid.config, delta=delta, head_size=88, rotary_size=30))  # 30 / 88 * 88 < 30
    lm.save(tmp_path / "model.gguf")
    lm.save(tmp_path / "folder", "safetensors")
    checkpoint = open_checkpoint(tmp_path / "model.gguf")
    assert checkpoint.config == open_checkpoint(tmp_path / "folder").config == lm.config
    assert list(checkpoint.metadata["qwen35moe.attention.recurrent_layers"].value) == [False, True, False]


def test_a_head_that_would_grow_without_end_is_refused(tmp_path):
    def with_logarithms(writer, tensors):
        tensors["blk.0.ssm_a"] = np.ones(12, "f").view(np.uint8), (12,), "F32"

    with pytest.raises(CheckpointError, match=r"blk\.0\.ssm_a must be negative"):
        moejax.load(write_hybrid_gguf(tmp_path / "model.gguf", QWEN35 | TINY, edit=with_logarithms))


def test_a_draft_head_alone_is_refused_and_never_chosen(tmp_path):
    def only_the_draft(writer, tensors):
        with_draft_head(writer, tensors)
        for name in [name for name in tensors if name.startswith(("blk.0", "blk.1"))]:
            del tensors[name]

    with pytest.raises(CheckpointError, match="only a draft head"):
        open_checkpoint(write_hybrid_gguf(tmp_path / "mtp.gguf", QWEN35 | TINY | SHORT, edit=only_the_draft))
    assert select_files("repo", ["mtp-a-Q4_K_M.gguf", "a-Q4_K_M.gguf"], "Q4_K_M") == ["a-Q4_K_M.gguf"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"layer_types": ["linear_attention"]}, "layer_types needs"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types needs"),
        ({"full_attention_interval": 0}, "full_attention_interval must"),
        ({"full_attention_interval": 3}, r"layers\.1\.linear_attn\.in_proj_qkvz\.weight is missing"),
        ({"linear_num_value_heads": 7}, "7 value heads cannot share 4"),
        ({"linear_num_value_heads": 8}, r"in_proj_qkvz\.weight has shape"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d\.weight has shape"),
        ({"partial_rotary_factor": 0.1}, "rotary_size must be even"),
        ({"partial_rotary_factor": float("nan")}, "partial_rotary_factor must"),
        ({"head_dim": -(10**400)}, "head_dim must"),
        ({"attn_output_gate": False}, "attn_output_gate is False"),
    ],
)
def test_a_config_that_is_wrong_names_the_cause(tmp_path, change, complaint):
    folder = write_hybrid_folder(tmp_path, NEXT | TINY)
    (folder / "config.json").write_text(json.dumps(NEXT | TINY | change))
    with pytest.raises(CheckpointError, match=complaint):
        open_checkpoint(folder)


def test_what_another_program_could_not_run_is_not_written_in_silence(tmp_path, small, hybrid):
    shared = moejax.init(replace(small.config, shared_width=32, rotary_size=8, dense_layers=()))
    with pytest.raises(MoejaxError, match="shared_width=32 or rotary_size=8"):
        shared.save(tmp_path / "folder", "safetensors")
    for lm in (shared, moejax.init(replace(hybrid.config, delta=replace(hybrid.config.delta, value_size=8)))):
        with pytest.warns(UserWarning, match="only moejax"):
            lm.save(tmp_path / "model.gguf")
        assert open_checkpoint(tmp_path / "model.gguf").config == lm.config

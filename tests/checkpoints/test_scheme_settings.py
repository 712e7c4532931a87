"""What a packed checkpoint's config says: each setting is honoured, or else refused by name."""

import json
import re
import warnings

import numpy as np
import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.selection import select_files
from moejax.quant import FORMATS, dequantize
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED

SMALL = LOPSIDED | {"hidden_size": 128, "num_experts": 3, "moe_intermediate_size": 128, "num_key_value_heads": 1}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 4}
EXPERT = "model.layers.0.mlp.experts.2.up_proj"
INT4 = {"num_bits": 4, "group_size": 128}


def restate(folder, change):
    config = json.loads((folder / "config.json").read_text())
    key = next(key for key in config if key.startswith("quantization"))
    (folder / "config.json").write_text(json.dumps(config | {key: change and config[key] | change}))
    return folder


def group(weights=INT4, **rest):
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": weights, **rest}}}


def mixed(**algorithms):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {m: {"quant_algo": a} for m, a in algorithms.items()}}


def transform(*locations):
    return {"transform_config": {"config_groups": {"R": {"apply": [{"location": place} for place in locations]}}}}


def assert_same_weights(folder, twin):
    got, want = (open_checkpoint(each).tensors for each in (folder, twin))
    for name in [(0, "query"), (0, "down")]:
        np.testing.assert_array_equal(dequantize(got[name].read()), want[name].read())


def unlabelled(scheme, folder, **options):
    write_hugging_face(folder, SMALL, scheme=scheme, **options)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]["checkpoint_format"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("bits", "label"), [(4, None), (4, "gptq"), (3, None), (8, None)])
def test_symmetric_gptq_in_the_second_format_need_not_say_so(tmp_path, bits, label):
    scheme = schemes.gptq(bits, version="gptq_v2")
    twin = write_hugging_face(tmp_path / "floats", SMALL, scheme=scheme.as_floats)
    assert_same_weights(restate(unlabelled(scheme, tmp_path / "packed"), {"checkpoint_format": label}), twin)


@pytest.mark.parametrize("words", [slice(1, 2), slice(None)], ids=["in a matrix", "between matrices"])
def test_symmetric_gptq_may_not_mix_the_formats(tmp_path, words):
    def spoil(tensors):
        tensors[f"{EXPERT}.qzeros"] = tensors[f"{EXPERT}.qzeros"].copy()
        tensors[f"{EXPERT}.qzeros"][0, words] = 0x77777777

    with pytest.raises(CheckpointError, match=f"{EXPERT}.qzeros holds the zero point 7"):
        moejax.load(unlabelled(schemes.gptq(version="gptq_v2"), tmp_path, edit=spoil))


def test_gptqmodels_own_file_gives_what_the_config_lacks(tmp_path):
    scheme = schemes.gptq(sym=False, version="gptq_v2")
    own = unlabelled(scheme, tmp_path / "packed") / "quantize_config.json"
    own.write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert own.name in select_files("", ["config.json", own.name], None)
    assert_same_weights(own.parent, write_hugging_face(tmp_path / "floats", SMALL, scheme=scheme.as_floats))
    with pytest.raises(CheckpointError, match=r"gives the format gptq, and quantize_config\.json gptq_v2"):
        open_checkpoint(restate(own.parent, {"checkpoint_format": "gptq"}))
    own.write_text(json.dumps({"rotation": "hadamard"}))
    with pytest.raises(CheckpointError, match=r"quantize_config\.json: rotation is 'hadamard'"):
        open_checkpoint(own.parent)


def test_an_mlx_module_may_ask_for_quantized_activations(tmp_path):
    write_hugging_face(tmp_path, SMALL, scheme=schemes.mlx())
    with pytest.warns(UserWarning, match=r"quantized activations \(quantize_input\)"):
        open_checkpoint(restate(tmp_path, {"lm_head": {"group_size": 32, "quantize_input": True}}))


def test_an_mlx_module_that_the_config_does_not_list_is_read_by_its_shapes(tmp_path):
    write_hugging_face(tmp_path, SMALL, scheme=schemes.mlx())
    restate(tmp_path, {"model.layers.0.mlp.gate": None})
    with pytest.warns(UserWarning, match=r"mlp\.gate holds 8 bits in groups of 64"):
        assert open_checkpoint(tmp_path).tensors[0, "router"].type_name == "AFFINE8_G64"


@pytest.mark.parametrize(
    ("scheme", "change", "complaint"),
    [
        (schemes.gptq(), {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; moejax supports awq, comp"),
        (schemes.gptq(), {"bits": 5}, "quantization_config.bits is 5"),
        (schemes.gptq(), {"group_size": 16}, "group_size is 16"),
        (schemes.gptq(), {"group_size": 64}, "q_proj.scales is F16 of shape (1, 256), where"),
        (schemes.gptq(), {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (schemes.gptq(), {"format": "gptq_v2"}, "checkpoint_format and format disagree: gptq, gptq_v2"),
        (schemes.gptq(), {"checkpoint_format": "gptq_v2"}, "qzeros holds the zero point 7, where sym and the format"),
        (schemes.gptq(), {"method": "paroquant"}, "method is 'paroquant'; moejax supports gptq"),
        (schemes.gptq(), {"is_marlin_format": True}, "is_marlin_format is True"),
        (schemes.gptq(), {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (schemes.gptq(), {"rotation": "hadamard"}, "rotation is 'hadamard', and moejax does not implement it"),
        (schemes.gptq(), {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "dynamic..*.adapter is"),
        (schemes.gptq(), {"dynamic": {"(": {}}}, "dynamic cannot be matched"),
        (schemes.awq(), {"version": "gemv"}, "version is 'gemv'; moejax supports gemm"),
        (schemes.awq(), {"backend": "llm-awq"}, "backend is llm-awq"),
        (schemes.awq(), {"bits": 8}, "bits is 8"),
        (schemes.compressed(), {"format": "marlin-24"}, "format is 'marlin-24'"),
        (schemes.compressed(), {"format": "dense"}, "format is 'dense'"),
        (schemes.compressed(), group(format="mxfp4-pack-quantized"), "g.format is 'mxfp4-pack-quantized'"),
        (schemes.compressed(), group(INT4 | {"type": "codebook"}), "g.weights.type is 'codebook'"),
        (schemes.compressed(), group(INT4 | {"num_bits": 7}), "num_bits is 7"),
        (schemes.compressed(), group(INT4 | {"dynamic": True}), "g.weights.dynamic is True"),
        (schemes.compressed(), group(INT4 | {"strategy": "token"}), "strategy is 'token'"),
        (schemes.compressed(), group(INT4 | {"actorder": "other"}), "actorder is 'other'"),
        (schemes.compressed(), group({"type": "float", "symmetric": False}, format="float-quantized"), "symmetric is"),
        (schemes.compressed(), group(targets=["re:.*mlp"]), "has no target for model.layers.0.self_attn.q_proj"),
        (schemes.compressed(), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format is"),
        (schemes.compressed(), transform("weight_input", "input"), "R.apply.1.location is 'input'"),
        (schemes.compressed(), {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config is"),
        (schemes.compressed(4, 32, actorder="group"), group(INT4 | {"group_size": 32}), "which by actorder"),
        (schemes.gptq(4, 32, desc_act=True), {"desc_act": False}, "g_idx reorders the columns, which by desc_act"),
        (schemes.nvfp4(), {"quant_algo": "NVFP4_AWQ", "pre_quant_scale": True}, "quant_algo is 'NVFP4_AWQ'"),
        (schemes.nvfp4(), {"pre_quant_scale": True}, "pre_quant_scale is True"),
        (schemes.nvfp4(), mixed(model="W4A8_AWQ"), "quantized_layers.model.quant_algo is 'W4A8_AWQ'"),
        (schemes.nvfp4(), mixed(lm_head="FP8"), "quantized_layers leaves out model.layers.0.self_attn.q_proj"),
        (schemes.nvfp4(), {"group_size": 32}, "group_size is 32"),
        (schemes.fp8(), {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (schemes.fp8(), {"weight_block_size": [0, 128]}, "weight_block_size is [0, 128]"),
        (schemes.fp8(), {"weight_block_size": None}, "q_proj.weight_scale_inv is F32 of shape (2, 1), where"),
        (schemes.fp8(), None, "has type F8_E4M3, where F32 or F16 or BF16 is needed"),
        (schemes.mlx(), None, "config.json names no quantization"),
        (schemes.mlx(), {"hadamard": True}, "quantization.hadamard is True"),
        (schemes.mlx(), {"lm_head": {"rotation": 64}}, "quantization.lm_head.rotation is 64"),
        (schemes.mlx(), {"lm_head": {"global_scale": True}}, "has no global_scale beside it"),
        (schemes.mlx(), {"mode": "int3"}, "quantization.mode is 'int3'"),
        (
            schemes.mlx(),
            {"bits": 2, "group_size": 64},
            "means 4 bits in groups of 32 (affine), where config.json gives 2",
        ),
        (schemes.mlx(), {"lm_head": {"bits": 8}}, "gives 8 bits in groups of 64"),
        (schemes.mlx(), {"lm_head": False}, "says that it is not quantized"),
    ],
)
def test_a_quantization_that_is_unknown_or_not_as_stated(tmp_path, scheme, change, complaint):
    with pytest.raises(CheckpointError, match=re.escape(complaint)):
        moejax.load(restate(write_hugging_face(tmp_path, SMALL, scheme=scheme), change))


@pytest.mark.parametrize(
    ("scheme", "change"),
    [
        (schemes.gptq(), {"damp_percent": 0.01, "true_sequential": True, "meta": {"uri": "x"}, "rotation": None}),
        (schemes.awq(), {"backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["mlp.gate", "gate"]}),
        (schemes.compressed(), transform("weight_input", "weight_output") | {"sparsity_config": {"format": "dense"}}),
    ],
)
def test_settings_that_change_no_weight_pass_in_silence(tmp_path, scheme, change):
    with warnings.catch_warnings(action="error"):
        tensors = open_checkpoint(restate(write_hugging_face(tmp_path, SMALL, scheme=scheme), change)).tensors
    assert tensors[0, "gate"].type_name in FORMATS


@pytest.mark.parametrize(
    ("scheme", "key", "entries"),
    [
        (schemes.awq(), "modules_to_not_convert", ["self_attn"]),
        (schemes.awq(), "modules_to_not_convert", [r"model\.layers\.\d+\.self_attn"]),
        (schemes.awq(), "modules_to_not_convert", ["*.self_attn.*"]),
        (schemes.fp8(), "ignored_layers", ["model.layers.0.self_attn."]),
        (schemes.gptq(), "dynamic", {"+:.*mlp": {}, "-:model": {}}),
        (schemes.compressed(), "ignore", ["re:.*[qkvo]_proj$"]),
        (schemes.nvfp4(), "ignore", ["lm_head", "*.self_attn*"]),
    ],
)
def test_modules_that_are_listed_must_be_floats(tmp_path, scheme, key, entries):
    def but_attention(name, values):
        return (schemes.FLOATS if "attn" in name else scheme).pack(name, values)

    for name, own in {"right": scheme._replace(pack=but_attention), "wrong": scheme}.items():
        restate(write_hugging_face(tmp_path / name, SMALL, scheme=own), {key: entries})
    tensors = open_checkpoint(tmp_path / "right").tensors
    assert (tensors[0, "key"].type_name, tensors[0, "up"].type_name in FORMATS) == ("F32", True)
    with pytest.raises(CheckpointError, match=f"{key} says that model.layers.0.self_attn.q_proj is not quantized"):
        open_checkpoint(tmp_path / "wrong")


@pytest.mark.parametrize(
    ("scheme", "change", "sign"),
    [
        (schemes.fp8(), {"activation_scheme": "dynamic"}, "activation_scheme"),
        (schemes.compressed(), group(input_activations={"num_bits": 8}), "input_activations"),
        (schemes.compressed(), {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (schemes.nvfp4(), {"quant_algo": "NVFP4"}, "quant_algo"),
        (schemes.nvfp4(), {"group_size": 16}, r".*_scale"),
    ],
)
def test_the_user_is_told_once_that_activations_are_not_quantized(tmp_path, scheme, change, sign):
    names = f"{EXPERT}.input_scale", "model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.v_proj.v_scale"
    write_hugging_face(
        tmp_path, SMALL, scheme=scheme, edit=lambda own: own.update(dict.fromkeys(names, np.ones(1, "f")))
    )
    with pytest.warns(UserWarning, match=rf"quantized activations \({sign}\)") as told:
        moejax.load(restate(tmp_path, change))
    assert len(told) == 1


@pytest.mark.parametrize(
    ("scheme", "plane", "value", "complaint"),
    [
        (schemes.nvfp4(), "pre_quant_scale", np.ones(128, "f"), "has no place"),
        (
            schemes.gptq(4, 32, desc_act=True),
            "g_idx",
            np.arange(128, dtype="i") // 33,
            "does not put 32 columns in each",
        ),
    ],
)
def test_a_tensor_that_would_change_the_values_is_not_passed_over(tmp_path, scheme, plane, value, complaint):
    write_hugging_face(
        tmp_path, SMALL, scheme=scheme, edit=lambda tensors: tensors.update({f"{EXPERT}.{plane}": value})
    )
    with pytest.raises(CheckpointError, match=f"{EXPERT}.{plane} {complaint}"):
        moejax.load(tmp_path)


def test_fused_experts_are_refused_in_a_format_that_has_them_apart(tmp_path):
    def experts_in_fp8(name, values):
        return (schemes.fp8() if "experts" in name else schemes.FLOATS).pack(name, values)

    write_hugging_face(tmp_path, SMALL, scheme=schemes.nvfp4()._replace(pack=experts_in_fp8), layout="fused")
    with pytest.raises(CheckpointError, match="gate_up_proj holds a layer's experts"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("left", [None, {"quant_algo": None}], ids=["nothing", "the method"])
def test_modelopts_own_file_is_downloaded_and_read_as_editors_save_it(tmp_path, left):
    restate(write_hugging_face(tmp_path, SMALL, scheme=schemes.nvfp4()), left)
    text = json.dumps({"quantization": {"quant_algo": "W4A16_NVFP4"}}, indent=2)
    (tmp_path / "hf_quant_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert "hf_quant_config.json" in select_files("", [path.name for path in tmp_path.iterdir()], None)
    assert open_checkpoint(tmp_path).tensors[0, "up"].type_name == "NVFP4"

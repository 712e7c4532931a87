"""Checkpoints packed by their own libraries, against transformers on those libraries' decoding. -s prints errors."""

import warnings

import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.quant import FORMATS, dequantize
from tests.support import peers
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
IDS = np.random.default_rng(0).integers(0, 300, 40).tolist()
CONFIG = LOPSIDED | {"mlp_only_layers": [1], "num_experts": 5, "num_key_value_heads": 2, "vocab_size": 320}


def compressed(*groups, ignore=("lm_head", "re:.*mlp.gate$"), **settings):
    groups = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    return "compressed_tensors", {"config_groups": groups, "ignore": ignore, **settings}


def integers(bits, group=None, **weights):
    return {"weights": {"num_bits": bits, "strategy": "group" if group else "channel", "group_size": group, **weights}}


def floats(**weights):
    return {"weights": {"type": "float", **weights}, "input_activations": {"type": "float", "strategy": "tensor"}}


W8A8 = {"input_activations": {"strategy": "token", "dynamic": True}}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": "float8_e4m3fn"}
NVFP4 = {"weights": FP4, "input_activations": FP4 | {"dynamic": "local"}}
EXCLUDED = {"exclude_modules": ["lm_head", "*.mlp.gate", "model.layers.1.self_attn*"], "group_size": 16}
DYNAMIC = {r"-:.*\.v_proj": {}, r"+:.*\.0\..*down": {"bits": 8, "group_size": 32}, ".*q_proj": {"desc_act": False}}
BY_MODULE = {
    "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    "model.layers": {"quant_algo": "FP8"},
}
USUAL = {
    "awq": ("awq", {"group_size": 128, "modules_to_not_convert": ["k_proj", "layers.1.mlp"]}),
    "gptq reordered": (
        "gptq", {"bits": 4, "group_size": 64, "desc_act": True, "sym": False, "lm_head": True, "dynamic": DYNAMIC}
    ),
    "fp8": ("fp8", {"modules_to_not_convert": ["model.layers.1.self_attn", r".*\.o_proj"]}),
    "modelopt": ("modelopt", {"quant_algo": "NVFP4", **EXCLUDED}),
    "mixed": compressed(
        integers(4, 32, symmetric=False),
        floats(strategy="channel") | {"targets": ["re:.*self_attn"]},
        NVFP4 | {"targets": ["re:.*down_proj"]},
        integers(8) | W8A8 | {"targets": ["model.layers.1.mlp.up_proj"]},
        integers(8, 64) | {"targets": ["Embedding"]},
    ),
}  # fmt: skip
OTHERS = {
    "awq 32": ("awq", {"group_size": 32}),
    "gptq": ("gptq", {"bits": 4, "group_size": 128, "desc_act": False}),
    "gptq 3 bits": ("gptq", {"bits": 3, "group_size": 128, "desc_act": False, "sym": False}),
    "gptq 3 bits reordered": ("gptq", {"bits": 3, "group_size": 32, "desc_act": True, "sym": False}),
    "gptq 2 bits": ("gptq", {"bits": 2, "group_size": 32, "desc_act": True, "sym": False}),
    "gptq by row": ("gptq", {"bits": 4, "group_size": -1, "desc_act": True}),
    "gptq v2": ("gptq", {"bits": 8, "group_size": -1, "desc_act": False, "sym": False, "format": "gptq_v2"}),
    "fp8 64 x 32": ("fp8", {"weight_block_size": [64, 32]}),
    "fp8 16 x 16": ("fp8", {"weight_block_size": [16, 16], "scale_fmt": "ue8m0"}),
    "fp8 1 x 256": ("fp8", {"weight_block_size": [1, 256]}),
    "modelopt in its own file": ("modelopt", {"quant_algo": "NVFP4", "own_file": True, **EXCLUDED}),
    "modelopt fp8": ("modelopt", {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", **EXCLUDED}),
    "modelopt mixed": ("modelopt", {"quant_algo": "MIXED_PRECISION", "quantized_layers": BY_MODULE, **EXCLUDED}),
    "int4": compressed(integers(4, 128, actorder="weight")),
    "int4 asymmetric": compressed(integers(4, 64, symmetric=False), dtype="float16"),
    "int4 by channel": compressed(integers(4, symmetric=False), dtype="float32"),
    "int3": compressed(integers(3, 128, symmetric=False)),
    "int8": compressed(integers(8, 128), ignore=[]),
    "int8 asymmetric": compressed(integers(8, symmetric=False)),
    "int8 in bytes": compressed(integers(8) | W8A8),
    "int8 in bytes asymmetric": compressed(integers(8, symmetric=False, strategy="tensor") | W8A8),
    "fp8 by tensor": compressed(floats(strategy="tensor")),
    "fp8 by channel": compressed(floats(strategy="channel")),
    "fp8 by block": compressed(floats(strategy="block", block_structure=[96, 64])),
    "nvfp4": compressed(NVFP4),
}


def packed_by_libraries(folder, cases):
    source = write_hugging_face(folder / "source", CONFIG)
    results = peers.packers("pack_and_score", source=source, folder=folder, ids=IDS, cases=cases)
    return {name: (folder / name, result["logits"], result["modules"]) for name, result in results.items()}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return packed_by_libraries(tmp_path_factory.mktemp("usual"), USUAL)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return packed_by_libraries(tmp_path_factory.mktemp("others"), OTHERS)


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)])
def test_weights_and_logits_are_the_librarys(request, name):
    folder, want, modules = request.getfixturevalue("usual" if name in USUAL else "others")[name]
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*quantized activations")
        packed, decoded = (open_checkpoint(folder / side).tensors for side in ("packed", "decoded"))
        exact, fast = (moejax.load(folder / "packed", backend=backend) for backend in ("reference", "cpu"))
    assert sum((t.type_name in FORMATS) * (1, *t.shape)[-3] for t in packed.values() if len(t.shape) > 1) == modules > 9
    for key, tensor in packed.items():
        np.testing.assert_allclose(dequantize(tensor.read()), decoded[key].read(), rtol=1e-6, err_msg=str(key))
    errors = nmse(exact.logits(IDS), want), np.median(nmse(fast.logits(IDS), want, axis=-1))
    print(f"{name}: reference {errors[0]:.1e}, fast median {errors[1]:.1e}")
    assert errors[0] < 1e-6
    assert errors[1] < 3e-3

"""MLX, FP8 and GPTQ checkpoints, against float checkpoints of the same values."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.quant import dequantize
from moejax.quant.packed import type_name
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 21)
SMALL = LOPSIDED | {"num_hidden_layers": 1, "num_experts": 5, "moe_intermediate_size": 384}
RAGGED = SMALL | {"hidden_size": 160, "moe_intermediate_size": 288}
EXPERT = "model.layers.0.mlp.experts.2.up_proj"


def both(folder, config, scheme, **settings):
    arms = {"packed": scheme, "floats": scheme.as_floats}
    return [write_hugging_face(folder / name, config, scheme=arm, **settings) for name, arm in arms.items()]


@pytest.mark.parametrize(
    ("scheme", "config", "layout", "held_as"),
    [
        (schemes.mlx(3, 64), SMALL, "stacked", "AFFINE3_G64"),
        (schemes.mlx(6, 128, np.float16), SMALL, "separate", "AFFINE6_G128_F16"),
        (schemes.fp8(jnp.bfloat16), SMALL, "separate", "FP8_BLOCK"),
        (schemes.fp8(), RAGGED, "fused", "FP8_BLOCK"),
        (schemes.fp8(), RAGGED, "transposed", "FP8_BLOCK"),
        (schemes.gptq(), SMALL, "separate", "AFFINE4_G128_F16"),
        (schemes.gptq(), RAGGED, "separate", "AFFINE4_G32_F16"),
        (schemes.gptq(4, 32, sym=False), SMALL, "separate", "AFFINE4_G32_F32"),
        (schemes.gptq(8, -1, sym=False, version="gptq_v2"), SMALL, "separate", "AFFINE8_G128_F32"),
        (schemes.gptq(2, 256), SMALL, "separate", "AFFINE2_G128_F16"),
    ],
)
def test_every_weight_and_every_devices_share_of_it(tmp_path, scheme, config, layout, held_as):
    packed, floats = map(open_checkpoint, both(tmp_path, config, scheme, layout=layout, shards=2))
    assert packed.tensors[0, "down"].type_name == held_as
    splits = packed.outline.splits("cpu", 3)
    for name, spec in packed.outline.specs.items():
        for part in [None, *(splits.parts(spec, None) or ())]:
            got, want = (dequantize(side.tensors[name].read(part)) for side in (packed, floats))
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("scheme", "config"),
    [(schemes.mlx(), SMALL), (schemes.fp8(), RAGGED), (schemes.gptq(), SMALL)],
    ids=["mlx", "fp8", "gptq"],
)
@pytest.mark.slow
def test_they_run_and_are_saved_packed(tmp_path, scheme, config):
    packed, floats = both(tmp_path, config, scheme)
    want, lm = moejax.load(floats).logits(IDS), moejax.load(packed, backend="cpu")
    assert np.median(nmse(lm.logits(IDS), want, axis=-1)) < 1e-3
    assert re.match("AFFINE4|FP8", type_name(lm.model.weights()[0, "up"]))
    assert type_name(lm.model.weights()[0, "router"]) == "F32"
    lm.save(tmp_path / "saved")
    for source in (packed, tmp_path / "saved"):
        assert nmse(moejax.load(source, backend="reference").logits(IDS), want) < 1e-9


def restate(folder, change):
    config = json.loads((folder / "config.json").read_text())
    key = next(key for key in config if key.startswith("quantization"))
    (folder / "config.json").write_text(json.dumps(config | {key: change and config[key] | change}))


def test_an_mlx_module_that_the_config_does_not_list_is_read_by_its_shapes(tmp_path):
    write_hugging_face(tmp_path, SMALL, scheme=schemes.mlx())
    restate(tmp_path, {"model.layers.0.mlp.gate": None})
    with pytest.warns(UserWarning, match=r"mlp\.gate holds 8 bits in groups of 64"):
        assert open_checkpoint(tmp_path).tensors[0, "router"].type_name == "AFFINE8_G64"


@pytest.mark.parametrize(
    ("scheme", "change", "complaint"),
    [
        *(
            (schemes.gptq(), {"quant_method": name}, f"quant_method is '{name}'; moejax supports fp8, gptq")
            for name in ("awq", "compressed-tensors", "bitsandbytes")
        ),
        (schemes.gptq(), {"bits": 3}, "quantization_config.bits is 3"),
        (schemes.gptq(), {"group_size": 16}, "group_size is 16"),
        (schemes.gptq(), {"group_size": 64}, "q_proj.scales is F16 of shape (2, 768), where"),
        (schemes.gptq(), {"desc_act": True}, "desc_act is true"),
        (schemes.gptq(), {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (schemes.gptq(sym=False), {"sym": True}, "where sym in the config gives 8"),
        (schemes.fp8(), {"weight_block_size": None}, "weight_block_size is None"),
        (schemes.fp8(), None, "has type F8_E4M3, where F32 or F16 or BF16 is needed"),
        (schemes.mlx(), None, "config.json names no quantization"),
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
    restate(write_hugging_face(tmp_path, SMALL | {"num_experts": 3}, scheme=scheme), change)
    with pytest.raises(CheckpointError, match=re.escape(complaint)):
        moejax.load(tmp_path)


def test_gptq_columns_out_of_order_are_refused_whatever_the_config_says(tmp_path):
    def reverse(tensors):
        tensors[f"{EXPERT}.g_idx"] = tensors[f"{EXPERT}.g_idx"][::-1]

    with pytest.raises(CheckpointError, match=f"{EXPERT}.g_idx reorders the columns"):
        moejax.load(write_hugging_face(tmp_path, SMALL, scheme=schemes.gptq(), edit=reverse))

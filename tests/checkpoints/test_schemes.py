"""Packed safetensors checkpoints, against float checkpoints of the same values."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.hugging_face.safetensors_file import read_safetensors
from moejax.kernels.dispatch import LAYOUTS
from moejax.kernels.memory import held_bytes
from moejax.quant import dequantize
from moejax.quant.packed import type_name, without_extras
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 21)
SMALL = LOPSIDED | {"num_hidden_layers": 1, "num_experts": 5, "moe_intermediate_size": 384}
RAGGED = SMALL | {"hidden_size": 160, "moe_intermediate_size": 288}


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
        (schemes.fp8(block=(48, 32)), RAGGED, "separate", "FP8_BLOCK32"),
        (schemes.fp8(block=(48, 64)), RAGGED, "transposed", "FP8_BLOCK16"),
        (schemes.fp8(block=None), RAGGED, "separate", "FP8_BLOCK"),
        (schemes.gptq(), SMALL, "separate", "INT4_G128_F16"),
        (schemes.gptq(3, sym=False, desc_act=True), RAGGED, "separate", "INT3_G32_F16"),
        (schemes.gptq(8, -1, sym=False, version="gptq_v2"), SMALL, "separate", "INT8_G128_F16"),
        (schemes.gptq(2, 256), SMALL, "separate", "INT2_G128_F16"),
        (schemes.awq(64), SMALL, "separate", "INT4_G64_F16"),
        (schemes.compressed(4, 32, symmetric=False, actorder="group"), SMALL, "separate", "INT4_G32_F16"),
        (schemes.nvfp4(), SMALL, "separate", "NVFP4"),
    ],
)
@pytest.mark.slow
def test_every_weight_and_every_devices_share_of_it(tmp_path, scheme, config, layout, held_as):
    packed, floats = map(open_checkpoint, both(tmp_path, config, scheme, layout=layout, shards=2))
    assert packed.tensors[0, "down"].type_name == held_as
    splits = packed.outline.splits("cpu", 3)
    for name, spec in packed.outline.specs.items():
        for part in [None, *(splits.parts(spec, None) or ())]:
            got, want = packed.tensors[name].read(part), floats.tensors[name].read(part)
            if part and part.axis and (order := getattr(got, "column_order", None)) is not None:
                got, want = without_extras(got), floats.tensors[name].read()[:, order[part.indices]]
            np.testing.assert_allclose(dequantize(got), want, rtol=1e-6, atol=1e-7)


def test_nvfp4_goes_to_gguf_as_it_is(tmp_path):
    packed, floats = both(tmp_path, SMALL, schemes.nvfp4())
    moejax.load(packed).save(tmp_path / "model.gguf")
    for role in ("query", "down"):
        got, want = (open_checkpoint(path).tensors[0, role] for path in (tmp_path / "model.gguf", floats))
        assert got.type_name == "NVFP4"
        np.testing.assert_allclose(dequantize(got.read()), want.read(), rtol=1e-6)


def test_fp8_blocks_that_no_format_has_are_decoded_with_a_warning(tmp_path):
    packed, floats = both(tmp_path, RAGGED, schemes.fp8(block=(7, 100)))
    with pytest.warns(UserWarning, match="19 matrices are held as float32"):
        got = open_checkpoint(packed).tensors[0, "up"].read()
    np.testing.assert_allclose(got, open_checkpoint(floats).tensors[0, "up"].read(), rtol=1e-6)


@pytest.mark.parametrize(
    "scheme",
    [schemes.awq(32), schemes.gptq(2, -1), schemes.compressed(4, 32), schemes.fp8(block=(32, 32)), schemes.nvfp4()],
    ids=["awq", "gptq", "compressed", "fp8", "nvfp4"],
)
def test_a_matrix_takes_little_more_memory_than_its_planes(tmp_path, scheme):
    write_hugging_face(tmp_path, SMALL, scheme=scheme)
    in_file = sum(tensor.size for tensor in read_safetensors(tmp_path) if "q_proj" in tensor.name)
    query = open_checkpoint(tmp_path).tensors[0, "query"]
    assert max(held_bytes(backend, query.type_name, query.shape) for backend in LAYOUTS) <= 1.15 * in_file


@pytest.mark.parametrize(
    ("scheme", "config"),
    [(schemes.mlx(), SMALL), (schemes.fp8(), RAGGED), (schemes.nvfp4(), SMALL)],
    ids=["mlx", "fp8", "nvfp4"],
)
@pytest.mark.slow
def test_they_run_and_are_saved_packed(tmp_path, scheme, config):
    packed, floats = both(tmp_path, config, scheme)
    want, lm = moejax.load(floats).logits(IDS), moejax.load(packed, backend="cpu")
    assert np.median(nmse(lm.logits(IDS), want, axis=-1)) < 1e-3
    assert re.match("AFFINE4|FP8|NVFP4", type_name(lm.model.weights()[0, "up"]))
    assert type_name(lm.model.weights()[0, "router"]) == "F32"
    lm.save(tmp_path / "saved")
    for source in (packed, tmp_path / "saved"):
        assert nmse(moejax.load(source, backend="reference").logits(IDS), want) < 1e-9

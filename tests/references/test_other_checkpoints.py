"""Checkpoints that mlx-lm and transformers write themselves, against their own logits. With -s, errors are printed."""

import warnings

import numpy as np
import pytest

import moejax
from tests.support import peers
from tests.support.folders import text_config, write_hugging_face
from tests.support.models import LOPSIDED, VARIANTS, VL
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
exhaustive = pytest.mark.exhaustive
IDS = np.random.default_rng(0).integers(0, 300, 521).tolist()
MLX_NEEDS = {"decoder_sparse_step": 1, "mlp_only_layers": [], "attention_bias": False}
MIXED = {
    "mlp.gate": {"bits": 8, "group_size": 64},
    "down_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    "q_proj": {"bits": 2, "group_size": 128},
    "k_proj": {"bits": 8, "group_size": 32},
    "v_proj": False,
    "o_proj": {"bits": 5, "group_size": 32},
    "up_proj": {"bits": 3, "group_size": 64},
    "lm_head": {"bits": 6, "group_size": 64},
}


def assert_gives(want, folder, ids):
    with warnings.catch_warnings(action="error"):
        exact = nmse(moejax.load(folder, backend="reference", dtype="float32").logits(ids), want)
    fast = np.median(nmse(moejax.load(folder, backend="cpu").logits(ids), want, axis=-1))
    print(f"reference {exact:.1e}, fast median {fast:.1e}")
    assert exact < 1e-6
    assert fast < 3e-3


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        pytest.param(VARIANTS["interleaved"], {"mode": "affine", "widths": MIXED}, id="mixed"),
        *(pytest.param(LOPSIDED, {"mode": mode}, id=mode) for mode in ("mxfp4", "nvfp4", "mxfp8")),
        pytest.param(LOPSIDED, {"mode": "nvfp4", "global_scale": True}, id="global scale"),
        pytest.param(VL, {"bits": 4, "dtype": "float16"}, id="vl"),
        pytest.param(VARIANTS["granite"], {"bits": 4, "dtype": "float32"}, id="granite", marks=exhaustive),
        pytest.param(VARIANTS["dense"], {"bits": 4}, id="dense", marks=exhaustive),
        pytest.param(LOPSIDED, {}, id="floats", marks=exhaustive),
        *(
            pytest.param(LOPSIDED, {"bits": bits, "group_size": group}, id=f"{bits}x{group}", marks=exhaustive)
            for bits in (1, 2, 3, 4, 5, 6, 8)
            for group in (32, 64, 128)
        ),
    ],
)
def test_logits_equal_mlx_lms(tmp_path, config, settings):
    ids, folder = IDS if "widths" in settings else IDS[:40], tmp_path / "mlx"
    source = write_hugging_face(tmp_path / "source", MLX_NEEDS | config, layout="transposed" if config is VL else None)
    assert_gives(peers.mlx("write_and_score", source=source, folder=folder, ids=ids, **settings), folder, ids)


@pytest.mark.parametrize("kind", ["vl", "omni", pytest.param("thinker", marks=exhaustive)])
def test_multimodal_text_decoders_equal_transformers(rng, tmp_path, kind):
    folders = [tmp_path / "original", tmp_path / "version 5"]
    inputs = {
        "embeddings": rng.normal(size=(40, 256)),
        "positions": rng.integers(0, 300, (3, 40)),
        "deepstack": rng.normal(size=(1, 40, 256)),
    }
    lists = {name: array.tolist() for name, array in inputs.items()}
    wanted = peers.transformers("write_multimodal", kind=kind, text=text_config(VL), folders=folders, ids=IDS, **lists)
    for folder in folders:
        lm = moejax.load(folder, backend="reference", dtype="float32")
        errors = nmse(lm.logits(IDS), wanted[0]), nmse(lm.model(**inputs).logits, wanted[1])
        print(kind, errors)
        assert max(errors) < 1e-6

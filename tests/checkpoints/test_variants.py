"""Formats and routers that the usual files do not have."""

import json

import numpy as np
import pytest

import moejax
from moejax import RouterConfig
from tests.support.folders import write_hugging_face
from tests.support.models import (
    LOPSIDED,
    tensor_table,
    tensor_values,
    write_gguf,
    write_with,
)
from tests.support.numpy_model import forward
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 21)
EXACT = {"backend": "reference", "dtype": "float32"}


def test_a_file_of_many_types(tmp_path):
    path, want = (
        write_gguf(tmp_path / "model.gguf", mix="exotic"),
        forward(LOPSIDED, tensor_values(LOPSIDED, "exotic"), IDS),
    )
    assert len(moejax.checkpoints.open_checkpoint(path).summary()["types"]) >= 10
    assert np.median(nmse(moejax.load(path).logits(IDS), want, axis=-1)) < 1e-3


@pytest.mark.slow
def test_nvfp4s_scales_for_each_matrix(rng, tmp_path):
    values, extras = tensor_values(LOPSIDED, "NVFP4"), {}
    for name, _, shape in tensor_table(LOPSIDED):
        if len(shape) > 1 and not name.endswith("gate_inp"):
            extras[f"{name}.scale"] = scale = rng.uniform(0.5, 1.5, shape[:-2] or 1).astype(np.float32)
            extras[f"{name}.input_scale"] = 7 * scale
            values[name] *= scale.reshape(*shape[:-2], 1, 1)
    path, want = write_with(tmp_path / "model.gguf", "NVFP4", extras), forward(LOPSIDED, values, IDS)
    with pytest.warns(UserWarning, match="quantized activations"):
        exact, fast = moejax.load(path, **EXACT), moejax.load(path)
    assert nmse(exact.logits(IDS), want) < 1e-9
    assert np.median(nmse(fast.logits(IDS), want, axis=-1)) < 1e-3


def test_both_file_formats_select_a_router(rng, tmp_path):
    biases = rng.normal(0, 0.3, (2, 10)).astype(np.float32)

    def route(logits, layer):
        scores = 1 / (1 + np.exp(-logits))
        keys = (scores + biases[layer]).reshape(-1, 2, 5)
        worse = np.sort(keys)[..., -2:].sum(-1).argmin(-1)
        keys[np.arange(len(keys)), worse] = -np.inf
        shares = np.where(keys.reshape(-1, 10) >= np.sort(keys.reshape(-1, 10))[:, [-3]], scores, 0)
        return 2.5 * shares / shares.sum(-1, keepdims=True)

    def settings(writer):
        for key, value in {"gating_func": 2, "group_count": 2, "group_used_count": 1}.items():
            writer.add_uint32(f"qwen3moe.expert_{key}", value)
        writer.add_expert_weights_scale(2.5)

    extras = {f"blk.{layer}.exp_probs_b.bias": bias for layer, bias in enumerate(biases)}
    named = {f"model.layers.{layer}.mlp.gate.e_score_correction_bias": bias for layer, bias in enumerate(biases)}
    keys = {"scoring_func": "sigmoid", "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
    folder = write_hugging_face(tmp_path / "folder", LOPSIDED | keys, edit=lambda tensors: tensors.update(named))
    for source in (write_with(tmp_path / "model.gguf", "F32", extras, settings), folder):
        lm = moejax.load(source, **EXACT)
        assert lm.config.router == RouterConfig(scoring="sigmoid", biased=True, scale=2.5, groups=2)
        assert nmse(lm.logits(IDS), forward(LOPSIDED, tensor_values(LOPSIDED), IDS, route=route)) < 1e-9
    with pytest.raises(moejax.MoejaxError, match="5 experts in a token's groups"):
        lm.route(experts_per_token=6)
    (folder / "config.json").write_text(json.dumps(LOPSIDED | {"scoring_func": "tanh"}))
    with pytest.raises(moejax.CheckpointError, match="scoring_func is 'tanh'"):
        moejax.load(folder)

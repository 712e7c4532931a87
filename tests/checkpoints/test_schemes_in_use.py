"""Research on packed safetensors, in which each expert has its own zero points, scale or order of columns.

Each result is compared with that of a float checkpoint of the same values, on one device.
"""

import numpy as np
import optax
import pytest

import moejax
from moejax.quant import FORMATS
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED
from tests.support.weights import nmse

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
IDS = np.random.default_rng(1).integers(0, 300, 34)
# Two devices split every matrix, some by rows and some by columns, and have a spare place for an expert.
CONFIG = LOPSIDED | {
    "hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 512,
    "moe_intermediate_size": 64, "num_experts": 5, "num_experts_per_tok": 2, "mlp_only_layers": [0],
}  # fmt: skip
MESH = {"mesh": {"expert": 2}, "placement": [1, 0, 1, 1, 0]}
SCHEMES = {
    "gptq": schemes.gptq(4, 32, sym=False, desc_act=True, head=True),
    "awq": schemes.awq(32),
    "compressed": schemes.compressed(8, 32, symmetric=False, actorder="group"),
    "fp8": schemes.fp8(block=(32, 32)),
    "nvfp4": schemes.nvfp4(),
}
CASES = [
    pytest.param((name, backend, site), id=f"{name}-{backend}{'-mesh' if site else ''}", marks=mark)
    for name in SCHEMES
    for backend, site in [("reference", MESH), ("cpu", MESH), ("cpu", {})]
    for mark in [slow if (name, site) == ("gptq", {}) else exhaustive]
]


@pytest.fixture(scope="module", params=CASES)
def models(request, tmp_path_factory):
    name, backend, site = request.param
    packed, floats = (
        write_hugging_face(tmp_path_factory.mktemp(name), CONFIG, scheme=scheme)
        for scheme in (SCHEMES[name], SCHEMES[name].as_floats)
    )
    return moejax.load(packed, backend=backend, **site), moejax.load(floats, backend="cpu")


def assert_alike(got, want):
    assert got.types["blk.1.ffn_down_exps.weight"] in FORMATS
    errors = nmse(got.logits(IDS), want.logits(IDS), axis=-1)
    if got.model.runtime.kernels.backend == "reference":
        assert errors.max() < 1e-8
    else:
        assert np.median(errors) < 1e-3


def assert_same_tensors(got, want):
    jointly = got.tensors("."), want.tensors(".")
    for name in jointly[1]:
        np.testing.assert_allclose(*(tensors[name] for tensors in jointly), rtol=1e-6, atol=1e-7, err_msg=name)


def test_running_and_saving(models, tmp_path):
    lm, floats = models
    splits = lm.model.runtime.partition.splits
    assert splits.devices == 1 or {"head", "query", "output", "up", "down"} <= splits.roles
    assert_alike(lm, floats)
    greedy = {"max_tokens": 3, "temperature": 0}
    assert lm.generate(IDS[:5], **greedy).token_ids == floats.generate(IDS[:5], **greedy).token_ids
    lm.save(tmp_path / "saved")
    lm.save(tmp_path / "exported", "safetensors", dtype="float32")
    for again in (lm, moejax.load(tmp_path / "saved", mesh={"expert": 2}), moejax.load(tmp_path / "exported")):
        assert_same_tensors(again, floats)


def test_pruning_and_editing(models):
    pruned = [lm.prune([(1, 0), (1, 3)]) for lm in models]
    assert_same_tensors(*pruned)
    edited = [lm.edit("expert_hidden", lambda x, at: x * np.arange(64) / 20) for lm in pruned]
    assert_alike(*edited)
    assert nmse(edited[1].logits(IDS), pruned[1].logits(IDS)) > 0.01


def test_lora(models):
    """Plain descent, since Adam would magnify the rounding of gradients near zero."""
    tuned, want = (moejax.finetune(lm, IDS, steps=2, sequence_length=32, optimizer=optax.sgd(0.3)) for lm in models)
    assert nmse(want.logits(IDS), models[1].logits(IDS)) > 0.01
    assert_alike(tuned, want)
    merged = tuned.merge_adapter()
    for name in ("blk.0.ffn_down.weight", "blk.1.ffn_up_exps.weight"):
        base, a, b = map(np.asarray, tuned.tensors(name).values())
        np.testing.assert_allclose(merged.tensors(name)[name], base + 2 * b @ a, atol=1e-6)

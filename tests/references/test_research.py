"""Gradients and attention against transformers; adapters and pruned files in llama.cpp."""

import jax
import numpy as np
import optax
import pytest

import moejax
from tests.support import peers
from tests.support.adapters import write_lora
from tests.support.folders import write_hugging_face
from tests.support.granite import download
from tests.support.models import VARIANTS, write_gguf
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
IDS = np.random.default_rng(1).integers(0, 256, 65)


@pytest.mark.parametrize("backend", [pytest.param("reference", marks=pytest.mark.exhaustive), "cpu"])
def test_every_gradient_matches_transformers_with_the_auxiliary_loss(tmp_path, backend):
    folder = write_hugging_face(tmp_path / "model", VARIANTS["interleaved"] | {"mlp_only_layers": []})
    batch = [IDS[:33].tolist(), IDS[32:].tolist()]
    loss, balance = peers.transformers("gradients", folder=folder, ids=batch, balance_loss=0.5, saved_to=tmp_path / "g")
    keep_the_gradient = optax.stateless(
        lambda gradients, weights: jax.tree.map(lambda g, w: 1e6 * g - w, gradients, weights)
    )
    settings = {"lora_rank": 0, "batch_size": 2, "sequence_length": 32, "balance_loss": 0.5}
    tuned = moejax.finetune(moejax.load(folder, backend=backend), IDS, steps=1, optimizer=keep_the_gradient, **settings)
    (row,) = tuned.history.rows
    assert (row["loss"] + 0.5 * row["balance_loss"], row["balance_loss"]) == pytest.approx((loss, balance), rel=1e-5)
    want = moejax.load(tmp_path / "g").model.weights()
    worst = max(nmse(array / 1e6, want[name]) for name, array in tuned.model.weights().items())
    print("the largest NMSE of a gradient:", worst)
    assert worst < 1e-9


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=[pytest.mark.granite, pytest.mark.exhaustive])])
def test_attention_patterns_equal_transformers(tmp_path, trained):
    folder = download() if trained else write_hugging_face(tmp_path / "model", VARIANTS["plain"])
    lm = moejax.load(folder, backend="reference" if trained else "cpu")
    ids = (
        lm.tokenizer.encode("When Mary and John went to the shop, John gave a drink to " * 3)
        if trained
        else IDS.tolist()
    )
    want = np.swapaxes(peers.transformers("attention_patterns", folder=folder, ids=ids), 1, 2)
    worst = max(map(nmse, lm.trace(ids, record="attention")["attention"], want))
    print("the largest NMSE of a layer's patterns:", worst)
    assert worst < 1e-6


@pytest.mark.parametrize("variant", ["plain", "granite"])
def test_an_adapter_has_the_same_effect_in_llama_cpp(tmp_path, variant):
    config = VARIANTS[variant] | {"embedding_multiplier": 0.5, "logits_scaling": 16.0}  # or the layers hardly count
    path, saved = write_gguf(tmp_path / "model.gguf", config), tmp_path / "saved.gguf"
    write_lora(tmp_path / "given.gguf", VARIANTS[variant], only="attn" if variant == "granite" else "output")
    lm = moejax.load(path, adapter=tmp_path / "given.gguf")
    tuned = moejax.finetune(lm, IDS, steps=5, learning_rate=5e-3, targets=["attention", "experts", "router"])
    tuned.save_adapter(saved)
    assert peers.distance_from_llama_cpp(tuned, path, tmp_path, "--lora", saved) < 1e-6
    assert peers.distance_from_llama_cpp(lm, path, tmp_path, "--lora", saved) > 1e-3


def test_a_pruned_file_runs_in_llama_cpp(lm, tmp_path):
    (small := lm.prune(0.3)).save(tmp_path / "small.gguf")
    assert peers.distance_from_llama_cpp(small, tmp_path / "small.gguf", tmp_path) < 5e-3

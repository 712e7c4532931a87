"""Whole models through the public interface, beside the float32 reference. Without a card they are emulated, slowly."""

from functools import cache

import jax
import numpy as np
import pytest

import moejax
from moejax.api import model_loader
from tests.support.emulated_gpu import emulating
from tests.support.hybrids import FUSABLE, QWEN35, write_hybrid_gguf
from tests.support.models import LOPSIDED, write_gguf
from tests.support.tiny import Gained
from tests.support.weights import nmse

QWEN3 = LOPSIDED | {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
WRITERS = {
    "packed": lambda path: write_gguf(path, QWEN3, "Q4_K_M"),
    "floats": lambda path: write_gguf(path, LOPSIDED, "BF16"),
    "hybrid": lambda path: write_hybrid_gguf(path, QWEN35 | FUSABLE, "Q4_K_M"),
}
IDS = np.random.default_rng(1).integers(0, 256, 300)

HAS_CARD = jax.default_backend() == "gpu"
pytestmark = [pytest.mark.slow if HAS_CARD else pytest.mark.exhaustive, pytest.mark.parametrize("family", WRITERS)]


@pytest.fixture(scope="module", autouse=True)
def card(tmp_path_factory):
    if HAS_CARD:
        yield
        return
    with emulating("h100"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_loader, "devices_for", lambda backend: jax.devices())
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("verdicts")))
        yield


@pytest.fixture(scope="module")
def load_both(tmp_path_factory):
    @cache
    def load(family):
        path = WRITERS[family](tmp_path_factory.mktemp(family) / "model.gguf")
        return moejax.load(path, backend="gpu"), moejax.load(path, backend="reference", dtype="float32")

    return load


def assert_scored_as_the_reference_would(exact, replies):
    """By the median, since rounding changes a few tokens' experts."""
    errors = []
    for reply in replies:
        first, ids = len(reply.prompt_ids), reply.prompt_ids + reply.token_ids
        scores = np.asarray(jax.nn.log_softmax(exact.logits(np.pad(ids, (0, len(IDS) - len(ids))))))
        errors.extend(abs(reply.logprobs - scores[np.arange(first, len(ids)) - 1, reply.token_ids]))
    print(f"{len(errors)} log-probabilities are off by a median of {np.median(errors):.2g}")
    assert len(errors) >= 16
    assert np.median(errors) < 0.05


def test_logits(load_both, family):
    lm, exact = load_both(family)
    error = np.median(nmse(lm.logits(IDS), exact.logits(IDS), axis=-1))
    print(f"the logits have a median NMSE of {error:.2g}")
    assert error < 1e-3
    assert "reference" not in lm.kernels.values()


def test_generating(load_both, family):
    lm, exact = load_both(family)
    first, again = (lm.generate(IDS[:100], max_tokens=48, temperature=1, seed=0) for _ in range(2))
    assert_scored_as_the_reference_would(exact, [first])
    np.testing.assert_array_equal(first.logprobs, again.logprobs)  # a race would show here
    assert ("decode_layer" in lm.kernels) == (family != "floats")


def test_generating_with_a_swapped_module(load_both, family):
    lm, exact = (each.swap(r"layers\.0\.mlp$", Gained) for each in load_both(family))
    assert_scored_as_the_reference_would(exact, [lm.generate(IDS[:20], max_tokens=24, temperature=1, seed=0)])


def test_generating_a_batch(load_both, family):
    lm, exact = load_both(family)
    prompts = [IDS[length : 2 * length] for length in (3, 9, 17, 30, 41, 70)]
    assert_scored_as_the_reference_would(exact, lm.generate_batch(prompts, max_tokens=16, temperature=1, seed=0))


def test_samples_of_a_prompt_that_fills_more_than_a_page(load_both, family):
    lm, exact = load_both(family)
    (samples,) = lm.generate_batch([IDS[:270]], n=4, max_tokens=16, temperature=1, seed=0)
    assert_scored_as_the_reference_would(exact, samples)


def test_offloading(load_both, family, tmp_path):
    lm, exact = load_both(family)
    size = sum(array.nbytes for array in jax.tree.leaves(lm))
    offloaded = moejax.load(WRITERS[family](tmp_path / "model.gguf"), backend="gpu", memory=int(0.8 * size))
    assert sum(array.nbytes for array in jax.tree.leaves(offloaded)) <= 0.8 * size
    assert np.median(nmse(offloaded.logits(IDS), exact.logits(IDS), axis=-1)) < 1e-3
    assert_scored_as_the_reference_would(exact, [offloaded.generate(IDS[:100], max_tokens=24, temperature=1, seed=0)])
    assert offloaded.kernels["experts"].startswith("gpu and offloaded to cpu")


def test_fine_tuning(load_both, family):
    tuned, exact = (
        moejax.finetune(lm, IDS[:129].tolist(), steps=6, learning_rate=1e-3, schedule="constant")
        for lm in load_both(family)
    )
    losses, want = np.array(tuned.history.losses), np.array(exact.history.losses)
    print(f"the losses are {losses.round(3)}, and the reference's {want.round(3)}")
    assert want[-1] < want[0] - 0.2
    np.testing.assert_allclose(losses, want, atol=0.1 * (want[0] - want[-1]))
    assert (tuned.kernels["attention_gradient"], tuned.kernels["experts_gradient"]) == ("gpu", "gpu")
    assert "reference" not in tuned.kernels.values()
    assert_scored_as_the_reference_would(exact, [tuned.generate(IDS[:20], max_tokens=16, temperature=1, seed=0)])

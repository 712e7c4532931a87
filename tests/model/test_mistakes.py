"""The model is open to editing, so wrong shapes must get a message and never reach a kernel."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from moejax.kernels import ExpertChoice, Kernels, experts, matmul
from moejax.kernels.weight_gradient import weight_gradient
from tests.support.families import CONFIGS

SMALL = moejax.ModelConfig(
    vocabulary_size=50, hidden_size=48, layer_count=1, head_count=4, key_head_count=2, head_size=16,
    max_positions=64, expert_count=4, experts_per_token=2, expert_width=24,
)  # fmt: skip


@pytest.mark.parametrize("change", [{"head_size": 64}, {"head_size": 8}, {"key_head_count": 4}, {"layer_count": 2}])
def test_another_models_cache(change):
    with pytest.raises(MoejaxError, match="the cache has"):
        moejax.init(SMALL).model([1, 2], cache=moejax.init(replace(SMALL, **change)).cache(1, 8))


@pytest.mark.parametrize(
    ("role", "shape", "message"),
    [("down", (2, 48, 24), "down weight"), ("up", (4, 32, 48), "up weight"), ("gate", (3, 24, 48), "the router gives")],
)
def test_an_edited_expert_weight(role, shape, message):
    model = moejax.init(SMALL).model
    getattr(model.layers[0].mlp.experts, f"{role}_proj").set_value(jnp.ones(shape))
    with pytest.raises(MoejaxError, match=f"{message} has shape"):
        model([1, 2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda lm: lm.model([]), "at least one token"),
        (lambda lm: lm.model(3), "at least one token"),
        (lambda lm: lm.model([1, 2], positions=[0, 1, 2]), "positions has shape"),
        (lambda lm: lm.model(embeddings=jnp.ones((2, 47))), "embeddings has shape"),
        (lambda lm: lm.cache(1, -1), "capacity"),
        (lambda lm: lm.generate([1], temprature=1), "'temprature' is not supported.*temperature"),
        (lambda lm: moejax.init(SMALL, seed=-1), "seed"),
        (lambda lm: moejax.init(SMALL, dtype=3), "dtype '3'"),
        (lambda lm: moejax.init(replace(SMALL, expert_count=4096, expert_width=1 << 20)), "too large for memory"),
        (lambda lm: replace(SMALL, dense_layers=(7,)), "dense_layers"),
        (lambda lm: moejax.init(replace(SMALL, family="zz")), "family 'zz'"),
        (lambda lm: matmul(Kernels(), jnp.ones((3, 128)), [jnp.ones((8, 256))]), "weight has shape"),
    ],
)
def test_other_mistakes(mistake, message):
    with pytest.raises(MoejaxError, match=message):
        mistake(moejax.init(SMALL))


@pytest.mark.parametrize("token", [-1, 305, 5000])
def test_an_id_outside_the_vocabulary_is_never_silent(lm, token):
    for call in (lm.model, lm.model.embed):
        with pytest.raises(MoejaxError, match=f"token id {token}, outside the vocabulary"):
            call(np.array([token]))
    assert np.isnan(jax.jit(lambda lm, ids: lm.model(ids).logits)(lm, np.array([token]))).all()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_no_tokens_give_no_rows_and_no_gradient(backend):
    kernels, x, ids, weight = Kernels(backend), jnp.ones((0, 8)), jnp.ones((0, 2), int), jnp.ones((3, 8, 8))
    assert matmul(kernels, x, [weight[0]])[0].shape == (0, 8)
    assert experts(kernels, x, weight, weight, weight, ExpertChoice(ids, 1.0 * ids)).shape == (0, 8)
    np.testing.assert_array_equal(weight_gradient(kernels, x, jnp.ones((0, 2, 8)), ids, 3), 0 * weight)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [({"embeddings": [[0.0] * 64]}, "must be an array"), ({"deepstack": np.zeros((1, 1, 64))}, "residual streams")],
)
def test_arrays_that_the_model_cannot_take(given, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        moejax.init(CONFIGS["qwen4exp"]).model([1], **given)

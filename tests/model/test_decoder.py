from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED, VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward, rotations
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 521)
EXACT = {"backend": "reference", "dtype": "float32"}
SMALL = moejax.ModelConfig(
    vocabulary_size=50, hidden_size=48, layer_count=2, head_count=4, key_head_count=2, head_size=16,
    max_positions=64, expert_count=7, experts_per_token=2, expert_width=24, dense_layers=(0,), dense_width=40,
)  # fmt: skip


@pytest.mark.parametrize(
    "variant",
    ["interleaved-yarn", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("plain", "dense", "granite"))],
)
def test_both_file_formats_and_both_paths_follow_the_equations(tmp_path, variant):
    config = VARIANTS[variant]
    want = forward(config, tensor_values(config, "mixed"), IDS)
    packed = write_gguf(tmp_path / "model.gguf", config, "mixed")
    assert nmse(moejax.load(packed, **EXACT).logits(IDS), want) < 1e-9
    assert nmse(moejax.load(write_hugging_face(tmp_path, config, "mixed"), **EXACT).logits(IDS), want) < 1e-9
    assert np.median(nmse(moejax.load(packed).logits(IDS), want, axis=-1)) < 1e-3


def test_a_router_that_does_not_renormalise(tmp_path):
    config = LOPSIDED | {"norm_topk_prob": False}
    got = moejax.load(write_hugging_face(tmp_path, config), **EXACT).logits(IDS[:20])
    assert nmse(got, forward(config, tensor_values(config), IDS[:20])) < 1e-9


def test_gguf_has_no_key_for_renormalising_and_needs_it_on(tmp_path):
    config = LOPSIDED | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 8}
    trace = moejax.load(write_gguf(tmp_path / "model.gguf", config)).trace(IDS[:4])
    np.testing.assert_allclose(trace.expert_weights.sum(axis=-1), 1, rtol=1e-6)


@pytest.mark.parametrize("count", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_experts_per_token_is_a_view_on_the_same_weights(exact_lm, count):
    values, view = tensor_values(LOPSIDED, "Q4_K_M"), exact_lm.route(experts_per_token=count)
    assert all(a is b for a, b in zip(*(jax.tree.leaves(lm.model.layers) for lm in (view, exact_lm)), strict=True))
    assert nmse(view.logits(IDS[:20]), forward(LOPSIDED, values, IDS[:20], count)) < 1e-9
    assert nmse(exact_lm.logits(IDS[:20]), forward(LOPSIDED, values, IDS[:20])) < 1e-9


def test_bfloat16_activations(packed_file, exact_lm):
    got = moejax.load(packed_file, dtype="bfloat16").logits(IDS[:30])
    assert got.dtype == jnp.float32
    assert np.median(nmse(got, exact_lm.logits(IDS[:30]), axis=-1)) < 1e-3


@pytest.mark.parametrize("variant", ["plain", "yarn"])
def test_rope_keeps_its_precision_at_long_range(tmp_path, variant):
    config, positions = VARIANTS[variant], [257, 4095, 40959]
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", config, "Q4_K_M"), dtype="bfloat16")
    cos, sin = np.asarray(lm.model.rotary_emb(jnp.array([positions])))[:, 0, :, 0]
    assert np.abs(cos + 1j * sin - rotations(config, positions)).max() < 1e-2


@pytest.mark.parametrize(("model", "tolerance"), [pytest.param("exact_lm", 1e-9, marks=pytest.mark.slow), ("lm", 1e-3)])
def test_batched_alone_chunked_and_token_by_token_agree(request, model, tolerance):
    lm = request.getfixturevalue(model)
    call = jax.jit(lambda model, ids, cache: model(ids, cache=cache))
    batch = IDS[:51].reshape(3, 17)
    want = np.stack([forward(LOPSIDED, tensor_values(LOPSIDED, "Q4_K_M"), row) for row in batch])
    got = {"batched": call(lm.model, batch, None).logits, "alone": lm.logits(batch)}
    for name, cuts in [("chunked", [1, 6]), ("token by token", range(1, 17))]:
        cache, pieces = lm.cache(3, 40), []
        cache = replace(cache, layers=jax.tree.map(lambda unused: unused + np.nan, cache.layers))
        for chunk in np.split(batch, cuts, axis=1):
            logits, cache = call(lm.model, chunk, cache)
            pieces.append(logits)
        assert cache.lengths.tolist() == [17] * 3
        got[name] = np.concatenate(pieces, axis=1)
    for name, logits in got.items():
        assert np.quantile(nmse(logits, want, axis=-1), 0.8) < tolerance, name


def test_nan_padding_leaves_real_tokens_alone(lm):
    def real_rows(filler):
        embeddings = lm.model.embed(jnp.asarray(IDS[None, :17])).at[:, 5:].set(filler)
        return lm.model(embeddings=embeddings, segments=np.arange(17)[None] < 5).logits[:, :5]

    assert nmse(real_rows(np.nan), real_rows(0)) == 0


def test_overflowing_the_cache_is_never_silent(lm):
    def feed(lm, ids, cache):
        return lm.model(ids, cache=cache)

    half = feed(lm, IDS[:5], lm.cache(1, 8)).cache
    for call, ids, cache in [(feed, IDS[:4], half), (jax.jit(feed), IDS[:9], lm.cache(1, 8))]:
        with pytest.raises(moejax.MoejaxError, match="room for 8 tokens in a sequence, and 9 are needed"):
            call(lm, ids, cache)
    assert np.isnan(jax.jit(feed)(lm, IDS[:4], half).logits).all()  # where the cache's lengths are traced


def test_embeddings_and_positions_can_be_given():
    model = moejax.init(SMALL, seed=1, **EXACT).model
    ids = jnp.arange(9)
    plain = model(ids).logits
    assert nmse(model(embeddings=model.embed(ids)).logits, plain) == 0
    assert nmse(model(ids, positions=ids + 20).logits, plain) < 1e-9  # RoPE sees only distances
    assert nmse(model(ids, positions=3 * ids).logits, plain) > 1e-4


@pytest.mark.exhaustive
def test_gradients_on_the_reference_match_finite_differences(exact_lm):
    graph, parameters, packed = nnx.split(exact_lm.model, nnx.Param, ...)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(parameters))

    @jax.jit
    def loss(scale, packed):
        model = nnx.merge(graph, jax.tree.map(lambda leaf: scale * leaf, parameters), packed)
        return jnp.mean(model(IDS[:4]).logits ** 2)

    slope = (loss(1.001, packed) - loss(0.999, packed)) / 0.002
    assert jax.grad(loss)(1.0, packed) == pytest.approx(float(slope), rel=5e-3)


def test_changed_weights_take_effect_and_others_keep_their_buffers():
    lm = moejax.init(SMALL)
    before, buffers = lm.logits([1, 2, 3]), jax.tree.leaves(lm.model.layers)
    lm.model.lm_head.weight.set_value(2 * lm.model.lm_head.weight.get_value())
    assert nmse(lm.logits([1, 2, 3]), 2 * before) < 1e-10
    assert all(a is b and not a.is_deleted() for a, b in zip(buffers, jax.tree.leaves(lm.model.layers), strict=True))

"""Edits against the NumPy model's, in every way that a model is run."""

import gc
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

import moejax
from moejax.decoder import programs
from moejax.nn.points import POINTS
from tests.support.compiling import compilations
from tests.support.models import LOPSIDED, SMALL, tensor_values
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

slow = pytest.mark.slow
IDS, VALUES = np.random.default_rng(1).integers(0, 256, 80), tensor_values(SMALL)
PRESENT = [point for point in POINTS if point != "shared_out"]


def disturbed(x, layer, positions):
    """In a way that depends on the layer, the position and the last axis. Ids come to repeat, and to be missing."""
    places = positions.reshape(*positions.shape, *[1] * (x.ndim - positions.ndim)) + np.arange(x.shape[-1]) + layer
    return (x + places) % 4 - 1 if x.dtype.kind == "i" else x * (1 + 0.1 * (places % 3)) + 0.01


def disturb(x, at):
    return disturbed(x, at.layer, at.positions)


def add(vector, x, at):
    return x + vector


def running_mean(x, at, state):
    total = 0.5 * state["total"] + x[:, 0] * (at.ids % 2 + 1)
    return x + 0.3 * total[:, None] / (state["count"] + 1)[:, None, None], {"total": total, "count": state["count"] + 1}


def with_running_mean(lm):
    return lm.edit("residual", running_mean, [1, 3], state={"total": np.ones(96), "count": 0})


def by_running_mean(ids):
    def edit(point, layer, x):
        x, total = x.copy(), 1
        for token in range(len(x)) if point == "residual" and layer in (1, 3) else ():
            total = 0.5 * total + x[token] * (ids[token] % 2 + 1)
            x[token] += 0.3 * total / (token + 1)
        return x

    return forward(SMALL, VALUES, ids, edit=edit)


def assert_replies_follow(view, prompts, logits_of, **settings):
    for prompt, reply in zip(
        prompts, view.generate_batch(prompts, max_tokens=6, temperature=0, **settings), strict=True
    ):
        want = np.log(softmax(logits_of(np.array([*prompt, *reply.token_ids]))[len(prompt) - 1 : -1]))
        assert reply.token_ids == want.argmax(axis=1).tolist()
        np.testing.assert_allclose(reply.logprobs, want.max(axis=1), atol=1e-4)


def everywhere(lm, points):
    for point in points:
        lm = lm.edit(point, disturb)
    return lm


def test_every_point_is_edited_and_recorded_where_the_equations_have_it(anywhere):
    want = {}

    def edit(point, layer, x):
        return want.setdefault((point, layer), disturbed(x, layer, np.arange(40)))

    logits = forward(SMALL, VALUES, IDS[:40], edit=edit)
    trace = everywhere(anywhere, PRESENT).trace(IDS[:40], record=PRESENT)
    assert len(want) == 3 * 10 + 2 * 5 + 1
    assert (trace.expert_ids == -1).any()
    for (point, layer), values in want.items():
        if point in ("expert_weights", "expert_hidden", "expert_outputs"):
            values[want["expert_ids", layer] == -1] = 0
        if point == "attention":
            values *= np.tri(40)[:, None]
        assert nmse(trace[point, layer], values) < 1e-9, (point, layer)
    assert nmse(anywhere.unembed(trace["residual", 3]), logits) < 1e-9
    np.testing.assert_allclose(trace.logprobs, [0, *np.log(softmax(logits))[np.arange(39), IDS[1:40]]], atol=1e-4)


@pytest.mark.parametrize(("model", "tolerance"), [("lm", 2e-3), pytest.param("exact_lm", 1e-9, marks=slow)])
def test_ids_may_repeat_or_be_missing_on_packed_weights(request, model, tolerance):
    def edit(point, layer, x):
        return disturbed(x, layer, np.arange(20)) * (np.arange(3) != 1) if point == "expert_ids" else x

    view = (
        request.getfixturevalue(model).edit("expert_ids", disturb).edit("expert_ids", lambda x, at: x.at[..., 1].set(0))
    )
    want = forward(LOPSIDED, tensor_values(LOPSIDED, "Q4_K_M"), IDS[:20], edit=edit)
    assert np.median(nmse(view.logits(IDS[:20]), want, axis=-1)) < tolerance


@slow
def test_each_position_is_edited_once_in_prefill_and_decoding(anywhere):
    view = anywhere.edit(
        "keys", lambda x, at: x + jnp.isin(at.positions, np.array([2, 10, 41]))[..., None, None], [0, 2]
    )

    def edit(point, layer, x):
        return x + np.isin(np.arange(len(x)), [2, 10, 41])[:, None, None] * (layer != 1) if point == "keys" else x

    assert_replies_follow(view, [IDS[:8], IDS[20:59]], lambda ids: forward(SMALL, VALUES, ids, edit=edit))


@slow
def test_state_follows_each_sequence_through_rows_slots_and_shared_beginnings(anywhere):
    prompts = [IDS[:70], IDS[:75], IDS[5:8], [*IDS[:69], 7, 7], IDS[9:10]]
    assert_replies_follow(with_running_mean(anywhere), prompts, by_running_mean, batch_size=2)


@slow
def test_state_skips_padding_restarts_with_a_segment_and_lives_in_the_cache(small):
    view, segments = with_running_mean(small), np.array([0, 1, 1, 0, 1, 1, 2, 2, 2, 0])
    got = view.logits(IDS[:10], segments)
    for number in (1, 2):
        assert nmse(got[segments == number], by_running_mean(IDS[:10][segments == number])) < 1e-9
    cache = view.model(IDS[None, :5], cache=view.cache(1, 16), segments=segments[None, :5]).cache
    view.model(IDS[None, 30:35], cache=cache, segments=segments[None, :5])
    later = view.model(IDS[None, 5:10], cache=cache, segments=segments[None, :5]).logits
    assert nmse(later[0, [1, 2, 4]], by_running_mean(IDS[[1, 2, 4, 6, 7, 9]])[3:]) < 1e-9
    with pytest.raises(moejax.MoejaxError, match="another view's edits"):
        view.model(IDS[:5], cache=small.cache(1, 16))


def test_edits_follow_routing_and_each_other_and_see_what_has_passed(small):
    view = small.route(mask=[(0, 4)]).edit("router_logits", lambda x, at: x.at[..., 4].set(at.mlp_in[..., 0]), 0)
    view = view.edit("router_logits", lambda x, at: jnp.where(jnp.arange(10) // 2 == 2, 2 * x, -jnp.inf), 0)
    trace = view.edit("mlp_out", lambda x, at: at.residual * at.expert_weights[..., :1], 0).trace(IDS[:9], PRESENT)
    np.testing.assert_array_equal(trace.router_logits[0, :, 4], 2 * trace["mlp_in", 0][:, 0])
    assert np.sort(trace.expert_ids[0]).tolist() == [[-1, 4, 5]] * 9
    np.testing.assert_allclose(trace["mlp_out", 0], trace["residual", 0] * trace.expert_weights[0, :, :1], rtol=1e-6)


def test_only_a_layer_that_is_edited_inside_its_experts_runs_unfused(small):
    view = small.edit("expert_hidden", disturb, 2).edit("expert_ids", disturb)
    assert view.expert_paths == ["fused", "fused", "unfused: it is edited inside"]


@slow
def test_fifty_vectors_in_any_layer_compile_once(small):
    def run(vector, layer):
        view = small.edit("mlp_out", Partial(add, vector), layer)
        return view.logits(IDS[:8]), view.generate(IDS[:8], max_tokens=2) if layer == 0 else None

    run(np.zeros(96), 0)
    with compilations() as seen:
        results = [run(np.arange(96) * size / 1000, 2 * (size % 2))[0] for size in range(50)]
    assert not seen
    assert len({result[-1, 0].item() for result in results}) == 50


def test_data_is_copied_and_a_bare_function_is_traced_anew(small):
    vector = np.zeros(96, np.float32)

    def add_global(x, at):
        return x + vector.copy()

    as_data, before = (
        small.edit("residual", Partial(add, vector), 3),
        small.edit("residual", add_global, 3).logits(IDS[:4]),
    )
    vector += np.arange(96)
    assert nmse(as_data.logits(IDS[:4]), before) < 1e-12
    assert nmse(small.edit("residual", add_global, 3).logits(IDS[:4]), before) > 0.1


@slow
def test_a_sweep_of_bare_functions_frees_its_old_programs(small, monkeypatch):
    monkeypatch.setattr(programs, "_program", lru_cache(5)(programs._program.__wrapped__))
    counts = []
    for size in range(2, 8):
        small.edit("residual", lambda x, at, size=size: size * x, 1).logits(IDS[:2])
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert 0 < counts[-1] <= counts[1]


class OwnRouter(nnx.Module):
    def __init__(self, weight, counts=False):
        self.weight, self.calls = nnx.Param(weight), nnx.Variable(jnp.zeros(())) if counts else None

    def __call__(self, x, at):
        if self.calls is not None:
            self.calls[...] += 1
        return at.mlp_in @ self.weight[...].T


@slow
def test_gradients_reach_a_module_as_they_reach_the_weight_that_it_stands_for(anywhere):
    name = "blk.2.ffn_gate_inp.weight"
    weights, ids = anywhere.tensors(name), IDS[:64].reshape(2, 32)

    def loss(view):
        return -view.trace(ids).logprobs.sum()

    by_edit = jax.jit(jax.grad(lambda router, lm: loss(lm.edit("router_logits", router, 2))))
    got = by_edit(OwnRouter(weights[name]), anywhere).weight[...]
    assert nmse(got, jax.grad(lambda weights: loss(anywhere.replace(weights)))(weights)[name]) < 1e-9
    step, up = 1e-4 * np.asarray(got / jnp.linalg.norm(got), float), []
    for sign in (1, -1):
        values = VALUES | {"blk.2.ffn_gate_inp": VALUES["blk.2.ffn_gate_inp"] + sign * step}
        up += [sum(-np.log(softmax(forward(SMALL, values, row)))[np.arange(31), row[1:]].sum() for row in ids)]
    assert (up[0] - up[1]) / 2e-4 == pytest.approx(np.linalg.norm(got), rel=1e-2)


@pytest.mark.parametrize("stray", [10, -2])
@slow
def test_an_id_that_names_no_expert_raises_or_under_jit_gives_nan(small, stray):
    view = small.edit(
        "expert_ids", Partial(lambda id_, x, at: jnp.where(at.positions[..., None] == 3, id_, x), stray), 2
    )
    calls = [view.logits, view.model, lambda ids: view.generate(ids, max_tokens=1)]
    calls += [lambda ids: moejax.expert_stats(view, ids), lambda ids: moejax.finetune(view, ids, steps=1)] * (stray > 0)
    for call in calls:
        with pytest.raises(moejax.MoejaxError, match=f"'expert_ids' in layer 2 gave the id {stray}, outside -1 to 9"):
            call(IDS[:6])
    logits = jax.jit(lambda lm, ids: lm.logits(ids))(view, IDS[:6])
    assert np.isnan(logits).all(axis=1).tolist() == [False, False, False, True, False, False]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("residuals", disturb), "did you mean 'residual'"),
        (("shared_out", disturb), "no layer of this model has the point 'shared_out'"),
        (("expert_hidden", disturb, [0, 1]), "layer 1 has no point 'expert_hidden'"),
        (("mlp_in", disturb, [3]), "'mlp_in', a layer must be .* 0 to 2"),
        (("residual", disturb, -1), "0 to 3"),
        (("residual", 3), "takes a function"),
        (("residual", Partial(add, "text")), "must be arrays or numbers"),
        (
            ("heads", lambda x, at: x[..., :2], 2),
            r"'heads' in layer 2: .* \(1, 4, 8, 16\), and has shape \(1, 4, 8, 2\)",
        ),
        (("residual", lambda x, at: None, 3), "'residual' in layer 3: .* has type NoneType"),
        (("expert_ids", lambda x, at: x / 2), "must stay int32"),
        (("residual", lambda x, at: at.mlp_in), "has no 'mlp_in'"),
        (("residual", lambda x, at, state: x, 0, 0.0), r"must return \(x, state\)"),
        (("residual", lambda x, at, state: (x, state + 0.5), 0, 0), "its state must stay int32"),
        (("router_logits", OwnRouter(np.ones((10, 96)), counts=True)), "in layer 0 changes its own variables"),
    ],
)
def test_mistakes(small, edit, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        small.edit(*edit).logits(IDS[:4])


@slow
def test_a_message_names_its_own_layer_though_layers_share_programs(small):
    edit = Partial(lambda size, x, at: jnp.zeros(x.shape[:-1] + size.shape), np.zeros(5))
    for layer in (0, 2):
        view = small.edit("mlp_out", edit, layer)
        for call in (view.logits, view.generate):
            with pytest.raises(moejax.MoejaxError, match=f"in layer {layer}"):
                call(IDS[:4])


@pytest.mark.parametrize("change", [{"zero": [(0, 1)]}, {"experts_per_token": {0: 1}}, None])
def test_saving_refuses_what_a_file_would_lose(small, tmp_path, change):
    view = (small.route(**change) if change else small.edit("residual", disturb)).lora(1)
    for save in (view.save, view.save_adapter, lambda path: moejax.quantize(view, path, "F32")):
        with pytest.raises(moejax.MoejaxError, match="a file cannot hold this view's"):
            save(tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())
    view.unedited().save_adapter(tmp_path / "adapter.gguf")
    assert nmse(view.unedited().logits(IDS[:4]), forward(SMALL, VALUES, IDS[:4])) < 1e-9


def test_donating_an_array_leaves_the_views_that_were_made_from_it(small):
    vector = jnp.ones(96)
    view = small.edit("residual", Partial(add, vector), 3).replace({"output_norm.weight": vector})
    vector.delete()
    assert np.isfinite(view.logits(IDS[:4])).all()


@slow
def test_padding_gives_no_nan_gradient_where_an_edit_divides_by_a_norm(small):
    def loss(size, lm):
        view = lm.edit(
            "mlp_out", Partial(lambda size, x, at: size * x / jnp.linalg.norm(x, axis=-1, keepdims=True), size)
        )
        return view.trace(IDS[:6], segments=[0, 1, 1, 1, 0, 0]).logprobs.sum()

    assert np.isfinite(jax.grad(loss)(1.0, small))


def test_a_token_that_took_no_experts_takes_none_under_replay(small):
    skipping = small.edit("expert_ids", lambda x, at: jnp.where(at.positions[..., None] % 2, -1, x)).trace(IDS[:7])
    np.testing.assert_allclose(small.route(replay=skipping).trace(IDS[:7]).logprobs, skipping.logprobs, atol=1e-5)


def without_the_third_token(patterns, at):
    kept = jnp.where((at.key_positions == 2)[:, :, None], 0, patterns)
    return kept / kept.sum(axis=-1, keepdims=True) + 0.01  # which the keys that a token cannot see must not get


def knocked_out(ids):
    def edit(point, layer, x):
        if point != "attention" or layer == 1:
            return x
        kept = x * (np.arange(len(x)) != 2)
        return kept / kept.sum(axis=-1, keepdims=True) + 0.01

    return forward(SMALL, VALUES, ids, edit=edit)


def test_attention_is_edited_within_each_sequence_of_a_row(small):
    view, segments = small.edit("attention", without_the_third_token, [0, 2]), np.array([0, 1, 1, 0, 1, 1, 2, 2, 2, 2])
    got = view.logits(IDS[:10], segments)
    for number in (1, 2):
        assert nmse(got[segments == number], knocked_out(IDS[:10][segments == number])) < 1e-9


@slow
def test_attention_is_edited_over_a_cache_and_over_pages(anywhere):
    view = anywhere.edit("attention", without_the_third_token, [0, 2])
    assert_replies_follow(view, [np.resize(IDS, 300), IDS[20:29], IDS[:4]], knocked_out)
    cache = view.model(IDS[None, :5], cache=view.cache(1, 16)).cache
    assert nmse(view.model(IDS[None, 5:9], cache=cache).logits[0], knocked_out(IDS[:9])[5:]) < 1e-9


@slow
def test_attention_is_edited_where_pairs_share_their_prompt(small):
    """An edit that changes nothing must leave DPO's steps as they are."""
    pairs = [{"prompt": "Which is it? ", "chosen": "this one", "rejected": "that"}]
    plain, edited = (
        moejax.dpo(lm, pairs, steps=2, learning_rate=1e-2).history.rows[-1]
        for lm in (small, small.edit("attention", lambda x, at: x))
    )
    assert (edited["loss"], edited["gradient_norm"]) == pytest.approx((plain["loss"], plain["gradient_norm"]), rel=1e-3)


def noise(x, at):
    return jax.random.normal(at.key, x.shape)


def test_random_keys_differ_by_seed_layer_edit_and_tokens_and_by_nothing_else(small):
    def drawn(view, ids=IDS[:8]):
        return view.trace(ids, record=["mixer_out", "mlp_out"])

    view = small.edit("mixer_out", noise).edit("mlp_out", noise)
    first, reseeded = drawn(view), drawn(small.edit("mixer_out", noise, seed=1))
    np.testing.assert_array_equal(drawn(view)["mlp_out"], first["mlp_out"])
    draws = [*first["mixer_out"], *first["mlp_out"], reseeded["mixer_out", 0], drawn(view, IDS[7::-1])["mlp_out", 0]]
    assert abs(np.corrcoef(np.reshape(draws, (8, -1))) - np.eye(8)).max() < 0.2


@slow
def test_each_step_of_decoding_or_training_has_its_own_random_key(small):
    view = small.edit("mlp_out", noise, 0)
    reply = view.generate([7], max_tokens=5, logit_bias={7: 1e4}, record={"mlp_out": 0})
    assert len(np.unique(reply.trace["mlp_out", 0][:, 0])) == 5
    assert len(set(moejax.finetune(view, IDS[:17], steps=3, learning_rate=0).history.losses)) == 3

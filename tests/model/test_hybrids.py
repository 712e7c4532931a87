"""All that users do with a model, on one with recurrent layers and a shared expert."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from tests.support.exports import with_random_adapter
from tests.support.hybrids import NEXT, QWEN35, TINY, hybrid_values, long_ids, write_hybrid_gguf
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

CONFIG, IDS = QWEN35 | TINY, long_ids(100)
VALUES = hybrid_values(CONFIG)
WANT = forward(CONFIG, VALUES, IDS)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
SITES = {
    "one device": ({}, ()),
    "reference": ({"backend": "reference"}, exhaustive),
    "four devices": ({"mesh": {"expert": 4}}, slow),
    "four devices on the reference": ({"mesh": {"expert": 4}, "backend": "reference"}, exhaustive),
    "sequences split too": ({"mesh": {"data": 2, "expert": 2}}, exhaustive),
    "heads that do not divide": ({"mesh": {"expert": 3}}, exhaustive),
}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks) for name, (_, marks) in SITES.items()])
def placed(request, hybrid_file):
    return moejax.load(hybrid_file, **SITES[request.param][0])


def test_any_chunks_and_any_padding_give_the_same_logits(placed):
    """The second row is fed more slowly, with padding before, among and after its tokens."""
    cache, found, fed = placed.cache(2, 128), [[], []], [0, 0]
    masks = [np.arange(65) % 3 == 1, np.ones(1, bool), np.zeros(1, bool), np.ones(1, bool)]
    for mask in masks:
        segments, ids = np.stack([np.ones_like(mask), mask]), np.full((2, len(mask)), 299)
        for row, own in enumerate(segments):
            ids[row, own], fed[row] = IDS[fed[row] : fed[row] + own.sum()], fed[row] + own.sum()
        logits, cache = placed.model(ids, cache=cache, segments=segments)
        found = [[*rows, *np.asarray(logits)[row, segments[row]]] for row, rows in enumerate(found)]
    for rows in found:
        assert nmse(rows, WANT[: len(rows)], axis=-1).max() < 1e-9


def test_packed_sequences_are_as_if_alone(placed):
    ids, segments = np.concatenate([IDS[:3], [0], IDS[:70], IDS[:20]]), np.repeat([1, 0, 2, 3], [3, 1, 70, 20])
    want = np.concatenate([WANT[:3], WANT[:70], WANT[:20]])
    assert nmse(placed.logits(ids, segments=segments)[segments > 0], want, axis=-1).max() < 1e-9


def test_prompts_of_any_length_decode_as_the_equations_say(placed):
    """With fewer slots than prompts, so that slots are used again."""
    prompts = [np.roll(IDS, length)[:length].tolist() for length in (1, 2, 3, 63, 64, 65, 100)]
    for prompt, reply in zip(prompts, placed.generate_batch(prompts, batch_size=2, max_tokens=4, seed=0), strict=True):
        want = np.log(softmax(forward(CONFIG, VALUES, prompt + reply.token_ids)[len(prompt) - 1 : -1]))
        assert reply.logprobs == pytest.approx(want[np.arange(len(want)), reply.token_ids], abs=2e-4)


@exhaustive
def test_gradients_reach_every_new_tensor(placed):
    """Against the equations' own slope, along a random direction in all of them at once."""
    tensors, rng = placed.tensors(r"ssm_|shexp|attn_(qkv|gate|q\.)|post_"), np.random.default_rng(0)
    moves = {name: rng.normal(0, np.std(values), values.shape) for name, values in tensors.items()}
    gradients = jax.grad(lambda w: placed.replace(w).logits(IDS[:70])[:, 7].sum())(tensors)

    def value(step):
        moved = {(n := name.removesuffix(".weight")): VALUES[n] + step * move for name, move in moves.items()}
        return forward(CONFIG, VALUES | moved, IDS[:70])[:, 7].sum()

    assert all(np.any(gradient) for gradient in gradients.values())
    slope = sum(np.vdot(gradients[name], move) for name, move in moves.items())
    assert slope == pytest.approx((value(1e-7) - value(-1e-7)) / 2e-7, rel=1e-3)


@slow
def test_the_points_are_those_of_the_equations_and_can_be_edited(hybrid):
    seen = {}

    def edit(point, layer, x):
        seen[point, layer] = x = x * (np.arange(x.shape[1]) != 1)[:, None] if point == "heads" else x
        return x

    want = forward(CONFIG, VALUES, IDS[:20], edit=edit)
    view = hybrid.edit("heads", lambda x, at: x.at[:, :, 1].set(0))
    trace = view.trace(IDS[:20], record=["heads", "keys", "shared_out", "mlp_out", "residual"])
    for key in [("heads", 0), ("heads", 1), ("keys", 1), ("shared_out", 2), ("mlp_out", 2)]:
        assert nmse(trace[key], seen[key]) < 1e-10, key
    assert nmse(hybrid.unembed(trace["residual", 3]), want) < 1e-10
    with pytest.raises(MoejaxError, match="layer 0 has no point 'keys'"):
        hybrid.edit("keys", lambda x, at: x, layers=0)


def test_tensors_are_as_transformers_has_them_both_ways(hybrid):
    tensors = hybrid.tensors()
    assert {name.removesuffix(".weight") for name in tensors} == VALUES.keys()
    for name, values in tensors.items():
        np.testing.assert_allclose(values, VALUES[name.removesuffix(".weight")], atol=1e-6, err_msg=name)
    assert nmse(hybrid.replace(tensors).logits(IDS), WANT) < 1e-10


@slow
def test_an_adapters_factors_follow_its_weights_order(hybrid):
    adapted = with_random_adapter(hybrid, lambda layer, role: layer == 0 and "delta" in role)[0]
    factors = adapted.tensors("lora")
    merged = hybrid.replace(factors).merge_adapter().tensors()
    for name in (name.removesuffix(".lora_a") for name in factors if name.endswith("_a")):
        want = VALUES[name.removesuffix(".weight")] + factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"]
        assert nmse(merged[name], want) < 1e-12


def test_the_config_follows_replaced_layers_and_heads(hybrid):
    tensors = hybrid.tensors(r"blk\.[12]\.")
    shorter = hybrid.replace(dict.fromkeys(tensors))
    assert (shorter.config.layer_count, shorter.config.delta.layers, shorter.config.head_count) == (1, (0,), 4)
    assert shorter.replace(tensors).config == hybrid.config
    assert hybrid.replace(dict.fromkeys(hybrid.tensors("shexp"))).config.shared_width == 0
    with pytest.raises(MoejaxError, match=r"blk\.0\.ssm_a has shape \(5,\)"):
        hybrid.replace({"blk.0.ssm_a": np.zeros(5)})


@exhaustive
def test_fewer_heads_than_a_mesh_can_share(placed):
    """The first three key heads of four, with their value heads."""
    values = np.arange(9 * 16)
    channels = np.concatenate([np.arange(48), 64 + np.arange(48), 128 + values])
    rows = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values, "ssm_out": np.s_[:, values]}
    rows |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"), np.arange(9))
    cut = {f"blk.{layer}.{name}": VALUES[f"blk.{layer}.{name}"][own] for layer in (0, 2) for name, own in rows.items()}
    fewer = placed.replace({name + ".weight" * (own.ndim > 1): own for name, own in cut.items()})
    config = CONFIG | {"linear_num_key_heads": 3, "linear_num_value_heads": 9}
    assert nmse(fewer.logits(IDS), forward(config, VALUES | cut, IDS)) < 1e-10


@slow
def test_pruning_and_routing_leave_the_shared_expert_alone(hybrid):
    gone = [(layer, expert) for layer in range(3) for expert in (0, 4)]
    kept, config = np.delete(np.arange(10), [0, 4]), CONFIG | {"num_experts": 8, "num_experts_per_tok": 2}
    values = {name: own[kept] if name.endswith(("_exps", "gate_inp")) else own for name, own in VALUES.items()}
    assert nmse(hybrid.prune(gone).route(2).logits(IDS), forward(config, values, IDS)) < 1e-10


def test_the_state_is_float32_under_bfloat16(hybrid_file):
    state = moejax.load(hybrid_file, dtype="bfloat16").cache(1, 64).layers
    assert {array.dtype for array in state[0].mixer} == {jnp.dtype("float32")}
    assert state[1].mixer.keys.dtype == jnp.bfloat16


@slow
def test_a_lora_learns_and_is_saved(hybrid, hybrid_file, tmp_path):
    tuned = moejax.finetune(
        hybrid, text := "the cat sat on the mat. ", steps=20, sequence_length=32, learning_rate=5e-3
    )
    ids = hybrid.tokenizer.encode(text)
    assert tuned.trace(ids).logprobs.mean() > hybrid.trace(ids).logprobs.mean() + 2
    assert {"blk.0.ssm_out.weight.lora_a", "blk.0.ffn_up_shexp.weight.lora_b"} <= tuned.types.keys()
    tuned.save_adapter(tmp_path / "lora.gguf")
    assert nmse(moejax.load(hybrid_file, adapter=tmp_path / "lora.gguf").logits(ids), tuned.logits(ids)) < 1e-10


@exhaustive
def test_training_from_scratch_keeps_every_head_decaying(hybrid):
    lm = moejax.init(replace(hybrid.config, family="qwen3next", rope_sections=()), tokenizer="bytes")
    tuned = moejax.finetune(
        lm, "the cat sat on the mat. ", lora_rank=0, steps=10, sequence_length=32, learning_rate=0.03
    )
    before, after = (model.tensors("0.ssm_a$")["blk.0.ssm_a"] for model in (lm, tuned))
    assert np.isfinite(after).all()
    assert (before != after).all()


@exhaustive
@pytest.mark.parametrize("config", [NEXT, QWEN35], ids=["next", "3.5"])
def test_packed_weights_on_four_devices(tmp_path, config):
    """Each has its own part of `ssm_out`, whose columns in Qwen3.5 are not those of its heads."""
    config = config | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "head_dim": 128}
    lm = moejax.load(
        write_hybrid_gguf(tmp_path / "model.gguf", config, "Q4_K_M"), backend="reference", mesh={"expert": 4}
    )
    assert {"delta_output", "query"} <= lm.model.runtime.partition.splits.roles
    assert nmse(lm.logits(ids := long_ids()), forward(config, hybrid_values(config, "Q4_K_M"), ids)) < 1e-9

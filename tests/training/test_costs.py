"""What a training takes of its devices, and what it says of that."""

import gzip
import json
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import moejax
from moejax.checkpoints.sources import open_outline
from moejax.cli import main
from moejax.training import optimizer
from moejax.training.plan import make_training_plan
from tests.support.tiny import TEXT, TINY

slow = pytest.mark.slow


def bytes_on_a_device(arrays):
    return sum(array.addressable_shards[-1].data.nbytes for array in jax.tree.leaves(arrays) if array.ndim)


@slow
@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_the_state_is_split_over_all_devices_as_planned_and_the_losses_are_one_devices(tmp_path, monkeypatch, rank):
    config, sizes, update = replace(TINY, vocabulary_size=264, key_head_count=2), [], optimizer.Optimizer.update

    def measured(self, state, gradients):
        sizes.append(bytes_on_a_device((state, gradients)))
        return update(self, state, gradients)

    monkeypatch.setattr(optimizer.Optimizer, "update", measured)
    (alone := moejax.init(config, tokenizer="bytes")).save(tmp_path / "model")
    settings = {"steps": 3, "lora_rank": rank, "batch_size": 3, "sequence_length": 32, "learning_rate": 0.01}
    want = moejax.finetune(alone, TEXT, **settings)
    got = moejax.finetune(lm := moejax.load(tmp_path / "model", mesh={"data": 4, "expert": 2}), TEXT, **settings)
    assert got.history.losses == pytest.approx(want.history.losses, rel=1e-5)
    assert sizes[-1] < 1.1 * sizes[0] / 8
    plan = make_training_plan(open_outline(str(tmp_path / "model")), "h100:8", dict(lm.mesh.shape), 32, 3, rank)
    assert plan.state_bytes == sizes[-1]
    assert not any("data" in str(array.sharding.spec) for array in jax.tree.leaves(got.model))  # ready to generate


@slow
@pytest.mark.parametrize("placement", [None, pytest.param([1, 0, 0, 1, 0, 1, 1, 0], marks=pytest.mark.exhaustive)])
def test_tensors_and_a_users_own_loop_keep_the_weights_sharding(tmp_path, placement):
    moejax.init(TINY).save(tmp_path / "model")
    adam, ids = optax.adam(0.01), np.arange(32)[None]

    @jax.jit
    def step(lora, state, lm):
        gradients = jax.grad(lambda lora: -lm.replace(lora).trace(ids).logprobs.sum())(lora)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(lora, updates), state

    def trained(lm):
        lora = lm.tensors(r"_exps\.weight\.lora_")
        return step(lora, adam.init(lora), lm)

    got = trained(moejax.load(tmp_path / "model", mesh={"expert": 2}, placement=placement).lora(rank=2))
    want = trained(moejax.load(tmp_path / "model").lora(rank=2))
    assert 2 * bytes_on_a_device(got) == bytes_on_a_device(want)
    for name, moment in want[1][0].mu.items():
        np.testing.assert_allclose(got[1][0].mu[name], moment, atol=1e-8, rtol=1e-4)


@pytest.mark.parametrize(("rank", "per_weight"), [(0, 6), (2, 4)])
@slow
def test_the_history_counts_model_flops(rank, per_weight):
    lm, lengths = moejax.init(TINY), [20, 9]
    (row,) = moejax.finetune(lm, [np.arange(n + 1) for n in lengths], steps=1, lora_rank=rank).history.rows
    # Rows and columns: of attention, and of the two experts that a token takes. Then the router and the head.
    adapted = [(32, 32), (16, 32), (16, 32), (32, 32), *[(32, 32)] * 6]
    weights = sum(rows * columns for rows, columns in [*adapted, (8, 32), (259, 32)])
    per_token = per_weight * weights + 6 * rank * sum(map(sum, adapted))
    pairs = sum(n * (n + 1) // 2 for n in lengths)
    assert row["flops"] == per_token * sum(lengths) + 12 * 32 * pairs
    assert 0 < row["mfu"] < 1
    assert 1e8 < row["peak_memory"] < 1e12


@slow
def test_one_setting_profiles_some_steps(tmp_path):
    moejax.finetune(moejax.init(TINY), np.arange(33), steps=4, profile=[2, 3], checkpoint_dir=tmp_path)
    (trace,) = tmp_path.glob("profile/plugins/profile/*/*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert [event["args"]["step_num"] for event in events if event.get("name") == "step"] == ["2", "3"]
    assert {"data", "gradients", "optimizer"} <= {event.get("name") for event in events}


def test_programs_name_their_parts():
    lowered = jax.jit(lambda model: model(np.arange(4)).logits).lower(moejax.init(TINY).model)
    text = lowered.as_text(debug_info=True)
    assert all(f"{scope}/" in text for scope in ("embedding", "attention", "router", "experts", "head"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"profile": 3}, "a first and a last step"),
        ({"profile": (3, 2)}, "the last step to profile"),
        ({"profile": (3, 4), "steps": 2}, "after the last"),
        ({"keep_every": 70}, "a multiple of checkpoint_every"),
        ({"checkpoint_dir": True}, "a folder, or False"),
    ],
)
def test_mistakes(settings, complaint):
    with pytest.raises(moejax.MoejaxError, match=complaint):
        moejax.finetune(moejax.init(TINY), np.arange(9), **settings)


def test_the_command_plans_a_training(capsys):
    main(["plan", "30b", "--devices", "h100:64", "--train", "--lora-rank", "0", "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["trained_parameters"] == pytest.approx(30.5e9, rel=0.002)  # by Qwen's model card
    assert plan["state_bytes"] == pytest.approx(16 * 30.5e9 / 64, rel=0.03)
    main(["plan", "235b", "--devices", "h100:2", "--train"])
    assert "fits         no" in capsys.readouterr().out

"""DPO and GRPO. tests/references/test_trl.py holds their losses and gradients against TRL's."""

import json
import math
from dataclasses import replace

import numpy as np
import optax
import pytest

import moejax
from moejax.inference.generation import Session
from moejax.training.batches import Layout
from moejax.training.rollouts import advantages_of
from tests.support import jobs
from tests.support.chats import turn
from tests.support.tiny import TINY
from tests.support.weights import nmse

pytestmark = pytest.mark.slow
PAIRS = [{"prompt": f"{word} is", "chosen": " good", "rejected": " awful"} for word in ("Rain", "Tea", "A long walk")]
PROMPTS = [{"prompt": f"Say some of the letter {letter}:", "least": 97} for letter in "xyz"]
CHAT = [turn("user", "a"), turn("assistant", "b")]
SAMPLING = {"group_size": 4, "max_tokens": 6, "accumulation": 2, "lora_rank": 2, "schedule": "constant"}
REWARD = """
from beside_rewards import TOKENS

def low_bytes(record, completion):
    return sum(id_ < record["least"] for id_ in completion.token_ids) / TOKENS
"""


def low_bytes(record, completion):
    return sum(id_ < record["least"] for id_ in completion.token_ids) / 6


@pytest.fixture(scope="module")
def tiny():
    return moejax.init(TINY, tokenizer="bytes")


def train(method, lm, **settings):
    if method == "dpo":
        return moejax.dpo(lm, PAIRS, sequence_length=32, lora_rank=2, schedule="constant", **settings)
    return moejax.grpo(lm, PROMPTS, low_bytes, **SAMPLING | settings)


def test_dpo_starts_at_log_2_from_the_model_as_it_is_given_and_learns_the_preference(lm):
    def margin(model):
        ids, segments, scored = model.batch([{"prompt": "Sun is", "completion": text} for text in (" good", " awful")])
        chosen, rejected = (model.trace(ids, segments=segments).logprobs * scored).sum(axis=1)
        return chosen - rejected

    start = moejax.finetune(lm, "An adapter that is there already.", steps=1, learning_rate=1e-2)
    held_out = {"prompt": "Sun is", "chosen": " good", "rejected": " awful"}
    tuned = moejax.dpo(start, PAIRS, validation=held_out, steps=4, learning_rate=1e-3)
    assert tuned.history.losses[0] == pytest.approx(math.log(2), abs=1e-7)
    assert tuned.history.rows[-1]["accuracy"] == 1
    gain = margin(tuned) - margin(start)
    assert gain > 1
    assert tuned.history.validation[-1]["loss"] == pytest.approx(math.log1p(math.exp(-0.1 * gain)), rel=1e-4)


def test_grpo_raises_the_reward_on_held_out_prompts(tiny):
    held_out = [{"prompt": [turn("user", f"Number {number}")], "least": 97} for number in range(8)]
    history = train("grpo", tiny, validation=held_out, steps=30, lora_rank=0, learning_rate=0.02).history
    assert history.validation[0]["reward"] < 0.55
    assert history.validation[-1]["reward"] > 0.85
    assert history.plot().axes[0].get_title() == "Reward"


@pytest.mark.parametrize("model", ["lm", pytest.param("hybrid", marks=pytest.mark.exhaustive)])
def test_on_packed_weights_every_ratio_is_1_and_no_setting_of_the_checkpoints_cuts_the_samples(
    request, model, monkeypatch
):
    cut = {"temperature": 0.1, "top_k": 1, "repetition_penalty": 2.0, "min_tokens": 5, "stop": ["a"]}
    lm, replies, answer = (
        replace(request.getfixturevalue(model), _sampling=cut, _end_ids=set(range(40))),
        [],
        Session.answer,
    )
    monkeypatch.setattr(Session, "answer", lambda *given: replies.append(answer(*given)) or replies[-1])
    history = train("grpo", lm, steps=2, learning_rate=1e-2, beta=0.1).history
    assert [row["ratio_gap"] for row in history.rows] == [0, 0]
    assert history.rows[0]["kl"] == 0 < history.rows[1]["kl"]

    first = replies[0]
    assert len({tuple(reply.token_ids) for reply in first}) > 4
    assert sum(reply.cached_tokens < 20 for reply in first) <= 2  # at most one in each group feeds its prompt
    ended = [reply.completion() for reply in first if reply.finish_reason == "stop"]
    assert history.rows[0]["tokens"] == sum(len(reply.token_ids) for reply in first) + len(ended)
    assert (
        ended[0].end_logprob == lm.trace([*ended[0].prompt_ids, *ended[0].token_ids, ended[0].end_token]).logprobs[-1]
    )


@pytest.mark.parametrize("method", ["dpo", "grpo"])
@pytest.mark.parametrize("model", ["small", pytest.param("hybrid", marks=pytest.mark.exhaustive)])
def test_a_prompt_that_a_row_holds_once_gives_the_gradient_of_one_for_each_reply(request, model, method, monkeypatch):
    lm, laid_out, batches = request.getfixturevalue(model), [], Layout.batches
    monkeypatch.setattr(Layout, "batches", lambda *given: laid_out.append(batches(*given)) or laid_out[-1])
    options = {"epochs": 1, "accumulation": 3, "lora_rank": 2, "optimizer": optax.sgd(1.0), "z_loss": 0.01}
    pairs = [pair | {"prompt": "The same long beginning. " + pair["prompt"]} for pair in PAIRS]
    if method == "dpo":
        shared, apart = (moejax.dpo(lm, pairs, packing=each, batch_size=3, **options) for each in (True, False))
    else:
        options |= {"accumulation": 1, "batch_size": 12, "group_size": 4, "max_tokens": 6}
        shared, apart = (moejax.grpo(lm, PROMPTS, low_bytes, packing=each, **options) for each in (True, False))
    (first,), (second,) = ([examples.batch for examples in step] for step in laid_out)
    assert first.packing.mask.sum() < 0.6 * second.packing.mask.sum()
    np.testing.assert_array_equal(shared.history.loads, apart.history.loads)
    assert shared.history.losses == pytest.approx(apart.history.losses, abs=1e-6)
    assert max(nmse(array, apart.tensors("lora_b")[name]) for name, array in shared.tensors("lora_b").items()) < 1e-9


def test_replay_gives_the_trainer_the_samplers_experts(tiny, monkeypatch):
    """A sampler that routes otherwise stands in for a backend whose bits differ."""
    session = moejax.LanguageModel._session
    monkeypatch.setattr(
        moejax.LanguageModel, "_session", lambda lm, **options: session(lm.route(mask=[(0, 1), (0, 2)]), **options)
    )
    live, replayed = (train("grpo", tiny, steps=1, replay=replay).history for replay in (False, True))
    assert live.rows[0]["ratio_gap"] > 1e-5
    assert replayed.rows[0]["ratio_gap"] < 1e-7
    assert not replayed.loads[0, 0, 1:3].any()


def test_replies_without_an_advantage_are_skipped_with_no_change_to_the_gradient(tiny):
    def reward(record, completion):
        return low_bytes(record, completion) if "x" in record["prompt"] else 0.1

    settings = SAMPLING | {"steps": 1, "accumulation": 3, "schedule": None, "optimizer": optax.sgd(1.0)}
    skipping, whole = (moejax.grpo(tiny, PROMPTS, reward, z_loss=z, **settings) for z in (0, 1e-30))
    assert skipping.history.rows[0]["tokens"] < whole.history.rows[0]["tokens"] / 2
    assert max(nmse(array, whole.tensors("lora_")[name]) for name, array in skipping.tensors("lora_").items()) < 1e-10
    assert not advantages_of(np.full((1, 3), 0.1)).any()


@pytest.mark.parametrize("method", ["dpo", pytest.param("grpo", marks=pytest.mark.exhaustive)])
def test_resuming_changes_no_bit_and_a_mesh_little(tiny, tmp_path, method):
    options = {"learning_rate": 1e-2, "batch_size": 2, "balance_rate": 1e-3}
    options |= {"updates": 2, "replay": True, "ratio": "sequence", "beta": 0.1} if method == "grpo" else {}
    want = train(method, tiny, steps=3, **options).history.losses
    train(method, tiny, steps=1, checkpoint_dir=tmp_path, **options)
    assert train(method, tiny, steps=2, checkpoint_dir=tmp_path, **options).history.losses == want[:2]
    on_mesh = moejax.init(TINY, tokenizer="bytes", mesh={"data": 2, "expert": 2})
    got = train(method, on_mesh, steps=3, checkpoint_dir=tmp_path, **options).history.losses
    assert got == pytest.approx(want, abs=1e-5)
    with pytest.raises(moejax.CheckpointError, match=r"differs in its .*loss"):
        moejax.finetune(tiny, "Other work.", checkpoint_dir=tmp_path)


def test_a_reward_that_was_edited_is_other_work(tiny, tmp_path):
    options = SAMPLING | {"steps": 1, "checkpoint_dir": tmp_path}
    want = moejax.grpo(tiny, PROMPTS, lambda _, reply: reply.token_ids[0] % 2, **options).history.rows
    assert moejax.grpo(tiny, PROMPTS, lambda _, reply: reply.token_ids[0] % 2, **options).history.rows == want
    with pytest.raises(moejax.CheckpointError, match="differs in its reward;"):
        moejax.grpo(tiny, PROMPTS, lambda _, reply: reply.token_ids[0] % 3, **options)


@pytest.fixture
def config(tiny, tmp_path):
    tiny.save(tmp_path / "model")
    for name, records in [("pairs", PAIRS), ("prompts", PROMPTS)]:
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    (tmp_path / "rewards.py").write_text(REWARD)
    (tmp_path / "beside_rewards.py").write_text("TOKENS = 6")
    sampling = SAMPLING | {"data": "prompts", "validation": "prompts", "reward": "rewards.py:low_bytes", "steps": 2}
    steps = [{"dpo": {"data": "pairs", "epochs": 2, "lora_rank": 2, "tracker": "tensorboard"}}, {"grpo": sampling}]
    data = {"pairs": "pairs.json", "prompts": "prompts.json"}
    table = {"model": {"source": "model"}, "data": data, "steps": steps, "output": str(tmp_path / "out")}
    (tmp_path / "run.yaml").write_text(json.dumps(table))
    return tmp_path / "run.yaml"


def test_both_are_steps_of_a_config_whose_reward_is_one_of_its_inputs(tiny, config):
    (row,) = moejax.run(config).rows
    preferring = moejax.dpo(tiny, PAIRS, epochs=2, lora_rank=2)
    want = train("grpo", preferring, steps=2, validation=PROMPTS).history
    assert row["dpo.last_loss"] == preferring.history.losses[-1]
    assert (row["grpo.last_reward"], row["grpo.best_step"]) == (want.rows[-1]["reward"], want.best["step"])
    lines = map(json.loads, (config.parent / "out/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "validation_reward" in line] == [0, 1, 2]
    assert list(config.parent.glob("out/0-dpo/tensorboard/events*"))
    with pytest.raises(moejax.MoejaxError, match="did you mean 'low_bytes'"):
        moejax.run(config, [f"steps.grpo.reward={config.parent}/rewards.py:low_byte", f"output={config.parent}/new"])
    assert not (config.parent / "new").exists()
    (config.parent / "rewards.py").write_text(REWARD.replace("<", ">"))
    with pytest.raises(moejax.MoejaxError, match="low_bytes has changed since"):
        moejax.run(config)


@pytest.mark.exhaustive
def test_two_processes_give_the_same_results(config):
    command = ["-m", "moejax", "run", config, f"output={config.parent / 'job'}", "--json"]
    (first, _), _ = jobs.run(command, command)
    (got,), (want,) = json.loads(first)["results"], moejax.run(config).rows
    assert got == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: moejax.dpo(lm, [*PAIRS, {"prompt": "a", "chosen": "b"}]), "record 4: a record for DPO has"),
        (lambda lm: moejax.dpo(lm, {"messages": CHAT, "chosen": "b", "rejected": "c"}), "has its reply already"),
        (lambda lm: moejax.dpo(lm, {"prompt": CHAT * 2, "chosen": CHAT, "rejected": CHAT}), "does not begin with its"),
        (lambda lm: moejax.dpo(lm, PAIRS, beta=0), "beta must be"),
        (lambda lm: moejax.dpo(lm, []), "nothing to learn"),
        (lambda lm: moejax.grpo(lm, ["a", {"question": "b"}], low_bytes), "record 2: a record for GRPO is"),
        (lambda lm: moejax.grpo(lm, ["a", "b" * 2048], low_bytes), "record 2: .* too many for the context"),
        (lambda lm: moejax.grpo(lm, "gsm8k", low_bytes), "looks like the name of some data"),
        (lambda lm: moejax.grpo(lm, PROMPTS, "low_bytes"), "the reward must be a function"),
        (lambda lm: moejax.grpo(lm, PROMPTS, low_bytes, group_size=1), "group_size must be"),
        (lambda lm: moejax.grpo(lm, PROMPTS, low_bytes, top_k=5), "the setting 'top_k' is unknown"),
        (lambda lm: moejax.grpo(lm, PROMPTS, lambda *_: None, **SAMPLING), r"record \d: the reward must be a finite"),
        (lambda lm: moejax.grpo(lm, PROMPTS, lambda *_: math.nan, **SAMPLING), "the reward must be a finite"),
    ],
)
def test_mistakes(tiny, call, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        call(tiny)

"""What the loop does around any loss: packing, validation, callbacks, the routers' health and trackers."""

import json
import pickle
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import moejax
from moejax.training.optimizer import learning_rate
from moejax.training.settings import Training
from tests.support.models import SMALL, tensor_values
from tests.support.numpy_model import forward, softmax
from tests.support.tiny import TINY
from tests.support.weights import nmse

pytestmark = pytest.mark.slow
RECORDS = [np.random.default_rng(size).integers(0, 256, size) for size in (9, 30, 4, 17, 22, 12)]
# Learning the letters helps with the held-out text, until their order is learnt too.
OVERFITTING = {"validation": "cab bca acb", "steps": 12, "learning_rate": 0.1, "schedule": "constant", "lora_rank": 2}
LETTERS = "abc abc abc abc"


@pytest.fixture(scope="module")
def tiny():
    return moejax.init(replace(TINY, layer_count=2, dense_layers=(0,), dense_width=32), tokenizer="bytes")


def loss_of(lm, records):
    ids, segments, scored = lm.batch(records)
    return -lm.trace(ids, segments=segments).logprobs[scored].mean()


def running_sum(x, at, state):
    return x + state[:, None], state + x[:, 0]


@pytest.mark.parametrize("model", ["small", "edited", pytest.param("hybrid", marks=pytest.mark.exhaustive)])
def test_packed_and_unpacked_runs_have_the_same_losses_and_gradients(request, model):
    lm = request.getfixturevalue(model.replace("edited", "tiny"))
    lm = lm.edit("mlp_out", running_sum, state=np.zeros(32, "f")) if model == "edited" else lm
    settings = {"epochs": 1, "sequence_length": 64, "accumulation": 6, "optimizer": optax.sgd(1.0), "lora_rank": 2}
    packed, apart = (moejax.finetune(lm, RECORDS, packing=packing, **settings) for packing in (True, False))
    (row,), (want,) = packed.history.rows, apart.history.rows
    assert row["loss"] == pytest.approx(want["loss"], rel=1e-6)
    assert (row["tokens"], row["padding"], want["padding"]) == (88, pytest.approx(1 - 88 / 128), 1 - 88 / 192)
    assert max(nmse(array, apart.tensors("lora_b")[name]) for name, array in packed.tensors("lora_b").items()) < 1e-9
    if model == "small":
        each = (
            softmax(forward(SMALL, tensor_values(SMALL), ids[:-1]))[range(len(ids) - 1), ids[1:]] for ids in RECORDS
        )
        assert row["loss"] == pytest.approx(-np.log(np.concatenate(list(each))).mean(), rel=1e-5)


def test_records_share_no_row_unasked_where_an_edit_might_look_along_it(tiny):
    lm = tiny.edit("mlp_out", lambda x, at: x + x.cumsum(axis=1))
    history = moejax.finetune(lm, RECORDS, epochs=1, accumulation=6, lora_rank=2).history
    assert history.losses == [pytest.approx(loss_of(lm, RECORDS), rel=1e-6)]


def test_validation_finds_the_best_step_which_is_kept_and_loads(tiny, tmp_path):
    settings = OVERFITTING | {"checkpoint_dir": tmp_path / "run", "validate_every": 1}
    last = moejax.finetune(tiny, LETTERS, **settings)
    history = last.history
    assert [row["step"] for row in history.validation] == list(range(13))
    assert 0 < history.best["step"] < 12
    assert history.validation[0]["loss"] == pytest.approx(loss_of(tiny, "cab bca acb"))
    assert history.validation[-1]["loss"] == pytest.approx(loss_of(last, "cab bca acb"))
    assert len(history.plot().axes[0].lines) == 2

    tiny.save(tmp_path / "base")
    loaded = moejax.load(tmp_path / "base", adapter=tmp_path / "run/best.gguf")
    again = moejax.finetune(tiny, LETTERS, keep_best=True, **settings)
    in_memory = moejax.finetune(tiny, LETTERS, keep_best=True, validate_every=1, **OVERFITTING)
    for best in (loaded, again, in_memory):
        assert loss_of(best, "cab bca acb") == pytest.approx(history.best["loss"])
    assert (again.history.validation, again.history.loads.tolist()) == (history.validation, history.loads.tolist())
    with pytest.raises(moejax.CheckpointError, match="differs in its validation"):
        moejax.finetune(tiny, LETTERS, **settings | {"validation": "other words"})
    other = settings | {"validation": "other words", "steps": 13, "allow_mismatch": True}
    assert [row["step"] for row in moejax.finetune(tiny, LETTERS, **other).history.validation] == [12, 13]


def test_a_step_that_is_saved_and_then_stops_the_run_can_still_be_the_best(tiny, tmp_path):
    settings = OVERFITTING | {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 1, "validate_every": 5}
    want = moejax.finetune(tiny, LETTERS, callback=lambda row: row.stop(), **settings | {"learning_rate": 0.01})
    again = moejax.finetune(tiny, LETTERS, keep_best=True, **settings | {"learning_rate": 0.01, "steps": 1})
    tiny.save(tmp_path / "base")
    for best in (again, moejax.load(tmp_path / "base", adapter=tmp_path / "run/best.gguf")):
        np.testing.assert_array_equal(best.logits(LETTERS), want.logits(LETTERS))


def test_a_callback_sees_the_model_and_stops_a_run_that_can_go_on(tiny, tmp_path):
    seen, models = [], []

    def watch(row):
        seen.append(row)
        if row["step"] != 2:
            models.append(row.model)
        if len(row.history.rows) == 3:
            row.stop()
        return True  # as tqdm's `update` does, which stops nothing

    settings = OVERFITTING | {"validate_every": 5, "checkpoint_dir": tmp_path}
    stopped = moejax.finetune(tiny, LETTERS, callback=watch, **settings)
    assert [row["step"] for row in stopped.history.validation] == [0, 3]
    assert loss_of(models[0], LETTERS) == pytest.approx(stopped.history.losses[1])
    assert json.loads(json.dumps(seen)) == pickle.loads(pickle.dumps(seen)) == stopped.history.rows
    with pytest.raises(moejax.MoejaxError, match="within the callback"):
        _ = seen[1].model
    whole = moejax.finetune(tiny, LETTERS, **OVERFITTING)
    assert moejax.finetune(tiny, LETTERS, **settings).history.losses == whole.history.losses


def test_a_loss_of_ones_own_is_used_as_it_is_now(tiny, tmp_path):
    def smoothed(logits, targets):
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(targets, 259), share))

    ids = RECORDS[1]
    logprobs = np.log(softmax(np.asarray(tiny.logits(ids[:-1]), np.float64)))
    for share in (0.9, 0.1):
        want = -(1 - share) * logprobs[range(29), ids[1:]].mean() - share * logprobs.mean()
        tuned = moejax.finetune(tiny, ids, loss=smoothed, steps=1, checkpoint_dir=tmp_path / str(share))
        assert tuned.history.losses == [pytest.approx(want, rel=1e-6)]
    with pytest.raises(moejax.CheckpointError, match="differs in its loss"):
        moejax.finetune(tiny, ids, loss=smoothed, steps=2, checkpoint_dir=tmp_path / "0.9")


def test_the_routers_health_is_that_of_a_trace(anywhere):
    lm, ids = anywhere.route(mask=[(2, 4)]), RECORDS[1]
    history = moejax.finetune(lm, [ids[:15], ids[15:]], steps=1, accumulation=2, packing=False).history
    trace = lm.trace([ids[:14], ids[15:29]], record=["router_logits", "expert_ids"])
    copies = 2 if lm.mesh else 1  # each row of the mesh takes a batch
    np.testing.assert_array_equal(history.loads, [copies * trace.loads])
    odds, (row,) = softmax(trace.router_logits), history.rows
    assert row["router_entropy"] == pytest.approx(-(odds * np.log(odds + 1e-30)).sum(axis=-1).mean(), rel=1e-4)
    assert row["dead_experts"] == (trace.loads == 0).sum() > 0
    assert row["imbalance"] == pytest.approx((trace.loads.max(axis=1) / trace.loads.mean(axis=1)).mean())


def test_the_bias_balances_the_experts_with_no_gradient_and_is_never_lost(tiny, tmp_path):
    lm, ids = tiny.route(bias={(1, 0): 0.5}), np.concatenate(RECORDS)
    settings = {"balance_rate": 0.002, "learning_rate": 0, "lora_rank": 2, "checkpoint_dir": tmp_path / "run"}
    first = moejax.finetune(lm, ids, steps=1, **settings)
    ((load,),), (bias,) = first.history.loads, first.tensors("exp_probs_b").values()
    np.testing.assert_allclose(bias, 0.002 * np.sign(load.mean() - load))
    tuned = moejax.finetune(lm, ids, steps=40, **settings)
    assert tuned.history.rows[0]["imbalance"] > 3
    assert tuned.history.rows[-1]["imbalance"] < 1.5
    with pytest.raises(moejax.MoejaxError, match="cannot hold the routers' biases"):
        tuned.unedited().save_adapter(tmp_path / "adapter.gguf")
    tuned.unedited().save(tmp_path / "saved")
    np.testing.assert_array_equal(moejax.load(tmp_path / "saved").logits(ids), tuned.unedited().logits(ids))


@pytest.mark.parametrize(
    ("schedule", "want"),
    [
        ("constant", optax.constant_schedule(1.0)),
        ("linear", optax.linear_schedule(1.0, 0, 7)),
        ("cosine", optax.cosine_decay_schedule(1.0, 7, 0.1)),
    ],
)
def test_the_schedules(schedule, want):
    settings = Training(steps=10, learning_rate=1, warmup_steps=3, schedule=schedule)
    rates = [learning_rate(settings, step) for step in range(10)]
    np.testing.assert_allclose(rates, [0.25, 0.5, 0.75, *map(want, range(7))], rtol=1e-6)


def test_tensorboard_gets_the_whole_curves_of_a_resumed_run(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = OVERFITTING | {"checkpoint_dir": tmp_path / "run"}
    moejax.finetune(tiny, LETTERS, **settings | {"steps": 2})
    history = moejax.finetune(tiny, LETTERS, tracker=f"tensorboard:{tmp_path / 'board'}", **settings).history
    events = EventAccumulator(str(tmp_path / "board"), {"tensors": 0}).Reload()
    for section, rows in [("train", history.rows), ("validation", history.validation)]:
        found = {each.step: each.tensor_proto.float_val[0] for each in events.Tensors(f"{section}/loss")}
        assert found == pytest.approx({row["step"]: row["loss"] for row in rows})


def test_weights_and_biases_gets_each_row_offline(tiny, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    summaries = []
    try:
        settings = OVERFITTING | {"steps": 2, "callback": lambda row: summaries.append(dict(wandb.run.summary))}
        history = moejax.finetune(tiny, LETTERS, tracker="wandb:letters", **settings).history
        assert wandb.run is None
    finally:
        wandb.teardown()
    assert [each["train/loss"] for each in summaries] == history.losses
    assert summaries[-1]["validation/loss"] == history.validation[-1]["loss"]
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"letters" in log.read_bytes()

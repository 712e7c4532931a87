from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moejax
from moejax.checkpoints.live import live_adapter
from moejax.training.gradients import Loss, gradients, measure
from moejax.training.optimizer import Optimizer
from moejax.training.parameters import trainable
from moejax.training.settings import Training
from tests.support.adapters import write_lora
from tests.support.models import LOPSIDED, tensor_values, write_gguf
from tests.support.numpy_model import forward, softmax
from tests.support.rehearsal import rehearse
from tests.support.steps import step_of
from tests.support.weights import nmse

SENTENCE = "The quick brown fox jumps. "
IDS = np.random.default_rng(1).integers(0, 259, 257)
SMALL = moejax.ModelConfig(
    vocabulary_size=260, hidden_size=32, layer_count=2, head_count=2, key_head_count=1, head_size=16,
    max_positions=32, expert_count=5, experts_per_token=2, expert_width=16, dense_layers=(0,), dense_width=48,
)  # fmt: skip
RESUMED = {
    "lora_rank": 2,
    "schedule": "constant",
    "warmup_steps": 4,
    "batch_size": 2,
    "targets": ["experts", "attention", "router"],
}


def assert_same_adapters(got, want, tolerance=0):
    pairs = zip(*(jax.tree.leaves(list(live_adapter(lm.model).values())) for lm in (got, want)), strict=True)
    assert max(nmse(*pair) for pair in pairs) <= tolerance


@pytest.mark.slow
def test_lora_learns_a_sentence_and_leaves_the_base_alone(lm, packed_file, tmp_path):
    before, ids = np.asarray(lm.logits(IDS[:20])), lm.tokenizer.encode(SENTENCE * 2)
    tuned = moejax.finetune(lm, SENTENCE * 4, steps=80, learning_rate=2e-3)  # a random model needs a high rate
    assert tuned.history.losses[0] > 5
    assert tuned.history.losses[-1] < 0.5
    assert tuned.generate(ids[:27], max_tokens=15, temperature=0).text == SENTENCE[:15]
    np.testing.assert_array_equal(lm.logits(IDS[:20]), before)
    assert tuned.model.weights()[0, "gate"].base.planes[0] is lm.model.weights()[0, "gate"].planes[0]
    tuned.save_adapter(tmp_path / "lora.gguf")
    np.testing.assert_array_equal(
        moejax.load(packed_file, adapter=tmp_path / "lora.gguf").logits(ids), tuned.logits(ids)
    )
    assert list(tuned.history.to_pandas()["step"]) == list(range(1, 81))
    assert len(tuned.history.plot().axes) == 4


def test_the_losses_follow_their_definitions_and_ignore_padding(exact_lm):
    logits = []

    def route(found, layer):
        logits.append(found)
        return softmax(np.where(found >= np.sort(found)[:, [-3]], found, -np.inf))

    odds = softmax(forward(LOPSIDED, tensor_values(LOPSIDED, "Q4_K_M"), IDS[:20], route=route))
    z = np.concatenate(logits)
    balance = 10 * ((z >= np.sort(z)[:, [-3]]).mean(axis=0) * softmax(z).mean(axis=0)).sum()
    want = -np.log(odds[np.arange(5, 20), IDS[6:21]]).mean(), balance, np.mean(np.log(np.exp(z).sum(axis=1)) ** 2)
    got = measure(exact_lm.model, {}, Loss(), step_of(IDS[:21], first_scored=6, length=300)).means()
    np.testing.assert_allclose(list(got.values()), want, rtol=1e-4)


def test_the_loss_never_holds_all_logits():
    model = moejax.init(replace(SMALL, vocabulary_size=151936, layer_count=1, max_positions=8192)).model
    data, settings = step_of(np.zeros(8193, int)), Training(lora_rank=0)

    def step(model):
        return gradients(model, trainable(model, settings), Loss(), data, settings)

    assert rehearse(model.runtime.partition, step, model).peak_bytes < 2**30  # they would take 4.6 GiB


@pytest.mark.parametrize("scoring", ["sigmoid", pytest.param("sqrt_softplus", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_model_is_trained_from_scratch(tmp_path, scoring):
    router = moejax.RouterConfig(scoring=scoring, biased=True)
    lm = moejax.init(replace(SMALL, router=router), tokenizer="bytes")
    settings = {"learning_rate": 1e-2, "balance_loss": 0.01, "z_loss": 1e-3, "schedule": "cosine", "weight_decay": 0.01}
    moejax.finetune(lm, SENTENCE * 40, lora_rank=0, steps=120, batch_size=2, **settings).save(tmp_path / "model")
    assert moejax.load(tmp_path / "model").generate("The quick", max_tokens=10, temperature=0).text == " brown fox"
    assert moejax.compare(lm, None, SENTENCE).perplexity > 200


@pytest.mark.slow
def test_accumulating_gives_the_gradient_of_one_large_batch():
    common = {"steps": 1, "lora_rank": None, "optimizer": optax.sgd(1e3), "shuffle": False}
    got = moejax.finetune(moejax.init(SMALL), IDS[:40], accumulation=2, **common)
    want = moejax.finetune(moejax.init(SMALL), IDS[:40], batch_size=2, **common)
    assert max(nmse(array, want.model.weights()[name]) for name, array in got.model.weights().items()) < 1e-9


@pytest.mark.slow
def test_training_obeys_the_routing_and_its_targets(tmp_path):
    lm = moejax.init(SMALL).route(mask=[(1, 3)])
    tuned = moejax.finetune(lm, IDS, steps=2, targets=["experts", "router"])
    adapter = live_adapter(tuned.model)
    assert {role for _, role in adapter} == {"gate", "up", "down", "router"}
    assert adapter[1, "down"].b.any(axis=(1, 2)).tolist() == [True, True, True, False, True]
    np.testing.assert_array_equal(adapter[1, "router"].b, np.eye(5))
    assert adapter[1, "router"].a.any()
    tuned.unedited().save_adapter(tmp_path / "lora.gguf")
    moejax.init(SMALL).save(tmp_path / "base")
    again = moejax.load(tmp_path / "base", adapter=tmp_path / "lora.gguf").route(mask=[(1, 3)])
    assert nmse(again.logits(IDS[:20]), tuned.logits(IDS[:20])) < 1e-12


@pytest.mark.slow
def test_six_steps_equal_three_and_three_bit_for_bit(tmp_path):
    lm, folder, seen = moejax.init(SMALL), tmp_path / "checkpoints", []
    want = moejax.finetune(lm, IDS, steps=6, **RESUMED)
    moejax.finetune(lm, IDS, steps=3, checkpoint_dir=folder, **RESUMED)
    got = moejax.finetune(lm, IDS, steps=6, checkpoint_dir=folder, callback=seen.append, **RESUMED)
    assert [row["step"] for row in seen] == [4, 5, 6]
    assert got.history.losses == want.history.losses
    assert_same_adapters(got, want)
    assert sorted(path.name for path in folder.iterdir()) == ["step_6", "training.json"]
    for other, data, changes, message in [
        (lm, IDS[1:], {}, "differs in its data"),
        (moejax.init(SMALL, 1), IDS, {}, "differs in its model"),
        (lm, IDS, {"seed": 1}, "differs in its seed"),
        (lm, IDS, {"steps": 5}, "at step 6 already"),
    ]:
        with pytest.raises(moejax.MoejaxError, match=message):
            moejax.finetune(other, data, checkpoint_dir=folder, **{"steps": 6} | RESUMED | changes)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_step_on_a_mesh_matches_one_device(tmp_path, backend):
    path = write_gguf(
        tmp_path / "model.gguf", config := LOPSIDED | {"num_key_value_heads": 2, "num_attention_heads": 8}
    )
    write_lora(tmp_path / "lora.gguf", config, only="blk")
    settings = {"steps": 1, "batch_size": 2, "sequence_length": 32, "balance_loss": 0.1, "optimizer": optax.sgd(1e3)}
    models = [
        moejax.load(path, backend=backend, adapter=tmp_path / "lora.gguf", mesh=mesh)
        for mesh in ({"data": 2, "expert": 2}, None)
    ]
    got, want = (moejax.finetune(lm, IDS, **settings) for lm in models)
    assert got.history.rows[0]["gradient_norm"] == pytest.approx(want.history.rows[0]["gradient_norm"], rel=1e-4)
    assert_same_adapters(got, want, 1e-8)
    parameters = trainable(got.model, Training())
    state = Optimizer(got.model.runtime.partition, Training(steps=1), None).first_state(parameters, {})
    adam = state.optimizer["0"][0]
    for key, (share, in_training) in {
        "gate.a": ((5, 4, 256), (5, 4, 128)),
        "query.b": ((256, 4), (128, 4)),
        "output.a": ((4, 256), (4, 128)),
    }.items():
        assert parameters["0"][key].addressable_shards[0].data.shape == share
        for array in (state.parameters["0"][key], adam.mu[key], adam.nu[key]):
            assert array.addressable_shards[0].data.shape == in_training


@pytest.mark.slow
def test_a_users_own_loop(lm):
    model, ids = lm.lora(rank=2).model, IDS[:20]
    graph, lora, frozen = nnx.split(model, nnx.LoRAParam, ...)

    @jax.jit
    def step(lora, frozen):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(ids[:-1]).logits, ids[1:]).mean()

        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(
            nnx.merge(graph, lora, frozen)
        )
        return value, jax.tree.map(lambda array, gradient: array - 0.1 * gradient, lora, gradients)

    first, lora = step(lora, frozen)
    assert step(lora, frozen)[0] < first - 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rnk": 4}, "did you mean 'lora_rank'"),
        ({"lora_rank": 0}, "full training needs float weights, and model.embedding is Q4_K"),
        ({"targets": "dense"}, "none of the targets"),
        ({"targets": ["norms"]}, "with LoRA, the target 'norms'"),
        ({"targets": 5}, "targets must be a name"),
        ({"steps": 0}, "steps must be"),
        ({"learning_rate": "fast"}, "learning_rate must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"packing": "no"}, "packing must be True, False or 'joined'"),
        ({"keep_best": True}, "keep_best needs validation"),
        ({"tracker": "mlflow"}, "the tracker 'mlflow' is not supported"),
        ({"validation": [[1, 2], {"txt": "a"}]}, "in the validation data: record 2"),
        ({"validation": "gsm8k"}, "looks like the name of some data"),
        ({"loss": lambda logits: logits}, r"called as loss\(logits, targets\)"),
        ({"loss": lambda logits, targets: logits.sum()}, "a number for each token"),
    ],
)
def test_mistakes(lm, settings, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        moejax.finetune(lm, SENTENCE, **settings)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(moejax.MoejaxError, match="at step 2 the loss or its gradient is not finite"):
        moejax.finetune(moejax.init(SMALL), IDS, steps=3, optimizer=optax.sgd(np.inf))

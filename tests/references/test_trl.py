"""The losses of SFT, DPO and GRPO, and their adapters' gradients, against TRL's own trainers."""

from collections import defaultdict
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.text import ChatTemplate
from tests.support import peers
from tests.support.chats import turn
from tests.support.tiny import TINY
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
ADAPTED = r"attn_(q|k|v|output)\.|down_exps"  # PEFT gives an expert's gate and up one factor between them
RATE, LARGE = 0.5, 2.0**20


CHATS = [
    {"prompt": [turn("user", "Hi")], "completion": [turn("assistant", "Hello there")]},
    {"prompt": [turn("user", "a"), turn("assistant", "b"), turn("user", "c?")], "completion": [turn("assistant", "d")]},
    {"prompt": [turn("system", "Be brief"), turn("user", "2+2")], "completion": [turn("assistant", "It is 4.")]},
]
PAIRS = [
    {"prompt": "The sky is", "chosen": " blue", "rejected": " a shade of green"},
    {"prompt": "1, 2,", "chosen": " 3, 4, 5", "rejected": " 3, 7"},
    {"prompt": "Say no", "chosen": ": no", "rejected": "thing"},
]
PROMPTS = [{"prompt": "Count:"}, {"prompt": "Once upon a time"}]
CLIPPED = {"beta": 0.05, "epsilon": 0.02, "epsilon_high": 0.03}
IN_TRL = CLIPPED | {"max_steps": 2, "num_iterations": 2, "num_generations": 4, "max_completion_length": 64}
OURS = CLIPPED | {"steps": 1, "updates": 2, "group_size": 4, "max_tokens": 64, "accumulation": 2}


def write_model(home):
    """Nothing follows a turn's end token, which TRL would score."""
    tokenizer, rng = byte_tokenizer(), np.random.default_rng(0)
    source = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    source += "{{ 'assistant\n' if add_generation_prompt }}"
    tokenizer._template = ChatTemplate(source, {"eos_token": "<|im_end|>"})
    lm = moejax.init(replace(TINY, layer_count=2), tokenizer=tokenizer)
    weights = {name: rng.normal(0, 0.2, old.shape) for name, old in lm.tensors().items() if old.ndim > 1}
    lm.replace(weights).save(home / "model", "safetensors", dtype="float32")
    lm = moejax.load(home / "model").lora(rank=2, alpha=4, match=ADAPTED)
    factors = {name: rng.normal(0, 0.05, old.shape) for name, old in lm.tensors("lora_b").items()}
    lm.replace(factors).save_adapter(home / "start", "peft")


def sgd_ending_in_its_gradients(updates):
    """After the last update, each factor is its own gradient times `LARGE`. The experts' gate and up never move."""

    def update(gradients, count, parameters):
        def change(path, gradient, factor):
            moved = jnp.where(count + 1 == updates, LARGE * gradient - factor, -RATE * gradient)
            return 0 * moved if path[-1].key.startswith(("gate", "up")) else moved

        return jax.tree.map_with_path(change, gradients, parameters), count + 1

    return optax.GradientTransformation(lambda parameters: jnp.int32(0), update)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For each method: our model, TRL's log, and TRL's last gradients as an adapter."""
    write_model(home := tmp_path_factory.mktemp("trl"))
    lm = moejax.load(home / "model", adapter=home / "start")

    options = {"steps": 3, "optimizer": sgd_ending_in_its_gradients(3)}
    ours = {"SFT": moejax.finetune(lm, CHATS, **options), "DPO": moejax.dpo(lm, PAIRS, 0.02, **options)}
    runs = {
        "SFT": {"method": "SFT", "records": CHATS, "settings": {"max_steps": 3}},
        "DPO": {"method": "DPO", "records": PAIRS, "settings": {"max_steps": 3, "beta": 0.02}},
    }
    for name, ratio, mean in [("GRPO", "token", "dapo"), ("GSPO", "sequence", "grpo")]:
        samples = defaultdict(list)

        def reward(record, completion, samples=samples):
            ids = completion.token_ids + ([] if completion.end_token is None else [completion.end_token])
            samples[record["prompt"]].append((ids, sum(ids) % 5))
            return sum(ids) % 5

        ours[name] = moejax.grpo(lm, PROMPTS, reward, ratio=ratio, optimizer=sgd_ending_in_its_gradients(2), **OURS)
        assert 0 < ours[name].history.rows[0]["cut_off"] < 1
        settings = IN_TRL | {"importance_sampling_level": ratio, "loss_type": mean}
        runs[name] = {"method": "GRPO", "records": PROMPTS, "settings": settings, "samples": samples}

    shared = {"folder": home / "model", "adapter": home / "start", "rate": RATE}
    logs = peers.trl("train", runs={name: run | shared | {"saved_to": home / name} for name, run in runs.items()})
    return {name: (ours[name], logs[name], moejax.load(home / "model", adapter=home / name)) for name in runs}


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO", "GSPO"])
def test_the_losses_and_the_adapters_gradients_are_trls(trained, method):
    ours, log, theirs = trained[method]
    want = [row["loss"] for row in log]
    if method.startswith("G"):  # its one step is the mean of two updates, of which the second is clipped
        want = [np.mean(want)]
        assert ours.history.rows[0]["clipped"] > 0
        assert ours.history.rows[0]["kl"] == pytest.approx(np.mean([row["kl"] for row in log]), rel=1e-3)
    np.testing.assert_allclose(ours.history.losses, want, atol=1e-5, rtol=0)
    got = ours.tensors("lora_")
    worst = max(nmse(got[name] / LARGE, gradient) for name, gradient in theirs.tensors("lora_").items()) ** 0.5
    print(method, "loss:", np.abs(np.subtract(ours.history.losses, want)).max(), "gradients:", worst)
    assert worst < 1e-5

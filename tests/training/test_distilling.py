import csv
import json

import numpy as np
import pytest
from jax.tree_util import Partial

import moejax
from tests.support.models import SMALL, tensor_values
from tests.support.numpy_model import forward, softmax

IDS = np.random.default_rng(1).integers(0, 256, 41)


def scale(factor, x, at):
    return x * factor


@pytest.mark.slow
def test_the_loss_is_the_divergence_from_the_teacher_under_frozen_edits(anywhere):
    student = anywhere.route(1).edit("mlp_out", Partial(scale, 0.5), 2)
    tuned = moejax.finetune(student, IDS, teacher=anywhere, steps=12, batch_size=2, learning_rate=3e-3)

    def edit(point, layer, x):
        return x / 2 if (point, layer) == ("mlp_out", 2) else x

    taught, own = (
        softmax(forward(SMALL, tensor_values(SMALL), IDS[:-1], **how))
        for how in ({}, {"experts_per_token": 1, "edit": edit})
    )
    assert tuned.history.losses[0] == pytest.approx((taught * np.log(taught / own)).sum(axis=1).mean(), rel=1e-4)
    assert tuned.history.losses[-1] < tuned.history.losses[0] / 2
    assert tuned.model.edits[0].arrays == (0.5,)


def test_a_teacher_must_fit(small, small_file):
    with pytest.raises(moejax.MoejaxError, match="the teacher one of 301"):
        moejax.finetune(
            small, IDS, teacher=small.replace({"token_embd.weight": np.ones((301, 96)), "output.weight": None})
        )
    with pytest.raises(moejax.MoejaxError, match="on the same devices"):
        moejax.finetune(small, IDS, teacher=moejax.load(small_file, mesh={"expert": 2}))


@pytest.mark.slow
def test_a_run_distils_from_its_own_start_which_may_have_a_peft_adapter(small, small_file, tmp_path):
    small.lora(2).save_adapter(tmp_path / "adapter", format="peft")
    (tmp_path / "text.txt").write_text("Some words to learn from.")
    steps = [{"finetune": {"data": "train", "steps": 1, "distil": True}}]
    config = {"model": {"source": str(small_file), "adapter": "adapter"}, "data": {"train": "text.txt"}, "steps": steps}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"output": str(tmp_path / "out")}))
    moejax.run(tmp_path / "run.yaml")
    (row,) = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    assert [abs(float(value)) < 1e-5 for name, value in row.items() if "first_loss" in name] == [True]

"""A folder of checkpoints belongs to one piece of work, and to one process at a time."""

import shutil
from dataclasses import replace

import numpy as np
import optax
import pytest

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.text import ChatTemplate
from tests.support.tiny import TEXT, TINY

pytestmark = pytest.mark.slow
DOWN = "blk.0.ffn_down_exps.weight"


def model(sign=1, strength=0.5, tokenizer="bytes", **options):
    lm = moejax.init(TINY, tokenizer=tokenizer, **options)
    lm = lm.replace({DOWN: sign * np.asarray(lm.tensors(DOWN)[DOWN])}, quantize="Q8_0")
    return lm.edit("mlp_out", lambda x, at: strength * x)


def steps_taken(folder, lm, steps=2, rate=1e-3, **options):
    taken, optimizer = [], optax.adam(optax.linear_schedule(rate, 0, 10))
    options |= {"steps": steps, "sequence_length": 32, "targets": ["experts"], "optimizer": optimizer}
    moejax.finetune(lm, TEXT, checkpoint_dir=folder, **{"callback": taken.append} | options)
    return [row["step"] for row in taken]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    steps_taken(folder := tmp_path_factory.mktemp("begun"), model(), steps=1)
    return folder


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "moved")


def another_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer._template = ChatTemplate("another")
    return tokenizer


def test_other_work_is_refused_by_what_differs(folder):
    for lm, options, what in [
        (model(sign=-1), {}, "model's weights"),
        (model(strength=0.6), {}, "model's edits"),
        (model().route(mask=[(0, 1)]), {}, "model's routing"),
        (model(tokenizer=another_tokenizer()), {}, "tokenizer"),
        (replace(model(), context=16), {}, "model's edits and context"),
        (model(), {"rate": 1.1e-3}, "optimizer"),
    ]:
        with pytest.raises(moejax.CheckpointError, match=f"differs in its {what};"):
            steps_taken(folder, lm, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.exhaustive)
            for each in ({"backend": "reference"}, {"mesh": {"expert": 3}})
        ),
    ],
)
def test_the_same_work_goes_on_from_a_moved_folder(folder, options):
    assert steps_taken(folder, model(**options)) == [2]


def test_a_mismatch_that_is_meant_becomes_the_folders_work(folder):
    assert steps_taken(folder, model(), rate=1e-4, allow_mismatch=True) == [2]
    assert steps_taken(folder, model(), rate=1e-4) == []


def test_a_mismatch_that_cannot_be_resumed_leaves_the_folder_as_it_was(folder):
    with pytest.raises(moejax.CheckpointError):
        steps_taken(folder, model(), lora_rank=2, allow_mismatch=True)
    assert steps_taken(folder, model()) == [2]


def test_a_second_writer_is_refused(folder):
    def intrude(row):
        with pytest.raises(moejax.CheckpointError, match="another process is running"):
            steps_taken(folder, model(), steps=3)

    steps_taken(folder, model(), callback=intrude)
    assert sorted(path.name for path in folder.iterdir()) == ["step_2", "training.json"]


def test_a_rate_beside_an_optimizer_is_not_ignored():
    with pytest.raises(moejax.MoejaxError, match="learning_rate is a setting of the built-in AdamW"):
        steps_taken(None, model(), learning_rate=0.1)

"""The worked examples against transformers with hooks, and on Granite."""

import pytest

import moejax
from experiments import interpret, own_family, own_router, policy_gradient, speculate
from tests.support import granite, peers
from tests.support.folders import write_hugging_face
from tests.support.models import SMALL
from tests.support.tables import numbers_in
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
on_granite = [pytest.mark.granite, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    "model", [pytest.param("small", marks=pytest.mark.exhaustive), pytest.param("granite", marks=on_granite)]
)
def test_the_lens_patching_and_attribution_are_those_of_hooks(model, tmp_path):
    folder = granite.download() if model == "granite" else write_hugging_face(tmp_path / "model", SMALL)
    lm, prompts = moejax.load(folder, backend="reference", dtype="float32"), ([5, 6, 7, 8, 9], [5, 60, 7, 8, 90])
    if model == "granite":
        prompts = [lm.tokenizer.encode(f"The capital of {country} is") for country in ("France", "China")]
    want = peers.transformers("hooks", folder=folder, clean=prompts[0], corrupt=prompts[1])
    errors = {name: nmse(got, want[name]) for name, got in interpret.measure(lm, *prompts).items()}
    print(errors)
    assert errors.keys() == want.keys()
    assert all(error < 1e-6 for error in errors.values())


@pytest.mark.granite
@pytest.mark.exhaustive
def test_speculating_gives_the_same_tokens_on_the_reference(capsys):
    speculate.main("granite", length=16, backend="reference")
    assert [row[:2] for row in numbers_in(capsys)] == [[16, 16]] * 3


@pytest.mark.granite
@pytest.mark.exhaustive
def test_generation_and_training_agree_on_the_reference(capsys):
    policy_gradient.main("granite", steps=3, samples=1, tokens=8, backend="reference")
    assert [gap < 1e-4 for *_, gap in numbers_in(capsys)] == [True] * 3


@pytest.mark.granite
@pytest.mark.exhaustive
def test_a_router_of_ones_own_is_trained_in_packed_granite(data_folder, tmp_path, capsys):
    own_router.main("granite", data_folder / "wiki.valid.txt", tmp_path / "tuned", quantize="Q8_0")
    (before, after), (difference,) = numbers_in(capsys)
    assert after < before
    assert difference == 0


def test_mixtral_from_outside_gives_transformers_logits(tmp_path, capsys):
    ids = list(range(3, 43))
    want = peers.transformers("write_mixtral", folder=tmp_path / "mixtral", ids=ids)
    own_family.main(tmp_path / "mixtral", *ids)
    error = nmse(moejax.load(tmp_path / "mixtral").logits(ids), want["logits"])
    assert str(want["reply"]) in capsys.readouterr().out
    print(f"NMSE {error:.1e}")
    assert error < 1e-6

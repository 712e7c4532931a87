"""The worked examples, on a small random model. tests/references/test_ideas.py has them on Granite."""

import re
from pathlib import Path

import pytest

import moejax
from experiments import (
    interpret,
    merge_and_distil,
    own_family,
    own_router,
    policy_gradient,
    speculate,
    sticky_router,
    upcycle,
)
from tests.support.models import SMALL, write_gguf
from tests.support.tables import numbers_in

SCRIPTS = interpret, merge_and_distil, own_family, own_router, policy_gradient, speculate, sticky_router, upcycle
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("examples") / "model.gguf"
    return str(write_gguf(path, SMALL | {"num_hidden_layers": 2, "mlp_only_layers": []}))


@pytest.fixture
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    return Path("text.txt")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_it_is_short_and_uses_only_public_names(script):
    source = Path(script.__file__).read_text()
    assert len(source.splitlines()) < (100 if script is own_family else 60)
    assert set(re.findall(r"moejax\.(\w+)", source)) <= set(moejax.__all__)
    assert not re.search(r"\._[a-z]|\.model\.", source)


@exhaustive
def test_interpret(model, text):
    interpret.main(model, clean="a cat", corrupt="a dog")
    assert Path("interpret.png").read_bytes().startswith(b"\x89PNG")


@exhaustive
def test_sticky_router(model, text, capsys):
    sticky_router.main(model, text, chunks=2, context=64)
    rates = [row[2] for row in numbers_in(capsys)]
    assert rates == sorted(rates)
    assert rates[-1] > rates[0] + 0.2


@exhaustive
def test_merge_and_distil(model, text, capsys):
    merge_and_distil.main(model, text, text, steps=3, chunks=2, context=32)
    whole, merged, pruned = numbers_in(capsys)
    assert len({*whole, *merged[:2], *pruned[:2]}) == 5


@exhaustive
def test_upcycle(text, capsys):
    upcycle.main(text, text, steps=10)
    (change,), dense, sparse = numbers_in(capsys)
    assert change < 1e-4
    assert sparse[0] == pytest.approx(dense[0], abs=2e-4)
    assert sparse[1] < sparse[0]


@exhaustive
def test_speculate(model, capsys, monkeypatch):
    monkeypatch.setattr(speculate, "PROMPTS", speculate.PROMPTS[:1])
    speculate.main(model, length=24)
    ((same, length, accepted),) = numbers_in(capsys)
    assert same == length == 24
    assert 0 < accepted < 100


@exhaustive
def test_policy_gradient(model, capsys):
    policy_gradient.main(model, steps=2, samples=2, backend="reference")
    rows = numbers_in(capsys)
    assert len(rows) == 2
    assert all(reward > 0 and gap < 1e-4 for _, reward, gap in rows)


@exhaustive
def test_own_router(model, text, capsys):
    own_router.main(model, text, Path("tuned"), steps=10, length=32)
    (before, after), (difference,) = numbers_in(capsys)
    assert after < before
    assert difference == 0

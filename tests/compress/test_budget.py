"""Sizes, and the choice of types within one."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax import MoejaxError
from moejax.checkpoints import open_checkpoint
from moejax.compress.budget import Budget, candidates, cheapest
from moejax.compress.recipe import Recipe, gguf_names
from moejax.compress.to_gguf import GGUFWriting
from moejax.quant import FORMATS
from tests.support.models import QWEN3_30B, write_gguf


@given(st.integers(0, 2**32 - 1), st.integers(0, 200))
def test_the_knapsack_finds_what_trying_everything_finds(seed, most):
    rng = np.random.default_rng(seed)
    sizes = [[0, *np.sort(rng.integers(1, 60, 3))] for _ in range(5)]
    costs = rng.random((5, 4))

    def total(table, choices):
        return sum(own[at] for own, at in zip(table, choices, strict=True))

    want = min(total(costs, each) for each in product(range(4), repeat=5) if total(sizes, each) <= most)
    found = cheapest(sizes, costs, 0, most)
    assert total(sizes, found) <= most
    assert total(costs, found) == pytest.approx(want)


@pytest.fixture(scope="module")
def header_only(tmp_path_factory):
    """Six layers of the 30B shape, in a file that is nearly all a hole."""
    path = tmp_path_factory.mktemp("large") / "model.gguf"
    write_gguf(path, QWEN3_30B | {"num_hidden_layers": 6, "vocab_size": 2000}, "BF16", source=None)
    with path.open("ab") as file:
        file.truncate(8 << 30)
    return path


@pytest.mark.parametrize("split_bytes", [0, 300 * 10**6])
def test_a_size_is_filled_but_never_exceeded(header_only, tmp_path, rng, split_bytes):
    checkpoint = open_checkpoint(header_only)
    options = candidates(checkpoint)

    def file_bytes(types):
        return GGUFWriting(
            checkpoint, Recipe(None, types), tmp_path / "o.gguf", labels={}, split_bytes=split_bytes
        ).output.size

    def bits(kind):
        return 8 * FORMATS[kind].block_bytes / FORMATS[kind].block_size if kind in FORMATS else 32

    stakes = dict(zip(options, rng.lognormal(0, 2, len(options)), strict=True))
    costs = {name: {kind: stakes[name] * 4 ** -bits(kind) for kind in options[name]} for name in options}
    smallest, largest = ({name: own[end] for name, own in options.items()} for end in (0, -1))
    for size in np.geomspace(file_bytes(smallest), file_bytes(largest), 5).round().astype(int).tolist():
        assert 0.98 * size <= file_bytes(Budget(checkpoint, size, smallest, (), file_bytes).spent_on(costs)) <= size
    assert Budget(checkpoint, 10**12, smallest, (), file_bytes).spent_on(costs) == largest


def test_an_impossible_size_is_refused_at_once_with_the_smallest(header_only, tmp_path):
    checkpoint, out = open_checkpoint(header_only), tmp_path / "out.gguf"
    plan = {gguf_names(checkpoint)[name]: own[0] for name, own in candidates(checkpoint).items()}
    least = moejax.quantize(header_only, out, types=plan, calibration="some text " * 9, dry_run=True).bytes
    assert 1.5 < 8 * least / (6 * 623e6) < 1.65
    with pytest.raises(MoejaxError, match=f"its smallest file is {least:,} bytes"):
        moejax.quantize(header_only, out, size=least - 1, calibration="some text " * 9)
    assert not list(tmp_path.iterdir())

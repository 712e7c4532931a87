"""Every TPU kernel, lowered at the real sizes and held to the rules. Nothing here needs libtpu."""

import jax
import pytest

from moejax.api.model_loader import ModelLoader
from moejax.checkpoints.presets import PRESETS
from moejax.kernels import Kernels
from moejax.kernels.dispatch import Target
from tests.support.full_size import operation, outline_of
from tests.support.tpu_rules import CHIPS, AbsentTpu, absent_mesh, broken_rules, lower
from tests.support.weights import DISTINCT, KINDS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("chip", CHIPS)]


def assert_lowers_well(chip, outline, name, tokens, count=None):
    kernels = Kernels("tpu", Target(AbsentTpu(CHIPS[chip][0]), peers=count or 1))
    partition = ModelLoader(kernels, count and absent_mesh(chip, count), None).partition(outline)
    function, operands, _ = operation(partition, outline, name, tokens)
    if not count:
        operands = jax.tree.map(lambda leaf: leaf.update(sharding=None), operands)  # no device to be on
    lowered = lower(chip, function, operands, count)
    assert not broken_rules(chip, lowered)
    assert {label for name, label in kernels.used.items() if name not in ("exchange", "delta_rule")} == {"tpu"}
    return lowered.as_text()


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "30b")) for name in PRESETS]
)
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("step", 1),
        ("step", 2048),
        ("experts", 256),
        ("experts", 512),
        ("packed_attention", 2048),
        ("input_gradient", 8192),
        ("weight_gradient", 8192),
    ],
)
def test_every_kernel(chip, model, name, tokens):
    assert_lowers_well(chip, outline_of(model, "Q4_K_M"), name, tokens)


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.exhaustive), 2048])
def test_the_whole_80b_steps_on_4_chips(chip, tokens):
    text = assert_lowers_well(chip, outline_of("next-80b", "Q4_K_M", None), "step", tokens, count=4)
    assert "mhlo.num_partitions = 4" in text


@pytest.mark.parametrize(
    "kind",
    [kind if kind in KINDS else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in DISTINCT]
    + ["BF16", "F32"],
)
def test_every_way_of_decoding_in_the_largest_tiles(chip, kind):
    for name in ("experts", "input_gradient"):
        assert_lowers_well(chip, outline_of("235b", kind), name, 8192)


@pytest.mark.parametrize("name", ["step", "input_gradient", "weight_gradient"])
def test_the_users_settings_of_jax_do_not_reach_the_kernels(chip, name):
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        assert_lowers_well(chip, outline_of("30b", "Q4_K"), name, 32)


@pytest.mark.parametrize("tokens", [1, 2048])
def test_the_whole_235b_steps_on_16_chips(chip, tokens):
    text = assert_lowers_well(chip, outline_of("235b", "Q4_K_M", 94), "step", tokens, count=16)
    assert "mhlo.num_partitions = 16" in text
    assert ("ragged_all_to_all" in text) == (tokens > 1)

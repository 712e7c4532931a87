"""Every TPU kernel, lowered at the real sizes and held to the rules. Nothing here needs libtpu."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shaped

from moejax.api.model_loader import ModelLoader
from moejax.checkpoints.presets import PRESETS
from moejax.kernels import KeysAndValues, matmul
from moejax.kernels.delta_rule.recurrence import Chains, Chunks
from moejax.kernels.mosaic_tpu.kernels import attention_gradients, carry_memory
from tests.support.families import PUBLISHED_SHAPES
from tests.support.full_size import _adapted, _train, abstract_model, operation, outline_of
from tests.support.tpu_rules import absent_kernels, absent_mesh, broken_rules, lower, lowered_programs
from tests.support.weights import DISTINCT, KINDS

pytestmark = pytest.mark.slow
on_every_chip = pytest.mark.parametrize(
    "chip", ["v6e", *(pytest.param(chip, marks=pytest.mark.exhaustive) for chip in ("v4", "v5e", "7x"))]
)


def assert_lowers_well(chip, outline, name, tokens, count=None):
    kernels = absent_kernels(chip, count)
    partition = ModelLoader(kernels, count and absent_mesh(chip, count), None).partition(outline)
    function, operands, _ = operation(partition, outline, name, tokens)
    if not count:
        operands = jax.tree.map(lambda leaf: leaf.update(sharding=None), operands)  # no device to be on
    lowered = lower(chip, function, operands, count)
    assert not broken_rules(chip, lowered)
    assert {label for name, label in kernels.used.items() if name != "exchange"} == {"tpu"}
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
@on_every_chip
def test_every_kernel(chip, model, name, tokens):
    assert_lowers_well(chip, outline_of(model, "Q4_K_M"), name, tokens)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", PUBLISHED_SHAPES)
@pytest.mark.parametrize("tokens", [1, 2048])
def test_the_other_families_steps(model, tokens):
    assert_lowers_well("v5e", outline_of(model, "Q4_K_M"), "step", tokens)


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.exhaustive), 2048])
@on_every_chip
def test_the_whole_80b_steps_on_4_chips(chip, tokens):
    text = assert_lowers_well(chip, outline_of("next-80b", "Q4_K_M", None), "step", tokens, count=4)
    assert "mhlo.num_partitions = 4" in text


@pytest.mark.parametrize(
    "kind",
    [kind if kind in KINDS else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in DISTINCT]
    + ["BF16", "F32"],
)
@on_every_chip
def test_every_way_of_decoding_in_the_largest_tiles(chip, kind):
    for name in ("experts", "input_gradient"):
        assert_lowers_well(chip, outline_of("235b", kind), name, 8192)


@pytest.mark.parametrize("name", ["step", "input_gradient", "weight_gradient"])
@on_every_chip
def test_the_users_settings_of_jax_do_not_reach_the_kernels(chip, name):
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        assert_lowers_well(chip, outline_of("30b", "Q4_K"), name, 32)


@pytest.mark.parametrize("tokens", [1, 2048])
@on_every_chip
def test_the_whole_235b_steps_on_16_chips(chip, tokens):
    text = assert_lowers_well(chip, outline_of("235b", "Q4_K_M", 94), "step", tokens, count=16)
    assert "mhlo.num_partitions = 16" in text
    assert ("ragged_all_to_all" in text) == (tokens > 1)


@pytest.mark.parametrize(("chip", "kind"), [("v4", "IQ4_XS"), ("v4", "F32"), ("7x", "Q4_K")])
def test_the_oldest_and_the_newest_chip(chip, kind):
    """A v4 has no gather for a table of 16, and no room for a float32 gate and up at once."""
    assert_lowers_well(chip, outline_of("235b", kind), "experts", 8192)


@on_every_chip
@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("rank", [1, 16, 200])
def test_an_adapters_factors_and_their_gradients(chip, tokens, rank):
    kernels = absent_kernels(chip)

    def loss(x, a, b, ids):
        (inner,) = matmul(kernels, x, [a], ids)
        return matmul(kernels, inner, [b], ids)[0].var()

    floats = [Shaped(shape, jnp.float32) for shape in [(tokens, 4096), (128, rank, 4096), (128, 1536, rank)]]
    assert not broken_rules(chip, lower(chip, jax.grad(loss, (0, 1, 2)), [*floats, Shaped((tokens, 8), jnp.int32)]))


@on_every_chip
@pytest.mark.parametrize("tokens", [2048, 16384])
@pytest.mark.parametrize(("head", "packed"), [(128, False), (256, True)])
def test_the_gradients_of_attention(chip, tokens, head, packed):
    target, group = absent_kernels(chip).target, 8
    queries, keys = (Shaped((1, 4, length, head), jnp.bfloat16) for length in (tokens * group, tokens))
    edge, by_row = Shaped((1,), jnp.int32), Shaped(queries.shape[:3], jnp.float32)
    firsts = Shaped((1, tokens * group), jnp.int32) if packed else None

    def gradients(queries, cache, starts, stops, *rest):
        return attention_gradients(target, queries, cache, starts, stops, group, *rest)

    operands = queries, KeysAndValues(keys, keys), edge, edge, firsts, by_row, queries, by_row
    assert not broken_rules(chip, lower(chip, gradients, operands))


@on_every_chip
@pytest.mark.parametrize("tokens", [2048, 16384])
@pytest.mark.parametrize("head", [128, 256])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_delta_rules_recurrence(chip, tokens, head, reverse):
    each = 2, tokens // 64, 32
    by_token = Shaped((*each, 64, head), jnp.bfloat16)
    extras = Shaped((*each, head, head), jnp.bfloat16) if reverse else None
    chunks = Chunks(Shaped(each, jnp.float32), by_token, by_token, Shaped((*each, head, 64), jnp.float32), extras)
    operands = Shaped((4, 32, head, head), jnp.float32), Chains(*[Shaped((2,), jnp.int32)] * 3), chunks
    carry = partial(carry_memory, absent_kernels(chip).target, reverse=reverse)
    assert not broken_rules(chip, lower(chip, carry, operands))


@pytest.mark.parametrize(
    ("model", "rank", "data"),
    [
        ("30b", 0, 8),
        *(pytest.param("235b", 8, data, marks=pytest.mark.exhaustive) for data in (1, 8, 32)),
    ],
)
def test_a_step_of_training_on_a_cluster(model, rank, data):
    """With 8 chips on `expert`. Two layers have all the programs that the whole model has."""
    outline, kernels, mesh = (
        outline_of(model, "Q4_K_M" if rank else "BF16"),
        absent_kernels("v6e", 8),
        absent_mesh("v6e", 8, data),
    )
    model = abstract_model(ModelLoader(kernels, mesh, None).partition(outline), outline)
    programs = lowered_programs(mesh, lambda: _train(2048, _adapted(model, outline) if rank else model, rank))
    with_kernels = [program for program in programs if "tpu_custom_call" in program.as_text()]
    assert len(with_kernels) >= 4  # each layer, forward and back
    assert not any(broken_rules("v6e", program) for program in with_kernels)
    assert {label for name, label in kernels.used.items() if name != "exchange"} == {"tpu"}

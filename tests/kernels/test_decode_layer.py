"""The GPU's fused decoding layer. Its reference is held to the model as written."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import moejax
from moejax.decoder.building import rebuilt, runtime_for
from moejax.inference.kv_cache import ROW_TOKENS, KVCache, rows_of
from moejax.inference.runner import Runner
from moejax.inference.step import Row
from moejax.kernels import NO_EXPERT, Kernels, RouterConfig, pick_experts, weigh_experts
from moejax.kernels.attention import reference as attention
from moejax.kernels.check.comparing import program_of
from moejax.kernels.check.suite import Shape, decode_layer_trial
from moejax.kernels.decode_layer import LayerSettings
from moejax.kernels.experts import reference as experts
from moejax.nn.linear import RMSNorm
from moejax.nn.tree import bound
from moejax.parallel import Partition
from moejax.quant import PackedWeight
from moejax.roles import is_matrix
from tests.support.hybrids import FUSABLE, NEXT, QWEN35, write_hybrid_gguf
from tests.support.models import GRANITE, LOPSIDED, write_gguf
from tests.support.tiny import Gained
from tests.support.weights import nmse, with_random_update

pytestmark = pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
HEADS = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize("fault", ["attention", "newest key", "experts"])
def test_its_trial_notices_a_fault_in_any_part(kernels, monkeypatch, fault):
    """With the reference, spoiled, as the kernel."""
    case = decode_layer_trial(Shape(8, 8, 256, 256, 0, 2048, 1), "Q8_0", 1).case()

    def run():
        return program_of(Kernels("reference"), case, 1)(case.weights, *case.operands)[0]

    want, attend, feed_forward = run(), attention._attend, experts.run
    spoiled = {
        "attention": (attention, "_attend", lambda *operands: 1.1 * attend(*operands)),
        "newest key": (attention, "_attend", lambda cache, stops, *rest: attend(cache, stops - 1, *rest)),
        "experts": (experts, "run", lambda *operands: 1.1 * feed_forward(*operands)),
    }
    monkeypatch.setattr(*spoiled[fault])
    assert nmse(run(), want) > 1.5 * case.tolerance


@pytest.mark.parametrize("count", [5, 128, 160])
def test_the_choice_of_experts_is_the_routers(rng, kernels, count):
    logits, limits = rng.standard_normal((6, count), np.float32), np.int32([4, 4, 2, 0, 4, 4])
    logits[1], logits[4, 1:], logits[5, ::2] = logits[1].round(), -np.inf, np.nan
    got = jax.jit(partial(kernels.target.pallas.choose, kernels.target, settings=LayerSettings(0, 0, 0, 2.5, 4)))(
        logits, limits
    )
    ids = np.where(np.arange(4) < limits[:, None], pick_experts(RouterConfig(), 4, logits), NO_EXPERT)
    np.testing.assert_array_equal(got.ids, ids)
    np.testing.assert_allclose(got.weights, weigh_experts(RouterConfig(scale=2.5), logits, ids), rtol=1e-5)
    assert (got.ids[3] == NO_EXPERT).all()


def decoded(model):
    """Two sequences of different lengths, the second with fewer experts; an idle row; and slots out of order."""
    slots = KVCache(Runner(model), 4, 64)
    slots.advance([*rows_of(3, 0, np.arange(9)), *rows_of(0, 0, np.arange(20, 25))], ROW_TOKENS)
    steps = ([Row(3, 9 + at, [7]), Row(0, 5 + at, [8], 2), Row(1, at, [9])] for at in range(2))
    return np.array([slots.advance(rows, 1).logits[:3] for rows in steps])


def is_packed(node):
    return isinstance(node, PackedWeight)


def on_references(kernels, model):
    """As a GPU would choose its operations, but with each one's reference in its place."""
    weights = {name: jax.tree.map(kernels.place, weight, is_leaf=is_packed) for name, weight in model.weights().items()}
    return rebuilt(model, runtime_for(model.config, weights, Partition(kernels.for_checking()), np.float32), weights)


WRITERS = {
    "qwen": lambda path: write_gguf(path, LOPSIDED | HEADS, "Q4_K_M"),
    "granite": lambda path: write_gguf(path, LOPSIDED | GRANITE | HEADS, "Q4_K_M"),
    "qwen3-next": lambda path: write_hybrid_gguf(path, NEXT | FUSABLE, "Q4_K_M"),
    "qwen3.5": lambda path: write_hybrid_gguf(path, QWEN35 | FUSABLE, "Q4_K_M"),
}


@pytest.mark.parametrize(
    ("family", "adapted"),
    [
        ("qwen", True),
        ("granite", False),
        pytest.param("qwen3-next", True, marks=pytest.mark.rare),
        pytest.param("qwen3.5", False, marks=pytest.mark.rare),
    ],
)
def test_the_reference_is_the_layer_as_written(tmp_path, rng, kernels, family, adapted):
    exact = moejax.load(WRITERS[family](tmp_path / "m.gguf"), backend="reference").model
    if adapted:
        weights = {
            name: weight for name, weight in exact.weights().items() if name[0] is not None and is_matrix(name[1])
        }
        exact = exact.with_weights({name: with_random_update(rng, weight, 4) for name, weight in weights.items()})
    got = decoded(model := on_references(kernels, exact))
    fused = replace(model.runtime.partition, kernels=kernels.for_checking())
    KVCache(Runner(bound(model, replace(model.runtime, partition=fused))), 1, 64).program(1, 1)
    assert fused.kernels.used.keys() == {"decode_layer", "matmul"}  # in every layer, and then the head
    assert nmse(got, decoded(exact), axis=-1).max() < 1e-4  # the cache is bfloat16


def test_if_it_fails_its_check_the_usual_operations_run(tmp_path, kernels):
    path = write_gguf(tmp_path / "m.gguf", LOPSIDED | HEADS | {"num_hidden_layers": 1}, "Q4_K")
    kernels.inspector = mock.Mock(fault=lambda _, operation, __: "it is wrong" if operation == "decode_layer" else None)
    model = moejax.load(path, backend="reference").model
    with pytest.raises(moejax.BackendError, match="cannot run decode_layer: it is wrong"):
        KVCache(Runner(on_references(kernels, model)), 1, 64).program(1, 1)
    kernels._by_name = False
    with pytest.warns(UserWarning, match="decode_layer: it is wrong. Using the operations that it fuses") as caught:
        KVCache(Runner(model := on_references(kernels, model)), 1, 64).program(1, 1)
    assert (len(caught), set(model.runtime.kernels.used)) == (1, {"attention", "experts", "matmul"})


class Doubled(RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    "change", ["nothing", "steering", "edit", "module", "wrapped", "method", "epsilon", "scale", "fused=False"]
)
def test_a_changed_layer_runs_as_written(tmp_path, monkeypatch, kernels, change):
    lm = moejax.load(
        write_gguf(tmp_path / "m.gguf", LOPSIDED | HEADS | {"num_hidden_layers": 1}, "Q4_K"), backend="reference"
    )
    kernels.fused = change != "fused=False"
    views = {"steering": lm.route(zero=[(0, 1)]), "edit": lm.edit("heads", lambda x, at: 2 * x)}
    views["wrapped"] = lm.swap("experts", Gained)
    model = on_references(kernels, views.get(change, lm).model)
    if change == "module":
        model.layers[0].input_layernorm = Doubled.from_module(model.layers[0].input_layernorm)
    if change == "method":
        monkeypatch.setattr(RMSNorm, "__call__", lambda self, x: x)
    if change == "epsilon":
        model.layers[0].input_layernorm.epsilon = 0.5
    if change == "scale":
        model.layers[0].self_attn.scale = 0.5
    KVCache(Runner(model), 1, 64).program(1, 1)
    assert ("decode_layer" in model.runtime.kernels.used) == (change == "nothing")

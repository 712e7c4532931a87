"""Reading and changing weights by name."""

import gguf
import jax
import numpy as np
import pytest

import moejax
from tests.support.models import LOPSIDED, SMALL, VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

IDS, VALUES = np.random.default_rng(1).integers(0, 256, 32), tensor_values(SMALL)
ROLES = ("gate", "up", "down")


def named(values):
    return {f"{name}.weight": array for name, array in values.items()}


def assert_follows(lm, config, values):
    values = {name: array for name, array in values.items() if array is not None}
    assert nmse(lm.logits(IDS), forward(config, values, IDS)) < 1e-9
    assert lm.tensors().keys() == named(values).keys()
    for name, array in lm.tensors().items():
        np.testing.assert_array_equal(array, np.float32(named(values)[name]))


@pytest.mark.parametrize("mesh", [None, pytest.param({"expert": 2}, marks=pytest.mark.slow)])
def test_tensors_are_the_files_with_the_rows_of_transformers(tmp_path, mesh):
    config = VARIANTS["granite"] | {"num_hidden_layers": 1, "moe_intermediate_size": 256, "intermediate_size": 256}
    lm = moejax.load(path := write_gguf(tmp_path / "model.gguf", config, "mixed"), mesh=mesh)
    assert lm.types == {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    got = lm.tensors()
    for name, want in named(tensor_values(config, "mixed")).items():
        np.testing.assert_allclose(got[name], want, atol=1e-6)
    assert list(lm.tensors(r"0\.ffn_.*_exps")) == [f"blk.0.ffn_{role}_exps.weight" for role in ROLES]


def test_replacing_a_layer_shares_every_other_buffer(lm):
    def buffers(model):
        return {name: [a.unsafe_buffer_pointer() for a in jax.tree.leaves(w)] for name, w in model.weights().items()}

    new = lm.replace(lm.tensors(r"blk\.1\."))
    before, after = buffers(lm.model), buffers(new.model)
    assert {name[0] for name in before if before[name] != after[name]} == {1}
    assert new.config == lm.config
    assert {kind for name, kind in new.types.items() if name.startswith("blk.1.")} == {"F32"}
    assert lm.types["blk.1.attn_q.weight"] == "Q4_K"
    assert np.median(nmse(new.logits(IDS), forward(LOPSIDED, tensor_values(LOPSIDED, "Q4_K_M"), IDS), axis=-1)) < 1e-3


def test_the_config_follows_fewer_experts_more_words_other_heads_and_a_layer_less(anywhere, rng):
    changes = {name: None for name in VALUES if name.startswith("blk.2.")} | {"output": None}
    changes |= {name: (v[:7] + v[3:]) / 2 for name, v in VALUES.items() if name.startswith("blk.0.") and len(v) == 10}
    changes["token_embd"] = rng.normal(size=(301, 96))
    for layer in (0, 1):
        query, output = f"blk.{layer}.attn_q", f"blk.{layer}.attn_output"
        changes |= {query: VALUES[query][:96], output: VALUES[output][:, :96]}
    new = anywhere.replace(named(changes), experts_per_token=2)
    config = new.config
    assert (config.experts_by_layer, config.vocabulary_size, config.head_count) == ((7, 0), 301, 6)
    differences = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_experts_per_tok": 2}
    assert_follows(new, SMALL | differences, VALUES | changes)


@pytest.mark.slow
def test_a_mesh_stops_splitting_what_no_longer_divides(small_file, rng):
    lm = moejax.load(small_file, mesh={"expert": 2}).lora(2, match="attn_q")
    lm = lm.replace({name: rng.normal(size=b.shape) / 9 for name, b in lm.tensors("lora_b").items()})
    halved = {name: v[:16] for name, v in VALUES.items() if name.endswith(("attn_k", "attn_v"))}
    narrow = {name: v[:, :159] if "down" in name else v[:159] for name, v in VALUES.items() if 160 in v.shape}
    new, factors = lm.replace(named(halved | narrow)), lm.tensors("lora")
    assert lm.model.runtime.partition.splits.roles - new.model.runtime.partition.splits.roles == {
        "key",
        "value",
        *ROLES,
    }
    adapted = {
        name: v + 4 * factors[f"{name}.weight.lora_b"] @ factors[f"{name}.weight.lora_a"]
        for name, v in VALUES.items()
        if name.endswith("attn_q")
    }
    assert nmse(new.logits(IDS), forward(SMALL, VALUES | halved | narrow | adapted, IDS)) < 1e-9


def test_an_upcycled_model_gives_the_same_logits_and_saves(tmp_path, rng):
    config = SMALL | {"model_type": "qwen3"}
    dense = moejax.load(write_gguf(tmp_path / "dense.gguf", config))
    assert dense.trace(IDS).expert_ids.shape == (0, 32, 0)
    changes = {f"blk.{layer}.ffn_gate_inp.weight": rng.normal(size=(4, 96)) for layer in range(3)}
    for name, matrix in dense.tensors(r"ffn_(gate|up|down)\.").items():
        changes |= {name: None, name.replace(".weight", "_exps.weight"): np.stack([matrix] * 4)}
    with pytest.raises(moejax.MoejaxError, match="needs experts_per_token"):
        dense.replace(changes)
    dense.replace(changes, experts_per_token=2).save(tmp_path / "sparse.gguf")
    sparse = moejax.load(tmp_path / "sparse.gguf")
    assert (sparse.config.family, sparse.config.experts_by_layer) == ("qwen3moe", (4, 4, 4))
    assert nmse(sparse.logits(IDS), forward(config, tensor_values(config), IDS)) < 1e-9


def test_an_adapter_is_read_and_written_like_any_tensor(anywhere, rng):
    lm = anywhere.lora(rank=2, alpha=3, match=r"blk\.[01]\.(attn_o|ffn_down)|token")
    factors = lm.tensors("lora_")
    assert len(factors) == 10
    assert factors["blk.0.ffn_down_exps.weight.lora_a"].shape == (10, 2, 64)
    assert not any(array.any() for name, array in factors.items() if name.endswith("_b"))
    factors |= {name: rng.normal(size=array.shape) for name, array in factors.items() if name.endswith("_b")}
    changed = {"token_embd": VALUES["token_embd"][::-1]}
    values = {
        name: v + 1.5 * factors[f"{name}.weight.lora_b"] @ np.asarray(factors[f"{name}.weight.lora_a"], float)
        if f"{name}.weight.lora_a" in factors
        else v
        for name, v in (VALUES | changed).items()
    }
    tuned = lm.replace(factors).replace(named(changed))
    assert nmse(tuned.logits(IDS), forward(SMALL, values, IDS)) < 1e-9
    assert_follows(tuned.replace(dict.fromkeys(factors)), SMALL, VALUES | changed)


def test_a_host_array_is_copied(small):
    norm = np.ones(96, np.float32)
    new = small.replace({"output_norm.weight": norm})
    norm[:] = 0
    assert new.tensors("output_norm")["output_norm.weight"].all()


def test_packing_as_a_type_gives_ggufs_own_rounding(anywhere):
    new = anywhere.replace(anywhere.tensors(r"blk\.0\.ffn"), quantize="q8_0")
    kinds = {name: kind for name, kind in new.types.items() if kind != "F32"}
    assert kinds == {f"blk.0.ffn_{role}_exps.weight": "Q8_0" for role in ROLES}
    for name in kinds:
        values, kind = np.float32(named(VALUES)[name]), gguf.GGMLQuantizationType.Q8_0
        want = gguf.dequantize(gguf.quantize(values, kind), kind)
        np.testing.assert_array_equal(new.tensors(name)[name], want)
        np.testing.assert_array_equal(moejax.rounded(values, "Q8_0"), want)


@pytest.mark.parametrize(
    ("kind", "error"), [pytest.param("Q4_K", 6e-3, marks=pytest.mark.slow), ("Q8_0", 4e-5), ("BF16", 4e-6)]
)
def test_rounding_works_under_jit_and_its_gradient_is_the_identity(rng, kind, error):
    values, weights = rng.normal(size=(2, 3, 20, 256)).astype(np.float32)
    eager = moejax.rounded(values, kind)
    assert error / 2 < nmse(eager, values) < error
    assert nmse(jax.jit(moejax.rounded, static_argnums=1)(values, kind), eager) < error / 100
    np.testing.assert_array_equal(jax.grad(lambda x: (moejax.rounded(x, kind) * weights).sum())(values), weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.tensors("atn"), "matches no tensor"),
        (lambda lm: lm.tensors("("), "not a regular expression"),
        (lambda lm: lm.lora(match="norm"), "matches no matrix"),
        (lambda lm: lm.replace({"blk.0.attn_q": np.ones((128, 96))}), "did you mean 'blk.0.attn_q.weight'"),
        (lambda lm: lm.replace({"blk.1.ffn_gate_inp.weight": None}), "to remove .* is unknown"),
        (lambda lm: lm.replace({"output.weight": "zeros"}), "takes an array of numbers"),
        (lambda lm: lm.replace({"output.weight": np.ones(96)}), "where 2 axes belong"),
        (lambda lm: lm.replace({"blk.0.attn_v.weight": None}), "blk.0.attn_v.weight is missing"),
        (lambda lm: lm.replace({"blk.4.ffn_norm.weight": np.ones(96)}), "blk.3.attn_norm.weight is missing"),
        (
            lambda lm: lm.replace({"blk.2.ffn_up_exps.weight": np.ones((9, 64, 96))}),
            "blk.2.ffn_up_exps.weight .* expert count is 9, and that of blk.2.ffn_gate_inp.weight is 10",
        ),
        (lambda lm: lm.replace({"blk.1.ffn_up_exps.weight": np.ones((9, 64, 96))}), "takes the place of blk.1.ffn_up."),
        (lambda lm: lm.replace({"output.weight.lora_a": np.ones((2, 96))}), "output.weight.lora_b is missing"),
        (lambda lm: lm.lora(2).replace({"blk.0.attn_k.weight.lora_b": np.ones((32, 3))}), r"call for \(32, 2\)"),
        (lambda lm: lm.replace({}, experts_per_token=11), "from 1 to 10"),
        (lambda lm: lm.replace(lm.tensors("output"), quantize="Q4_K_M"), "the type 'Q4_K_M' is not supported"),
        (lambda lm: jax.jit(lambda w: lm.replace(w, "Q8_0"))(lm.tensors("output")), "cannot quantize under jit"),
        (lambda lm: lm.route(zero=[(2, 0)]).replace(dict.fromkeys(lm.tensors("blk.2"))), "replace, then route"),
        (lambda lm: lm.edit("mlp_in", print, 2).replace(dict.fromkeys(lm.tensors("blk.2"))), "'mlp_in', a layer"),
        (lambda lm: moejax.rounded(np.ones(96), "Q4_K"), "whole blocks of 256"),
    ],
)
def test_mistakes(small, call, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        call(small)

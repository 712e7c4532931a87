"""PEFT's folders, without PEFT."""

import codecs
import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.gguf.names import tensor_name
from moejax.checkpoints.live import live_adapter
from moejax.checkpoints.peft.reader import read_peft
from moejax.checkpoints.peft.writer import write_peft
from moejax.checkpoints.sketch import sketch_of_model
from tests.support.adapters import write_module_lora
from tests.support.exports import SMALL, with_random_adapter
from tests.support.models import LOPSIDED, VARIANTS, tensor_values, write_gguf

PLAIN = LOPSIDED | SMALL
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("peft") / "model.gguf", PLAIN)


def _added(adapter):
    """By GGUF's names."""
    return {
        tensor_name(*name, stacked=update.b.ndim == 3).removesuffix(".weight"): update.scale * update.b @ update.a
        for name, update in adapter.items()
    }


def _assert_adds(adapter, want):
    got = _added(adapter)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("variant", "mesh"), [("interleaved", None), ("granite", {"expert": 2})])
def test_an_adapter_on_every_matrix_comes_back(tmp_path, variant, mesh):
    path = write_gguf(tmp_path / "model.gguf", VARIANTS[variant] | SMALL)
    lm, adapter = with_random_adapter(moejax.load(path, mesh=mesh))
    lm.save_adapter(tmp_path / "out", "peft")
    _assert_adds(live_adapter(moejax.load(path, adapter=tmp_path / "out", mesh=mesh).model), _added(adapter))


def test_factors_in_any_memory_order_are_saved_by_their_rows(source, tmp_path):
    lm, adapter = with_random_adapter(moejax.load(source))
    write_peft(tmp_path / "out", lm.config, adapter, encoders=None, base=sketch_of_model(lm.model))
    saved, query, down = load_file(tmp_path / "out/adapter_model.safetensors"), adapter[0, "query"], adapter[1, "down"]
    assert not query.a.flags.c_contiguous
    np.testing.assert_array_equal(saved[f"{QUERY}.lora_A.weight"], query.a)
    np.testing.assert_array_equal(saved[f"{QUERY}.lora_B.weight"], query.b)
    experts = "base_model.model.model.layers.1.mlp.experts"
    np.testing.assert_array_equal(saved[f"{experts}.lora_A.weight"][3 * down.rank : 4 * down.rank], down.a[3])
    np.testing.assert_array_equal(saved[f"{experts}.lora_B.weight"][:, 3::10], down.b[3])


@pytest.mark.parametrize("name", ["", "adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_with_a_module_for_each_expert_loads(source, tmp_path, name):
    want = write_module_lora(tmp_path / "lora", PLAIN, alpha_pattern={r"1\.mlp.experts.[02].up_proj": 12})
    want["blk.1.ffn_up_exps"][[0, 2]] *= 2
    config = tmp_path / "lora/adapter_config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))
    _assert_adds(live_adapter(moejax.load(source, adapter=tmp_path / "lora" / name).model), want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"use_next_years_variant": {"on": 1}}, "use_next_years_variant"),
        ({"target_modules": ["k_proj"]}, "target_modules leaves out model.layers.0.self_attn.q_proj"),
        ({"exclude_modules": r".*\.1\..*"}, "exclude_modules leaves out model.layers.1"),
        ({"layers_to_transform": 0}, "layers_to_transform leaves out model.layers.1"),
        ({"r": 3}, r"has shape \(4, 64\), where this model needs \(3, 64\)"),
        ({"rank_pattern": {"q_proj": "4"}}, "the rank of .*q_proj must be a whole number"),
        ({"lora_alpha": float("nan")}, "the alpha of .* must be a number"),
        ({"alpha_pattern": {"q_(": 1}}, "alpha_pattern cannot be matched: .*missing"),
        pytest.param({"rank_pattern": {"(.*.*)*x": 1}}, "rank_pattern .* over 5 seconds", marks=pytest.mark.slow),
        ({"edit": lambda t: t.pop(f"{QUERY}.lora_B.weight")}, "lora_B.weight is missing"),
        ({"edit": lambda t: t[f"{QUERY}.lora_B.weight"].put(0, np.inf)}, "NaN or infinite"),
        ({"edit": lambda t: t.update({f"{QUERY}.lora_magnitude_vector": np.ones(3, "f4")})}, "has no place"),
        ({"edit": lambda t: t.update({f"{QUERY}.lora_A.weight": np.ones((4, 64), "i4")})}, "is I32"),
        ({"edit": lambda t: t.update({HEAD: np.ones((300, 64), "f4")})}, "would replace this model's head"),
        ({"edit": lambda t: t.update({HEAD: np.ones((304, 64), "f4")})}, r"has shape \(304, 64\)"),
        ({"edit": dict.clear}, "adapts no weight"),
    ],
)
def test_what_would_change_the_result_is_refused(source, tmp_path, options, message):
    write_module_lora(tmp_path / "lora", PLAIN, "attn_q", **options)
    with pytest.raises(moejax.CheckpointError, match=message):
        moejax.load(source, adapter=tmp_path / "lora")


def test_a_copy_of_the_head_is_passed_over(source, packed_file, tmp_path):
    rounded = tensor_values(PLAIN)["output"].astype(jnp.bfloat16)
    want = write_module_lora(tmp_path / "float", PLAIN, "attn_q", lambda t: t.update({HEAD: rounded}))
    _assert_adds(read_peft(tmp_path / "float", open_checkpoint(source)), want)
    head = tensor_values(LOPSIDED, "Q4_K_M")["output"].astype("f4")
    for name, copy in {"rounded otherwise": 1.03 * head, "another": head[::-1].copy()}.items():
        write_module_lora(tmp_path / name, LOPSIDED, "attn_q", lambda t, copy=copy: t.update({HEAD: copy}))
    assert read_peft(tmp_path / "rounded otherwise", open_checkpoint(packed_file))
    with pytest.raises(moejax.CheckpointError, match="would replace this model's head"):
        read_peft(tmp_path / "another", open_checkpoint(packed_file))


def test_a_tied_head_cannot_have_an_update_of_its_own(tmp_path):
    write_module_lora(tmp_path / "lora", PLAIN, "output")
    tied = write_gguf(tmp_path / "model.gguf", PLAIN | {"tie_word_embeddings": True})
    with pytest.raises(moejax.CheckpointError, match="lm_head is tied"):
        moejax.load(tied, adapter=tmp_path / "lora")


def test_the_older_layout_of_fused_experts_is_refused(source, tmp_path):
    with_random_adapter(moejax.load(source))[0].save_adapter(tmp_path / "out", "peft")
    config = tmp_path / "out/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.19.0"}))
    with pytest.raises(moejax.CheckpointError, match=r"peft_version is 0\.19\.0"):
        moejax.load(source, adapter=tmp_path / "out")


@pytest.mark.parametrize("name", ["", "adapter_model.bin"])
def test_a_pickled_adapter_is_never_loaded(source, tmp_path, name):
    write_module_lora(folder := tmp_path / "lora", PLAIN, "attn_q")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(moejax.CheckpointError, match="pickled"):
        moejax.load(source, adapter=folder / name)


def test_a_refused_adapter_leaves_nothing(source, tmp_path):
    lm, _ = with_random_adapter(moejax.load(source), lambda layer, role: role == "query")
    for model, name, kind, message in [
        (lm, "out.gguf", "peft", "contradicts the format 'peft'"),
        (lm, "out.safetensors", None, "contradicts the format 'gguf'"),
        (lm, "out", "orbax", "the choices are gguf, peft"),
        (lm.prune([(0, 0)]), "out", "peft", "uneven experts"),
        (moejax.load(source), "out", "peft", "has no adapter"),
    ]:
        with pytest.raises(moejax.MoejaxError, match=message):
            model.save_adapter(tmp_path / name, kind)
    assert not any(tmp_path.iterdir())

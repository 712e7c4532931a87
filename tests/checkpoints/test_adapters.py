from dataclasses import replace

import gguf
import jax
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.checkpoints.live import live_adapter, with_adapter
from moejax.nn.tree import weights_of
from moejax.training.parameters import new_adapter
from moejax.training.settings import Training
from tests.support.adapters import write_lora
from tests.support.models import LOPSIDED, VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 32)


@pytest.mark.parametrize(
    ("variant", "mesh"), [("granite", None), ("interleaved", {"expert": 2}), ("plain", {"expert": 3})]
)
@pytest.mark.slow
def test_an_adapter_on_every_matrix_applies_and_is_saved_as_it_came(tmp_path, variant, mesh):
    config, paths = VARIANTS[variant], [tmp_path / "given.gguf", tmp_path / "saved.gguf"]
    want = forward(config, write_lora(paths[0], config, "mixed"), IDS)
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", config, "mixed"), adapter=paths[0], mesh=mesh)
    assert np.median(nmse(lm.logits(IDS), want, axis=-1)) < 1e-3
    assert set(lm.expert_paths) == {"fused"}
    lm.save_adapter(paths[1])
    given, saved = ({t.name: t.data.tolist() for t in gguf.GGUFReader(path).tensors} for path in paths)
    assert saved == given


@pytest.mark.parametrize("rank", [3, 20])  # below and above the number of experts, which is the rank of a router's
def test_an_adapter_with_routers_is_loaded_with_the_bits_that_were_saved(packed_file, lm, rng, tmp_path, rank):
    adapter = new_adapter(lm.model, Training(lora_rank=rank, targets=["attention", "router"]))
    for name, update in adapter.items():
        trained = "a" if name[1] == "router" else "b"
        adapter[name] = replace(update, **{trained: rng.standard_normal(getattr(update, trained).shape, np.float32)})
    replace(lm, model=with_adapter(lm.model, adapter)).save_adapter(tmp_path / "lora.gguf")
    loaded = live_adapter(moejax.load(packed_file, adapter=tmp_path / "lora.gguf").model)
    jax.tree.map(np.testing.assert_array_equal, loaded, adapter)  # which also compares the scales


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.slow
def test_merged_weights_match_base_plus_adapter(tmp_path, width):
    config = LOPSIDED | {"moe_intermediate_size": width}
    want = forward(config, write_lora(tmp_path / "lora.gguf", config, "Q8_0", only="exps"), IDS)
    assert nmse(forward(config, tensor_values(config, "Q8_0"), IDS), want) > 1e-3
    source = write_gguf(tmp_path / "model.gguf", config, "Q8_0")
    lm = moejax.load(source, backend="reference", adapter=tmp_path / "lora.gguf")
    assert nmse(lm.logits(IDS), want) < 1e-9
    assert nmse(lm.merge_adapter().logits(IDS), want) < 1e-9


def test_a_gguf_file_has_the_adapter_merged_in_but_only_if_asked(packed_file, tmp_path):
    merged = write_lora(tmp_path / "lora.gguf", mix="Q4_K_M", only="blk.1.attn_v")["blk.1.attn_v"]
    lm = moejax.load(packed_file, adapter=tmp_path / "lora.gguf")
    with pytest.raises(moejax.MoejaxError, match=r"adapter would be merged.*allow_requantize"):
        lm.save(tmp_path / "out.gguf")
    lm.save(tmp_path / "out.gguf", allow_requantize=True)
    (tensor,) = (t for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors if t.name == "blk.1.attn_v.weight")
    assert tensor.tensor_type.name == "Q6_K"
    assert nmse(gguf.dequantize(tensor.data, tensor.tensor_type), merged) < 1e-3
    assert lm.merge_adapter("Q8_0").model.layers[1].self_attn.v_proj.weight.get_value().format.name == "Q8_0"


A, B = "blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": lambda t: t.update({"blk.9.attn_q.weight.lora_a": t[A]})}, "blk.9.attn_q.* has no place"),
        ({"edit": lambda t: t.pop(B)}, "lora_b is missing"),
        ({"edit": lambda t: t.update({A: t[A][:, 1:]})}, r"lora_a has shape \(4, 255\), where .* \(4, 256\)"),
        ({"edit": lambda t: t.update({B: t[B] * np.nan})}, "lora_b has NaN"),
        ({"edit": dict.clear}, "adapts no weight"),
        ({"architecture": "llama"}, "is 'llama', and the model's is qwen3moe"),
    ],
)
def test_a_bad_adapter_is_refused(packed_file, tmp_path, options, message):
    write_lora(tmp_path / "lora.gguf", **options)
    with pytest.raises(moejax.CheckpointError, match=message):
        moejax.load(packed_file, adapter=tmp_path / "lora.gguf")


def test_a_model_and_an_adapter_are_not_taken_for_each_other(packed_file, lm, tmp_path):
    write_lora(tmp_path / "lora.gguf")
    with pytest.raises(moejax.MoejaxError, match="is not a LoRA adapter"):
        moejax.load(packed_file, adapter=packed_file)
    with pytest.raises(moejax.MoejaxError, match="type is 'adapter', so this is not a model"):
        moejax.load(tmp_path / "lora.gguf")
    with pytest.raises(moejax.MoejaxError, match="has no adapter"):
        lm.save_adapter(tmp_path / "none.gguf")


@pytest.mark.parametrize("name", ["saved.gguf", pytest.param("folder", marks=pytest.mark.slow)])
def test_weights_and_factors_in_any_memory_order_are_saved_by_their_rows(rng, tmp_path, name):
    def strided(like):
        return rng.standard_normal((*like.shape[::-1], 2), np.float32)[..., 0].T

    lm, adapted = (moejax.load(write_gguf(tmp_path / "model.gguf")) for _ in range(2))
    for model, kind in [(lm.model, nnx.Param), ((adapted := adapted.lora(2)).model, nnx.LoRAParam)]:
        nnx.update(model, jax.tree.map(strided, nnx.state(model, kind)))
    lm.save(tmp_path / name)
    adapted.save_adapter(tmp_path / "lora.gguf")
    loaded = moejax.load(tmp_path / name), moejax.load(tmp_path / "model.gguf", adapter=tmp_path / "lora.gguf")
    for got, want in zip(loaded, (lm, adapted), strict=True):
        jax.tree.map(np.testing.assert_array_equal, weights_of(got.model.layers[1]), weights_of(want.model.layers[1]))

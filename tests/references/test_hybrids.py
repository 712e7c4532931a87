"""Qwen3-Next and Qwen3.5 against transformers, PEFT, mlx-lm and llama.cpp. With -s, the errors are printed."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import moejax
from tests.support import peers
from tests.support.exports import with_random_adapter
from tests.support.hybrid_folders import write_hybrid_folder
from tests.support.hybrids import (
    FAMILIES,
    TINY,
    hybrid_values,
    long_ids,
    write_hybrid_gguf,
)
from tests.support.numpy_model import forward
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
exhaustive = pytest.mark.exhaustive
EXACT = {"backend": "reference", "dtype": "float32"}
IDS, FEW = long_ids().tolist(), long_ids(40).tolist()
EACH = ["next", "3.5", pytest.param("dense", marks=exhaustive)]
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}}
# GGUF has neither keys and values of different sizes, nor dense layers among sparse ones.
ODD = {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3, "mlp_only_layers": [1], "norm_topk_prob": False}
SMALL = {name: config | TINY for name, config in FAMILIES.items()} | {"odd": FAMILIES["next"] | TINY | ODD | YARN}


@pytest.mark.parametrize("family", EACH)
def test_logits_equal_transformers(tmp_path, family):
    folder = write_hybrid_folder(tmp_path / "original", FAMILIES[family], "Q4_K_M")
    packed = write_hybrid_gguf(tmp_path / "model.gguf", FAMILIES[family], "Q4_K_M")
    want = peers.transformers("logits", folder=folder, ids=IDS, resave_to=tmp_path / "resaved")
    exact = [nmse(moejax.load(source, **EXACT).logits(IDS), want) for source in (folder, tmp_path / "resaved", packed)]
    fast = np.median(nmse(moejax.load(packed).logits(IDS), want, axis=-1))
    print(f"{family}: reference {max(exact):.1e}, fast median {fast:.1e}")
    assert max(exact) < 1e-6
    assert fast < 3e-3


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    """Saves everything, and starts transformers once. As floats, the CPU's kernels are exact."""
    home, calls, ours = tmp_path_factory.mktemp("hybrids"), {}, {}
    for name, config in SMALL.items():
        folder = write_hybrid_folder(home / name, config)
        lm = moejax.load(folder if name == "odd" else write_hybrid_gguf(home / f"{name}.gguf", config))
        lm.save(home / f"saved {name}", "safetensors", dtype="float32")
        adapted = with_random_adapter(lm, lambda layer, role: role != "embedding")[0]
        adapted.save_adapter(home / f"our {name}", "peft")
        ours[name] = lm, adapted
        given = {"folder": folder, "ids": FEW}
        calls[f"original {name}"] = "logits", given
        calls[f"saved {name}"] = "logits", given | {"folder": home / f"saved {name}"}
        calls[f"our {name}"] = "adapted_logits", given | {"adapter": home / f"our {name}"}
        settings = {"target_modules": "all-linear", "r": 4, "lora_alpha": 6}
        calls[f"their {name}"] = "write_peft", given | {"adapter": home / f"their {name}", "settings": settings}
    return SimpleNamespace(home=home, ours=ours, answers=peers.transformers("several", calls=calls))


@pytest.mark.parametrize("name", SMALL)
def test_transformers_and_peft_read_ours_and_we_theirs(exchange, name):
    (lm, adapted), answers = exchange.ours[name], exchange.answers
    theirs = moejax.load(exchange.home / name, adapter=exchange.home / f"their {name}")
    assert nmse(forward(SMALL[name], hybrid_values(SMALL[name]), FEW), answers[f"original {name}"]) < 1e-9
    for key, model in {"original": lm, "saved": lm, "our": adapted, "their": theirs}.items():
        model = model if model is lm else model.merge_adapter()
        assert nmse(model.logits(FEW), answers[f"{key} {name}"]) < 1e-9, key
    assert min(nmse(lm.logits(FEW), answers[f"{key} {name}"]) for key in ("our", "their")) > 1e-4


@pytest.mark.parametrize("family", ["3.5", *(pytest.param(name, marks=exhaustive) for name in ("next", "dense"))])
def test_mlx_folders(tmp_path, family):
    """In groups of 64, which for Qwen3.5 move with their heads."""
    config = FAMILIES[family] | {"num_hidden_layers": 4, "decoder_sparse_step": 1, "mlp_only_layers": []}
    source, folder = write_hybrid_folder(tmp_path / "source", config), tmp_path / "mlx"
    want = peers.mlx("write_and_score", source=source, folder=folder, ids=FEW, bits=4, group_size=64)
    save_file({"mtp.norm.weight": np.ones(3, "f")}, folder / "model-mtp.safetensors")
    (folder / "model.safetensors.index.json").unlink()
    lm = moejax.load(folder, **EXACT)
    print(f"{family}: {(error := nmse(lm.logits(FEW), want)):.1e}")
    assert error < 1e-6
    assert lm.types["blk.0.ssm_out.weight"] == "AFFINE4_G64"


@pytest.mark.parametrize("family", EACH)
def test_llama_cpp_gives_our_logits_from_our_gguf_and_lora(tmp_path, family):
    """From safetensors, so that all the metadata and the order of the heads are our own work."""
    config = SMALL[family] | {"mrope_section": [3, 3, 2], "tie_word_embeddings": False}
    folder = write_hybrid_folder(tmp_path / "folder", config)
    moejax.load(write_hybrid_gguf(tmp_path / "words.gguf", config)).save(tmp_path / "words", "safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "words" / name).rename(folder / name)
    lm, path = moejax.load(folder), tmp_path / "ours.gguf"
    adapted = with_random_adapter(lm)[0]
    lm.save(path)
    adapted.save_adapter(tmp_path / "lora.gguf")
    plain = peers.distance_from_llama_cpp(lm, path, tmp_path)
    lora = peers.distance_from_llama_cpp(adapted.merge_adapter(), path, tmp_path, "--lora", tmp_path / "lora.gguf")
    print(f"{family}: {plain:.1e}, with the LoRA {lora:.1e}")
    assert max(plain, lora) < 1e-6
    assert nmse(adapted.merge_adapter().logits(FEW), lm.logits(FEW)) > 1e-3


@pytest.mark.parametrize("family", [pytest.param("next", marks=exhaustive), "3.5"])
def test_our_imatrix_is_llama_cpps_and_it_runs_what_we_quantize_with_it(rng, tmp_path, family):
    source, text = write_hybrid_gguf(tmp_path / "source.gguf", FAMILIES[family]), tmp_path / "text"
    text.write_text("".join(rng.choice(list("qwerty uiop,123"), 300)))
    options = "-c", 128, "-b", 128, "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    peers.llama_cpp("llama-imatrix", "-m", source, "-f", text, "-o", tmp_path / "theirs.gguf", *options)
    got, want = moejax.imatrix(moejax.load(source), text, context=128), moejax.Imatrix.load(tmp_path / "theirs.gguf")
    assert got.entries.keys() == want.entries.keys()
    for name, entry in want.entries.items():
        np.testing.assert_allclose(got.entries[name].importance, entry.importance, rtol=2e-3, atol=1e-7, err_msg=name)
    moejax.quantize(source, path := tmp_path / "out.gguf", "Q4_K_M", imatrix=got)
    assert peers.distance_from_llama_cpp(moejax.load(path), path, tmp_path) < 5e-3

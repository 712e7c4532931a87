"""Lopsided random models against transformers and llama.cpp. With -s, the errors are printed."""

import json
from dataclasses import replace

import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.hugging_face.vocabulary import tokenizer_from_folder
from tests.support import peers
from tests.support.chats import CHATS, TEXTS, THAI, assert_same_as_transformers
from tests.support.folders import write_hugging_face
from tests.support.models import VARIANTS, tensor_bytes, write_gguf
from tests.support.qwen_vocabulary import ADDED, THAI_IDS, qwen_vocabulary
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
EXACT = {"backend": "reference", "dtype": "float32"}


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ("yarn", "interleaved", "granite")))
        for name in VARIANTS
    ],
)
def test_logits_equal_transformers(rng, tmp_path, variant):
    ids = rng.integers(0, 300, 521).tolist()
    folder, resaved = write_hugging_face(tmp_path / "original", VARIANTS[variant], "Q4_K_M"), tmp_path / "resaved"
    packed = write_gguf(tmp_path / "model.gguf", VARIANTS[variant], "Q4_K_M")
    want = peers.transformers("logits", folder=folder, ids=ids, resave_to=resaved)
    exact = max(nmse(moejax.load(source, **EXACT).logits(ids), want) for source in (folder, resaved, packed))
    fast = np.median(nmse(moejax.load(packed).logits(ids), want, axis=-1))
    print(f"{variant}: reference {exact:.1e}, fast median {fast:.1e}")
    assert exact < 1e-6
    assert fast < 3e-3


# llama.cpp cannot run dense layers between sparse ones.
@pytest.mark.parametrize("variant", ["plain", "yarn", "dense", "granite"])
def test_logits_equal_llama_cpps_from_an_f32_file(rng, tmp_path, variant):
    def with_narrow_logits(name, shape, type_name):  # or a tied head leaves just one logit in llama.cpp's range
        data = tensor_bytes(name, shape, type_name)
        return (data.view(np.float32) / 32).view(np.uint8) if name == "output_norm" else data

    path = write_gguf(tmp_path / "model.gguf", VARIANTS[variant], source=with_narrow_logits)
    text = "".join(rng.choice(list("qwerty uiop,123"), 2100))
    ids, want = peers.llama_cpp_log_probabilities(path, text, 1024, tmp_path)
    lm = moejax.load(path, **EXACT)
    assert lm.tokenizer.encode(text)[:1024] == ids
    got = np.asarray(lm.logits(ids))[512:-1]
    visible = want > want.max(axis=1, keepdims=True) - 15.9  # it saves nothing lower
    error = nmse(*((side - side.mean(axis=1, keepdims=True, where=visible)) * visible for side in (got, want)))
    print(f"{variant}: {error:.1e}")
    assert error < 1e-6


@pytest.mark.parametrize(
    ("template", "model_type", "pre"),
    [
        ("Qwen-Qwen3-0.6B.jinja", "qwen3_moe", "qwen2"),
        ("Qwen3-Coder.jinja", "qwen3_moe", "qwen2"),
        ("Qwen3.5-4B.jinja", "qwen3_5_moe", "qwen35"),
    ],
)
def test_qwen_prompts_and_ids_equal_transformers(data_folder, tmp_path, template, model_type, pre):
    (tokens, types, merges), source = qwen_vocabulary(data_folder), (data_folder / template).read_text()
    (folder := tmp_path / "folder").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    words, texts = tokens[: tokens.index(ADDED[0])], [*TEXTS, THAI]
    parts = {"tokens": words, "merges": merges, "special": ADDED[:14], "added": ADDED[14:], "template": source}
    calls = {
        "written": ("write_qwen_tokenizer", parts | {"folder": folder}),  # by Qwen2's class, which Qwen3.5 names too
        "read": ("tokenize", {"folder": folder, "texts": texts, "chats": CHATS}),
    }
    want = peers.transformers("several", calls=calls)["read"]
    assert want["ids"][len(TEXTS)] == THAI_IDS[pre]
    assert_same_as_transformers(tokenizer_from_folder(folder), want, texts)
    packed = write_gguf(tmp_path / "model.gguf", mix="Q4_K_M", vocabulary=(tokens, types, merges, source, pre))
    assert_same_as_transformers(open_checkpoint(packed).load_tokenizer(), want, texts)
    assert str(THAI_IDS[pre]) in peers.llama_cpp("llama-tokenize", "-m", packed, "-p", THAI, "--ids")

    # The same tokenizer in the older files.
    bpe = json.loads((folder / "tokenizer.json").read_text())
    added = {token.pop("id"): token for token in bpe["added_tokens"]}
    for name, content in {
        "vocab.json": json.dumps(bpe["model"]["vocab"]),
        "merges.txt": "\r\n".join(["#version: 0.2", *merges, ""]),
        "chat_template.json": json.dumps({"chat_template": source}),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}),
    }.items():
        (folder / name).write_text(content)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink()
    assert_same_as_transformers(tokenizer_from_folder(folder), want, texts)


def test_llama_cpp_refuses_a_file_that_it_would_run_wrongly(lm, tmp_path):
    config = replace(lm.config, layer_count=1, router=moejax.RouterConfig(renormalise=False))
    with pytest.warns(UserWarning, match="only moejax"):
        moejax.init(config, tokenizer=lm.tokenizer).save(tmp_path / "model.gguf")
    with pytest.raises(AssertionError, match="unknown model architecture: 'moejax-qwen3moe'"):
        peers.llama_cpp("llama-simple", "-m", tmp_path / "model.gguf", "-n", 1, "ab")

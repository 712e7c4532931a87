"""The quantizer and the imatrix against llama.cpp's."""

import os
import warnings
from functools import partial

import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.imatrix_file import Entry
from moejax.quant import FORMATS
from moejax.quant.encode import ENCODED_TYPES, encode
from moejax.quant.mixes import MIXES
from tests.support import granite, peers
from tests.support.chats import CHATS, TEXTS
from tests.support.hybrids import DENSE35, NEXT, QWEN35, hybrid_table, write_hybrid_gguf
from tests.support.models import GRANITE, LOPSIDED, QWEN3_30B, QWEN3_235B, VARIANTS, VL, tensor_table, write_gguf
from tests.support.weights import weighted_error

pytestmark = pytest.mark.peers
exhaustive = pytest.mark.exhaustive
PRESETS = [name for name in MIXES if name not in ("F32", "F16", "BF16")]
HYBRID_SIZES = {"num_hidden_layers": 40, "num_attention_heads": 16, "num_experts": 16}
SHAPES = {
    "30b": QWEN3_30B,
    "granite": LOPSIDED | GRANITE | {
        "hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 64, "num_experts": 32,
    },
    "3.5-35b": QWEN35 | HYBRID_SIZES,
    "next": NEXT | HYBRID_SIZES | {"num_hidden_layers": 48},
    "dense 3.5": DENSE35 | HYBRID_SIZES | {"num_key_value_heads": 8},
    "235b": QWEN3_235B,
    "dense": VARIANTS["dense"] | {"num_hidden_layers": 28, "num_key_value_heads": 6},
    "short rows": LOPSIDED | {"hidden_size": 288, "moe_intermediate_size": 96},
}  # fmt: skip


def uniform_imatrix(config, table=tensor_table):
    shapes = {name: (1, *shape)[-3::2] for name, _, shape in table(config) if len(shape) > 1 and "blk" in name}
    return moejax.Imatrix({f"{name}.weight": Entry(np.ones(s), np.ones(s[0])) for name, s in shapes.items()}, 1, 512)


@pytest.mark.filterwarnings("ignore:.*get another type")
@pytest.mark.parametrize(
    "shape", [*list(SHAPES)[:3], *(pytest.param(name, marks=exhaustive) for name in list(SHAPES)[3:])]
)
def test_every_preset_chooses_llama_quantizes_types(tmp_path, shape):
    config = SHAPES[shape] | {"vocab_size": 512}
    hybrid = "full_attention_interval" in config
    table, write = (hybrid_table, write_hybrid_gguf) if hybrid else (tensor_table, partial(write_gguf, source=None))
    path, imatrix = write(tmp_path / "header.gguf", config, "BF16"), uniform_imatrix(config, table)
    os.truncate(path, 2**20 + sum(4 * np.prod(shape) for *_, shape in table(config)))  # sparse
    imatrix.save(saved := tmp_path / "imatrix.gguf")
    assert len(PRESETS) == 28
    for preset in PRESETS:
        needs = preset in ("IQ3_XXS", "IQ3_XS", "Q2_K_S") or preset.startswith(("IQ1", "IQ2"))
        for guided in {needs, needs or preset in ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS")}:
            report = moejax.quantize(path, tmp_path / "out", preset, imatrix=imatrix if guided else None, dry_run=True)
            want = peers.llama_quantize_types(path, preset, *["--imatrix", saved] * guided)
            assert {tensor.name: tensor.type for tensor in report.tensors} == want, (preset, guided)


def assert_llama_cpp_runs(path, folder):
    assert peers.distance_from_llama_cpp(moejax.load(path), path, folder) < 5e-3


@pytest.mark.parametrize(
    "preset", [pytest.param(name, marks=() if name in ("Q4_K_M", "IQ3_XXS") else exhaustive) for name in MIXES]
)
def test_llama_cpp_runs_the_result(tmp_path, preset):
    source = write_gguf(tmp_path / "source.gguf")
    report = moejax.quantize(source, tmp_path / "out.gguf", preset, imatrix=uniform_imatrix(LOPSIDED), split=2**21)
    assert_llama_cpp_runs(report.files[0], tmp_path)


@exhaustive
@pytest.mark.parametrize("size", [3_000_000, 5_000_000])
def test_llama_cpp_runs_a_file_planned_for_a_size(rng, tmp_path, size):
    source, out = write_gguf(tmp_path / "source.gguf"), tmp_path / "out.gguf"
    moejax.quantize(source, out, size=size, calibration=rng.integers(0, 256, 2048))
    assert 0.98 * size <= out.stat().st_size <= size
    assert_llama_cpp_runs(out, tmp_path)


@pytest.mark.parametrize("config", [VARIANTS["yarn"], VL | {"rope_theta": 5e6}], ids=["yarn", "vl"])
def test_llama_cpp_runs_a_file_whose_metadata_is_all_ours(tmp_path, config):
    moejax.load(write_gguf(tmp_path / "source.gguf", config)).save(tmp_path / "orbax")
    moejax.quantize(tmp_path / "orbax", tmp_path / "out.gguf", "Q8_0")
    assert_llama_cpp_runs(tmp_path / "out.gguf", tmp_path)


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_each_accepts_the_others_imatrix_and_they_agree(rng, tmp_path, form):
    source, text, theirs = write_gguf(tmp_path / "source.gguf"), tmp_path / "text", tmp_path / f"theirs.{form}"
    text.write_text("".join(rng.choice(list("qwerty uiop,123"), 300)))
    options = "-c", 128, "-b", 128, "--output-format", form, "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    peers.llama_cpp("llama-imatrix", "-m", source, "-f", text, "-o", theirs, *options)
    got, want = moejax.imatrix(moejax.load(source), text, context=128), moejax.Imatrix.load(theirs)
    assert got.entries.keys() == want.entries.keys()
    for name, entry in want.entries.items():
        np.testing.assert_allclose(got.entries[name].importance, entry.importance, rtol=2e-3, atol=1e-7)
        assert form == "dat" or (got.entries[name].counts == entry.counts).all()
    got.save(tmp_path / "ours.gguf")
    peers.llama_cpp("llama-quantize", "--imatrix", tmp_path / "ours.gguf", source, tmp_path / "a.gguf", "Q2_K_S")
    with warnings.catch_warnings(action="error"):
        assert moejax.quantize(source, tmp_path / "b.gguf", "Q4_K_M", imatrix=theirs).written


@pytest.mark.granite
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("Q4_K", "IQ3_XXS") else exhaustive) for n in ENCODED_TYPES]
)
def test_the_error_on_granites_experts_is_no_more_than_ggmls(rng, name):
    tensors = open_checkpoint(granite.download()).tensors
    for layer, role in [(3, "gate"), (20, "down")]:
        values = np.float32(tensors[layer, role].read_rows(layer, range(256)))
        for importance in (np.ones(values.shape[1]), rng.lognormal(0, 1, values.shape[1])):
            ours, theirs = encode(values, FORMATS[name], importance).data, peers.ggml_quantize(values, name, importance)
            assert weighted_error(ours, name, values, importance) <= 1.01 * weighted_error(
                theirs, name, values, importance
            )


@pytest.mark.granite
def test_granite_from_safetensors_keeps_its_tokenizer_and_answers_in_llama_cpp(tmp_path):
    moejax.quantize(granite.download(), path := tmp_path / "granite.gguf", "Q8_0")
    want = peers.transformers("tokenize", folder=granite.download(), texts=TEXTS, chats=CHATS)
    tokenizer = open_checkpoint(path).load_tokenizer()
    assert [tokenizer.apply_chat_template(**chat) for chat in CHATS] == want["prompts"]
    assert [tokenizer.encode(text) for text in TEXTS[2:]] == want["ids"][2 : len(TEXTS)]
    prompt = "-p", "The capital of France is", "-n", 4, "--temp", 0, "-c", 256, "-no-cnv"
    assert "Paris" in peers.llama_cpp("llama-completion", "-m", path, *prompt)
    path.unlink()

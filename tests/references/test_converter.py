"""Files from llama.cpp's converter load here, and ours run in a llama.cpp that has Qwen4: `.ci/full converter`."""

import os
import shutil
from pathlib import Path

import pytest

import moejax
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.vocabulary import tokenizer_from_gguf
from tests.references.test_families import IDS, made  # noqa: F401
from tests.support import peers
from tests.support.families import BEYOND_LLAMA_CPP, PUBLISHED
from tests.support.qwen_vocabulary import llama_cpp_cases
from tests.support.weights import nmse

pytestmark = [pytest.mark.peers, pytest.mark.exhaustive]
every_family = pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in BEYOND_LLAMA_CPP])


@every_family
def test_a_converted_file_loads(made, name, tmp_path):  # noqa: F811
    folder = shutil.copytree(made[0] / name, tmp_path / name)
    # The converter knows Qwen4's attention only by its published name, which transformers would change as it reads
    # the config. With a model_type that transformers lacks, the converter reads the file itself.
    config = (folder / "config.json").read_text().replace("indexed_at", "full_at")
    (folder / "config.json").write_text(config.replace('"model_type": "qwen4', '"model_type": "unknown'))
    peers.convert_with_llama_cpp(folder, tmp_path / "model.gguf")
    print(f"{name}: {(error := nmse(moejax.load(tmp_path / 'model.gguf').logits(IDS), made[1][name]['logits'])):.1e}")
    assert error < 1e-6


@every_family
def test_llama_cpp_reads_what_is_saved(made, name, tmp_path):  # noqa: F811
    moejax.load(made[0] / name).save(path := tmp_path / "model.gguf")
    print(
        f"{name}: {(error := nmse(peers.newest_llama_cpp('logits', path=path, ids=IDS), made[1][name]['logits'])):.1e}"
    )
    assert error < 1e-6


@pytest.mark.parametrize("name", ["deepseek-llm", "gpt-2", "mpt"])
def test_text_is_split_as_in_llama_cpps_own_tests(name):
    """MPT's vocabulary is split as OLMo's. llama.cpp ships none for the other rules."""
    folder = Path(os.environ["MOEJAX_LLAMA_CPP_SOURCE"], "models")
    settings = read_gguf(folder / f"ggml-vocab-{name}.gguf")[0]
    tokenizer = tokenizer_from_gguf(settings.with_values({"tokenizer.ggml.pre": name.replace("mpt", "olmo")}))
    texts, ids = llama_cpp_cases(folder, name)
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == ids

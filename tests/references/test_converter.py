"""Files from llama.cpp's converter load here, and ours run in a llama.cpp that has Qwen4: `.ci/full converter`."""

import shutil

import pytest

import moejax
from tests.references.test_families import IDS, made  # noqa: F401
from tests.support import peers
from tests.support.families import BEYOND_LLAMA_CPP, PUBLISHED
from tests.support.weights import nmse

pytestmark = [pytest.mark.peers, pytest.mark.exhaustive]
every_family = pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in BEYOND_LLAMA_CPP])


@every_family
def test_a_converted_file_loads(made, name, tmp_path):  # noqa: F811
    folder = shutil.copytree(made[0] / name, tmp_path / name)
    # The converter knows only the name that this kind of layer is published with.
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("indexed_at", "full_at"))
    peers.convert_with_llama_cpp(folder, tmp_path / "model.gguf")
    print(f"{name}: {(error := nmse(moejax.load(tmp_path / 'model.gguf').logits(IDS), made[1][name]['logits'])):.1e}")
    assert error < 1e-6


@every_family
def test_llama_cpp_reads_what_is_saved(made, name, tmp_path):  # noqa: F811
    moejax.load(made[0] / name).save(path := tmp_path / "model.gguf")
    print(f"{name}: {(error := nmse(peers.newest_llama_cpp('logits', path=path, ids=IDS), made[1][name]['logits'])):.1e}")
    assert error < 1e-6

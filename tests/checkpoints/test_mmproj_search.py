"""Which mmproj file a GGUF model on disk takes."""

import gguf
import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.mmproj import select_mmproj
from tests.support.multimodal import write_multimodal


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    moejax.load(write_multimodal(folder / "source")).save(folder / "m.gguf")
    return folder / "m.gguf", folder / "mmproj-m.gguf"


def link(target, path):
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(target)
    return path


def copy_with_name(source, path, name):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", "general.name")):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_name(name)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("folder", ["Q4_K_M", "m-Q4_K_M"])
def test_it_is_found_above_a_models_own_folder(pair, tmp_path, monkeypatch, folder):
    model, mmproj = link(pair[0], tmp_path / folder / "m-Q4_K_M.gguf"), link(pair[1], tmp_path / "mmproj-m-f16.gguf")
    monkeypatch.chdir(model.parent)
    for source in (model, model.parent, model.name, ".", f"{tmp_path}:Q4_K_M"):
        assert open_checkpoint(source).encoders.stored.origin == mmproj


def test_it_is_kept_though_the_files_are_removed(pair, tmp_path):
    paths = [link(target, tmp_path / target.name) for target in pair]
    encoders = open_checkpoint(paths[0]).encoders
    for path in paths:
        path.unlink()
    assert encoders.to_keep().is_at(pair[1])


def test_it_is_not_looked_for_above_any_other_folder(pair, tmp_path):
    link(pair[1], tmp_path / "mmproj-F16.gguf")
    assert open_checkpoint(link(pair[0], tmp_path / "mine/m.gguf")).encoders.stored is None


@pytest.mark.parametrize(
    "names",
    [
        ["m.gguf", "mmproj-other.gguf"],
        ["m.gguf", "mmproj-F16.gguf", "other.gguf"],
        ["model.gguf", "mmproj-F16.gguf", "other.gguf"],
        ["m-Q8_0/m-Q8_0.gguf", "mmproj-F16.gguf", "other-Q8_0/other-Q8_0.gguf"],
    ],
)
def test_one_that_may_be_another_models_is_refused(pair, tmp_path, names):
    model, *_ = (link(pair["mmproj" in name], tmp_path / name) for name in names)
    with pytest.raises(CheckpointError, match=f"{names[1]} may be another model's"):
        open_checkpoint(model).encoders.config("vision")


def test_the_name_in_both_headers_settles_a_doubt(pair, tmp_path):
    mmproj = copy_with_name(pair[1], tmp_path / "mmproj-renamed.gguf", "Instruct")
    assert open_checkpoint(copy_with_name(pair[0], tmp_path / "a.gguf", "Instruct")).encoders.stored.origin == mmproj
    with pytest.raises(CheckpointError, match="may be another model's"):
        open_checkpoint(copy_with_name(pair[0], tmp_path / "b.gguf", "Thinking")).encoders.config("vision")


@pytest.mark.parametrize(
    ("names", "want"),
    [
        (["Q8_0/m.gguf", "Q8_0/mmproj-F32.gguf", "mmproj-BF16.gguf"], (1, True)),
        (["Q8_0/m.gguf", "Q8_0/mmproj-other.gguf", "mmproj-m-F16.gguf"], (2, True)),
        (["Q8_0/m.gguf", "Q8_0/mmproj-other.gguf", "mmproj-F16.gguf"], (1, False)),
    ],
)
def test_the_nearest_one_wins_unless_it_is_in_doubt(names, want):
    assert select_mmproj(names[0], names) == (names[want[0]], want[1])

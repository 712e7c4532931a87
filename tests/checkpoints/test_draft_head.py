"""The draft head comes through every save."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from tests.support import peers, schemes
from tests.support.hybrid_folders import draft_tensors, write_hybrid_folder
from tests.support.hybrids import DENSE35, NEXT, QWEN35, TINY
from tests.support.multimodal import write_tokenizer

SHORT = TINY | {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
MOE = QWEN35 | SHORT


def with_head(folder, config=MOE, head=None, **options):
    return write_hybrid_folder(
        folder, config, edit=lambda tensors: tensors.update(head or draft_tensors(config)), **options
    )


def assert_holds(folder, want, tolerance=0):
    got = {name: values for name, values in load_file(folder / "model.safetensors").items() if "mtp" in name}
    assert got.keys() == want.keys()
    for name, values in want.items():
        np.testing.assert_allclose(got[name], values, rtol=0, atol=tolerance, err_msg=name)


def export(source, folder):
    moejax.load(source).save(folder, "safetensors", dtype="float32")
    return folder


@pytest.mark.parametrize("numbered", [False, True])
def test_a_folders_head_keeps_its_names_and_bytes_though_the_source_is_deleted(tmp_path, numbered):
    lm = moejax.load(with_head(tmp_path / "source", head=(head := draft_tensors(MOE, numbered))))
    shutil.rmtree(tmp_path / "source")
    lm.save(tmp_path / "saved")
    assert_holds(export(tmp_path / "saved", tmp_path / "copy"), head)
    assert json.loads((tmp_path / "copy/config.json").read_text())["mtp_num_hidden_layers"] == 1


@pytest.mark.parametrize("config", [NEXT, QWEN35, DENSE35], ids=["next", "3.5", "dense"])
def test_it_goes_into_a_gguf_as_llama_cpp_has_it_and_comes_back(tmp_path, config):
    head = draft_tensors(config := config | SHORT)
    moejax.quantize(with_head(tmp_path / "source", config), path := tmp_path / "model.gguf", "F32")
    reader = gguf.GGUFReader(path)
    tensors, family = (
        {tensor.name: tensor.data for tensor in reader.tensors},
        reader.fields["general.architecture"].contents(),
    )
    assert [reader.fields[f"{family}.{key}"].contents() for key in ("block_count", "nextn_predict_layers")] == [3, 1]
    for name in [name for name in tensors if name.startswith("blk.1.")]:  # whose weights the head's layer has
        np.testing.assert_array_equal(tensors[name.replace("blk.1", "blk.2")], tensors[name])
    np.testing.assert_array_equal(tensors["blk.2.nextn.eh_proj.weight"], head["mtp.fc.weight"])
    np.testing.assert_array_equal(tensors["blk.2.nextn.hnorm.weight"], head["mtp.pre_fc_norm_hidden.weight"] + 1)
    moejax.load(path).save(tmp_path / "again.gguf")
    assert_holds(export(tmp_path / "again.gguf", tmp_path / "copy"), head, 1e-6)


def test_quantizing_gives_its_matrices_8_bits(tmp_path):
    moejax.quantize(with_head(tmp_path / "source"), path := tmp_path / "model.gguf", "Q4_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert [types[f"blk.2.{name}.weight"] for name in ("ffn_up_exps", "ffn_gate_inp")] == ["Q8_0", "F32"]
    assert_holds(export(path, tmp_path / "copy"), draft_tensors(MOE), 0.02)


@pytest.mark.parametrize("scheme", [schemes.fp8(), schemes.awq()], ids=["fp8", "awq"])
def test_a_packed_head_is_decoded(tmp_path, scheme):
    config, planes, want = (
        NEXT
        | SHORT
        | {
            "hidden_size": 128,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
            "linear_value_head_dim": 32,
        },
        {},
        {},
    )
    for name, values in draft_tensors(config).items():
        own, want[name] = scheme.pack(name, values) if "_proj" in name else ({name: values}, values)
        planes |= own
    assert_holds(export(with_head(tmp_path / "source", config, planes, scheme=scheme), tmp_path / "copy"), want, 1e-6)


def pruned_gguf(source, path):
    with pytest.warns(UserWarning, match=f"kept in .*mtp-{path.name}"):
        moejax.load(source).prune([(0, 0), (1, 3)]).save(path)
    return path


def test_a_pruned_model_keeps_the_whole_head_beside_its_gguf(tmp_path):
    moejax.quantize(with_head(tmp_path / "source"), tmp_path / "whole.gguf", "F32")
    for source in ("source", "whole.gguf"):
        path = pruned_gguf(tmp_path / source, tmp_path / "pruned.gguf")
        assert not any(tensor.name.startswith("blk.2") for tensor in gguf.GGUFReader(path).tensors)
        assert_holds(export(path, tmp_path / f"from {source[:5]}"), draft_tensors(MOE), 1e-6)
    (tmp_path / "mtp-pruned.gguf").unlink()
    assert open_checkpoint(path).draft is None


def test_a_damaged_head_lets_the_model_load_and_is_left_out_only_on_request(tmp_path):
    lm = moejax.load(with_head(tmp_path / "source", head={"mtp.fc.weight": np.ones((2, 2), np.int8)}))
    with pytest.raises(CheckpointError, match=r"draft head cannot be written: .*mtp\.fc\.weight.*draft=False"):
        lm.save(tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    lm.save(tmp_path / "model.gguf", draft=False)
    assert open_checkpoint(tmp_path / "model.gguf").draft is None


@pytest.mark.peers
def test_llama_cpp_takes_the_file_whole_or_pruned(tmp_path):
    write_tokenizer(source := with_head(tmp_path / "source"))
    moejax.quantize(source, whole := tmp_path / "whole.gguf", "Q8_0")
    for path in (whole, pruned_gguf(source, tmp_path / "pruned.gguf")):
        assert peers.llama_cpp("llama-simple", "-m", path, "-n", 1, "ab").startswith("ab")

import json
import struct

import gguf
import numpy as np
import pytest

import moejax
from moejax import Imatrix, MoejaxError
from moejax.checkpoints.gguf.writer import typed, write_arrays
from moejax.cli import main
from tests.support.models import VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

CONFIG = VARIANTS["plain"] | {"mlp_only_layers": [0], "num_experts": 30, "moe_intermediate_size": 64}
TEXT = "The quick fox, 12 times. Why not? Zoë."
DOWN = "blk.1.ffn_down_exps.weight"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("imatrix") / "model.gguf", CONFIG)


@pytest.fixture(scope="module")
def measured(path):
    return moejax.imatrix(moejax.load(path), TEXT, context=6, chunks=2)


def assert_same(got, want, rtol=1e-4):
    assert got.entries.keys() == want.entries.keys()
    for name, entry in want.entries.items():
        np.testing.assert_array_equal(got.entries[name].counts, entry.counts)
        np.testing.assert_allclose(got.entries[name].sums, entry.sums, rtol=rtol, atol=1e-6)


def test_it_holds_the_squared_inputs_of_each_weight_and_expert(measured):
    inputs = {}
    for chunk in np.reshape(list(TEXT.encode())[:12], (2, 6)):
        forward(CONFIG, tensor_values(CONFIG), chunk, note=lambda *key, x: inputs.setdefault(key, []).extend(x))
    assert {f"{name}.weight" for name, _ in inputs} == set(measured.entries)
    for (name, expert), rows in inputs.items():
        sums, counts = measured.entries[f"{name}.weight"]
        assert counts[expert] == len(rows)
        np.testing.assert_allclose(sums[expert], np.square(rows).sum(axis=0), rtol=1e-3, atol=1e-6)
    unseen = {(1, expert) for (name, expert), rows in inputs.items() if not rows}
    assert unseen
    assert measured.rare_experts(1) == dict.fromkeys(unseen, 0)


@pytest.mark.slow
def test_on_a_mesh(path, measured):
    assert_same(moejax.imatrix(moejax.load(path, mesh={"expert": 4}), TEXT, context=6, chunks=2), measured, 1e-3)


def test_merging_files_equals_one_run_over_both_texts(path, measured, tmp_path, capsys):
    first, text, merged = tmp_path / "first.gguf", tmp_path / "text", tmp_path / "merged.gguf"
    moejax.imatrix(moejax.load(path), TEXT[:6]).save(first)
    text.write_text(TEXT[6:12] + "\n", encoding="utf-8-sig", newline="\r\n")
    main([*f"imatrix {path} --text {text} --context 6 --merge {first} --output {merged} --json".split()])
    assert_same(Imatrix.load(merged), measured)
    assert json.loads(capsys.readouterr().out)["chunks"] == 2
    shapes = {tensor.name: tensor.data.shape for tensor in gguf.GGUFReader(merged).tensors}
    assert (shapes[f"{DOWN}.in_sum2"], shapes[f"{DOWN}.counts"]) == ((30, 64), (30, 1))


def legacy_bytes(imatrix, calls=3):
    data = struct.pack("<i", len(imatrix.entries))
    for name, entry in imatrix.entries.items():
        values = np.float32(entry.importance * calls)
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, values.size) + values.tobytes()
    return data + struct.pack("<ii4s", calls, 4, b"text")


def test_the_older_form_whose_stand_ins_never_enter_a_sum(measured, tmp_path):
    (tmp_path / "old.dat").write_bytes(legacy_bytes(measured))
    old = Imatrix.load(tmp_path / "old.dat")
    for name, entry in measured.entries.items():
        np.testing.assert_allclose((old + measured).entries[name].importance, entry.importance, rtol=1e-6)
    assert old.rare_experts(1) == measured.rare_experts(1)


def test_the_statistics_of_a_newer_llama_imatrix_are_passed_over(tmp_path):
    parts = {"in_sum2": [2, 6], "counts": [2], "in_sum": [-1, 3], "stats": [7] * 12}
    metadata = typed({"general.type": "imatrix", "imatrix.chunk_count": 1, "imatrix.chunk_size": 2})
    write_arrays(tmp_path / "new.gguf", metadata, {f"a.weight.{key}": np.float32(own) for key, own in parts.items()})
    assert Imatrix.load(tmp_path / "new.gguf").entries["a.weight"].importance.tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda old, new: b"", "is empty"),
        (lambda old, new: b"Some text, by mistake", "not an imatrix"),
        (lambda old, new: old[:999], "cut short"),
        (lambda old, new: new[:-99], "cut short"),
        (lambda old, new: old[:100] + b"\xff" * 8 + old[108:], r"entry for blk\.0\..* has negative or non-finite"),
        (lambda old, new: new.replace(b"\7\0\0\0\0\0\0\0imatrix", b"\7\0\0\0\0\0\0\0adapter"), "type is 'adapter'"),
    ],
)
def test_a_damaged_file(measured, tmp_path, spoil, complaint):
    measured.save(path := tmp_path / "imatrix")
    path.write_bytes(spoil(legacy_bytes(measured), path.read_bytes()))
    with pytest.raises(MoejaxError, match=f"{path}.*{complaint}"):
        Imatrix.load(path)


def test_those_of_two_models_do_not_merge(lm, measured):
    with pytest.raises(MoejaxError, match=r"different models: blk\.1\.ffn_"):
        measured + moejax.imatrix(lm, "hello")


@pytest.mark.slow
def test_experts_that_saw_one_token_or_two_are_counted_and_quantized(rng, tmp_path):
    config = VARIANTS["plain"] | {"num_hidden_layers": 1, "num_experts": 4, "moe_intermediate_size": 256}
    lm, ids = moejax.load(write_gguf(tmp_path / "model.gguf", config)), rng.integers(0, 256, 303)
    routes = np.repeat([0, 1, 2], [1, 2, 300]).reshape(1, -1, 1)
    found = moejax.imatrix(lm.route(experts_per_token=1, replay=routes), ids)
    assert found.entries["blk.0.ffn_down_exps.weight"].counts.tolist() == [1, 2, 300, 0]
    moejax.quantize(lm, tmp_path / "out.gguf", "Q4_K_S", imatrix=found)
    for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors:
        if "_exps" in tensor.name:
            got, want = gguf.dequantize(tensor.data, tensor.tensor_type), tensor_values(config)[tensor.name[:-7]]
            assert nmse(got, want, axis=(1, 2)).max() < 0.05

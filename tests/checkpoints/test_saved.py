"""The folder that `save` writes."""

import json
import shutil

import gguf
import jax
import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints import saved as saved_format
from tests.support.models import VARIANTS, tensor_table, write_with
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 21)
CHAT = [{"role": "user", "content": "é <think> ab"}]


@pytest.fixture(scope="module")
def saved(packed_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "a model"
    moejax.load(packed_file, mesh={"expert": 3}, placement=[2, 0, 1, 2, 0, 1, 2, 2, 1, 0]).save(folder)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def assert_same_weights(folder, source):
    got, want = open_checkpoint(folder), open_checkpoint(source)
    assert (got.config, got.outline.types) == (want.config, want.outline.types)
    for name, tensor in want.tensors.items():
        jax.tree.map(np.testing.assert_array_equal, got.tensors[name].read(), tensor.read())


def test_orbax_alone_finds_the_files_own_bytes(saved, packed_file):
    import orbax.checkpoint as orbax

    in_file = {tensor.name: tensor.data for tensor in gguf.GGUFReader(packed_file).tensors}
    names = {"gate": "ffn_gate_exps", "down": "ffn_down_exps", "output": "attn_output", "router": "ffn_gate_inp"}
    restored = orbax.StandardCheckpointer().restore(saved / "layer_1")
    for ours, theirs in names.items():
        np.testing.assert_array_equal(restored[ours], in_file[f"blk.1.{theirs}.weight"])
    assert_same_weights(saved, packed_file)


@pytest.mark.parametrize(
    ("role", "matrix", "rows"), [("mixer_norm", 0, range(1)), ("query", 0, range(3, 9)), ("down", 7, range(3, 9))]
)
def test_rows_are_read_alone(saved, packed_file, role, matrix, rows):
    got, want = (open_checkpoint(path).tensors[1, role].read_rows(matrix, rows) for path in (saved, packed_file))
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [pytest.param(None, marks=pytest.mark.exhaustive), {"data": 2, "expert": 4}])
def test_it_opens_on_another_mesh_and_backend(saved, exact_lm, mesh):
    lm = moejax.load(saved, backend="reference", mesh=mesh)
    greedy = {"max_tokens": 1, "temperature": 0}  # the random head repeats rows, so later tokens tie
    assert nmse(lm.logits(IDS), exact_lm.logits(IDS)) < 1e-9
    got, want = lm.generate(CHAT, **greedy), exact_lm.generate(CHAT, **greedy)
    assert (got.text, got.token_ids, len(got.prompt_ids)) == (want.text, want.token_ids, len(want.prompt_ids))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "mix", "devices"),
    [("interleaved-yarn", "exotic", 1), ("granite", "BF16", 4), ("dense", "mixed", 2), ("plain", "NVFP4", 3)],
)
def test_every_kind_of_model_is_kept_bit_for_bit(rng, tmp_path, variant, mix, devices):
    scales = {
        f"{name}.scale": rng.uniform(0.5, 1.5, shape[:-2] or 1).astype(np.float32)
        for name, _, shape in tensor_table(VARIANTS[variant])
        if mix == "NVFP4" and len(shape) > 1 and not name.endswith("gate_inp")
    }
    path = write_with(tmp_path / "model.gguf", mix, scales, config=VARIANTS[variant])
    lm = moejax.load(path, mesh={"expert": devices} if devices > 1 else None)
    lm.save(tmp_path / "saved")
    assert_same_weights(tmp_path / "saved", path)
    again = moejax.load(tmp_path / "saved", mesh={"expert": 3})
    assert np.median(nmse(again.logits(IDS), lm.logits(IDS), axis=-1)) < 1e-3


def test_changed_weights_and_routing_are_what_is_saved(lm, tmp_path):
    fresh = moejax.init(lm.config, seed=1).route(experts_per_token=2)
    fresh.model.norm.weight[...] *= 3
    fresh.save(tmp_path)  # an empty folder will do
    again = moejax.load(tmp_path)
    assert again.config.experts_per_token == 2
    np.testing.assert_array_equal(again.logits(IDS), fresh.logits(IDS))


def test_nothing_is_overwritten(lm, copy, packed_file):
    for path in (copy, copy / "moejax.json"):
        with pytest.raises(moejax.CheckpointError, match="exists already"):
            lm.save(path)
    assert_same_weights(copy, packed_file)


def test_a_failed_save_leaves_nothing(lm, tmp_path, monkeypatch):
    def until_the_disk_is_full(folder, arrays, write=saved_format.write_with_orbax):
        if folder.name == "layer_1":
            raise OSError(28, "No space left on device")
        write(folder, arrays)

    monkeypatch.setattr(saved_format, "write_with_orbax", until_the_disk_is_full)
    with pytest.raises(moejax.CheckpointError, match=r"cannot write .*No space"):
        lm.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def _chunk(folder):
    return next(path for path in (folder / "layer_1/gate/c").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: shutil.rmtree(folder / "layer_1/gate"),
        lambda folder: _chunk(folder).unlink(),
        lambda folder: _chunk(folder).write_bytes(_chunk(folder).read_bytes()[:-100]),
        lambda folder: _chunk(folder).write_bytes(_chunk(folder).read_bytes()[100:]),
        lambda folder: shutil.copytree(folder / "layer_1/query", folder / "layer_1/gate", dirs_exist_ok=True),
    ],
    ids=["no array", "no chunk", "no end", "no start", "another array"],
)
def test_damage_is_named(copy, damage):
    damage(copy)
    with pytest.raises(moejax.CheckpointError, match="tensor layer_1/gate"):
        moejax.load(copy)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda manifest: manifest.update(format_version=99), "format_version is 99"),
        (lambda manifest: manifest["config"].update(layer_count=10**9), "layer_count"),
        (lambda manifest: manifest["config"].update(hidden_size="256"), "hidden_size"),
        (lambda manifest: manifest["config"].update(tied_embeddings="no"), "tied_embeddings"),
        (lambda manifest: manifest["config"].update(colour=1), "colour"),
        (lambda manifest: manifest["config"].update(layer_count=1), "layer_1/"),
        (lambda manifest: manifest["config"].pop("hidden_size"), "hidden_size"),
        (lambda manifest: manifest["types"].update({"layer_0/up": "Q9_K"}), "layer_0/up"),
        (lambda manifest: manifest["types"].update({"layer_0/up": "Q6_K"}), "layer_0/up"),
    ],
)
def test_a_wrong_manifest_is_named(copy, edit, complaint):
    edit(manifest := json.loads((copy / "moejax.json").read_text()))
    (copy / "moejax.json").write_text(json.dumps(manifest))
    with pytest.raises(moejax.CheckpointError, match=complaint):
        moejax.load(copy)

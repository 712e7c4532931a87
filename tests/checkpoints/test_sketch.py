"""An adapter or an imatrix serves every quantization of its own base, and no other model."""

import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.imatrix_file import Entry
from moejax.checkpoints.sketch import sketch_of_checkpoint, sketch_of_model
from tests.support.tiny import TINY

WIDE = replace(TINY, hidden_size=256, expert_width=256, expert_count=5, head_count=4, head_size=64)
IDS = list(range(64))


@pytest.fixture(scope="module")
def whole():
    return moejax.init(WIDE)


@pytest.fixture(scope="module")
def base(whole):
    return whole.prune([(0, 1)])


@pytest.fixture(scope="module")
def made(base, tmp_path_factory):
    """For the base, and then moved."""
    folder = tmp_path_factory.mktemp("made")
    base.lora(2).save_adapter(folder / "lora.gguf")
    base.lora(2).save_adapter(folder / "peft", "peft")
    moejax.imatrix(base, IDS).save(folder / "imatrix.gguf")
    return shutil.move(folder, tmp_path_factory.mktemp("moved") / "made")


def changed(lm, match, change):
    return lm.replace({name: change(np.asarray(values)) for name, values in lm.tensors(match).items()})


OTHERS = {
    "another pruning": lambda whole, base: whole.prune([(0, 2)]),
    "another seed": lambda whole, base: moejax.init(WIDE, seed=1).prune([(0, 1)]),
    "experts reordered": lambda whole, base: changed(base, "down_exps", lambda x: x[::-1]),
    "one expert negated": lambda whole, base: changed(
        base, "up_exps", lambda x: x * np.array([1, -1, 1, 1])[:, None, None]
    ),
    "trained a little": lambda whole, base: changed(base, "attn_v", lambda x: x + 0.05 * x[::-1]),
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_model_is_refused_unless_that_is_meant(whole, base, made, tmp_path, other):
    OTHERS[other](whole, base).save(path := tmp_path / "other.gguf")
    for adapter in ("lora.gguf", "peft"):
        with pytest.raises(moejax.CheckpointError, match=r"made for another model.*blk\.0|token_embd"):
            moejax.load(path, adapter=made / adapter)
        assert "with an adapter" in repr(moejax.load(path, adapter=made / adapter, allow_mismatch=True))
    options = {"imatrix": made / "imatrix.gguf", "dry_run": True}
    with pytest.raises(moejax.MoejaxError, match="the imatrix is for another model"):
        moejax.quantize(path, tmp_path / "out.gguf", "Q4_0", **options)
    assert moejax.quantize(path, tmp_path / "out.gguf", "Q4_0", allow_mismatch=True, **options).bytes


SLOW = ["Q6_K", "Q4_K_M", "Q3_K_S", "Q2_K", "IQ2_XXS", "IQ1_S"]


@pytest.mark.parametrize(
    "preset", ["BF16", "Q4_0", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in SLOW)]
)
def test_every_quantization_of_the_base_is_served_and_none_of_another(whole, base, made, tmp_path, preset):
    moejax.quantize(base, path := tmp_path / "packed.gguf", preset, imatrix=made / "imatrix.gguf")
    packed = moejax.load(path, adapter=made / "lora.gguf")
    packed.save_adapter(tmp_path / "back.gguf")
    base.save(tmp_path / "floats", "safetensors")
    assert "with an adapter" in repr(moejax.load(tmp_path / "floats", adapter=tmp_path / "back.gguf"))
    for other in list(OTHERS.values())[:2]:
        assert sketch_of_model(packed.model).difference(sketch_of_model(other(whole, base).model))


def test_a_model_in_memory_has_the_sketch_of_its_file(anywhere, small_file):
    assert sketch_of_model(anywhere.model).to_json() == sketch_of_checkpoint(open_checkpoint(small_file)).to_json()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, {"expert": 4}])
def test_a_packed_one_has_too(packed_file, mesh):
    own, stored = sketch_of_model(moejax.load(packed_file, mesh=mesh).model), open_checkpoint(packed_file)
    assert own.to_json() == sketch_of_checkpoint(stored).to_json()


def test_an_imatrix_serves_a_model_with_its_adapter_apart_or_merged(base, tmp_path):
    tuned = changed(base.lora(2), "lora_b", lambda x: x + 0.1)
    of_base, of_tuned = (moejax.imatrix(lm, IDS) for lm in (base, tuned))
    for lm, imatrix in [(tuned, of_base), (tuned, of_tuned), (tuned.merge_adapter(), of_tuned)]:
        assert moejax.quantize(lm, tmp_path / "out.gguf", "Q4_0", imatrix=imatrix, dry_run=True).bytes
    with pytest.raises(moejax.MoejaxError, match="imatrices are of different models"):
        of_base + of_tuned


def test_the_entries_of_a_draft_head_are_passed_over(base, made, tmp_path):
    imatrix, entry = moejax.Imatrix.load(made / "imatrix.gguf"), Entry(np.ones((1, 256)), np.ones(1))

    def planned(*names):
        more = replace(imatrix, entries=imatrix.entries | dict.fromkeys(names, entry))
        return moejax.quantize(base, tmp_path / "out.gguf", "IQ2_XXS", imatrix=more, dry_run=True).types

    assert planned("blk.1.nextn.eh_proj.weight", "blk.1.attn_q.weight") == planned()
    with pytest.raises(moejax.MoejaxError, match=r"has no blk\.1\.attn_q"):
        planned("blk.1.attn_q.weight")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.add_array("adapter.alora.invocation_tokens", [1, 2]), r"alora\.invocation_tokens is not"),
        (lambda file: file.add_tensor("blk.0.attn_norm.weight", np.ones(256, "f4")), "would replace a norm"),
        (lambda file: file.add_string("moejax.base_model", '{"format_version": 2}'), "upgrade it"),
        (lambda file: file.add_string("adapter.lora.task_name", "from another tool, with no record"), None),
    ],
)
def test_all_that_an_adapters_file_says_is_honoured_or_refused(base, tmp_path, change, message):
    file = gguf.GGUFWriter(tmp_path / "lora.gguf", "qwen3moe")
    file.add_type("adapter"), file.add_string("adapter.type", "lora"), change(file)
    file.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((2, 256), "f4"))
    file.add_tensor("blk.0.attn_q.weight.lora_b", np.ones((256, 2), "f4"))
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file(), file.close()
    base.save(tmp_path / "base.gguf")
    if message:
        with pytest.raises(moejax.CheckpointError, match=message):
            moejax.load(tmp_path / "base.gguf", adapter=tmp_path / "lora.gguf")
    else:
        assert "with an adapter" in repr(moejax.load(tmp_path / "base.gguf", adapter=tmp_path / "lora.gguf"))


def test_only_an_imatrix_is_added_to_an_imatrix():
    with pytest.raises(TypeError, match="unsupported operand"):
        moejax.Imatrix({}, 1, 512) + 1

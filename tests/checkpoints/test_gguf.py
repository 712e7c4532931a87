import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax import CheckpointError, MoejaxError
from moejax.checkpoints import open_checkpoint
from moejax.kernels import memory
from tests.support.models import LOPSIDED, YARN, write_gguf

IDS = [5, 80, 299, 17]


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        moejax.load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "model.gguf", mix="Q4_K_M", split_max_tensors=14, small_first_shard=True)
    return sorted(tmp_path.glob("model-*-of-00003.gguf"))


def test_three_parts_of_which_the_first_has_no_tensors(parts, lm):
    assert len(parts) == 3
    for source in (parts[0], parts[2], parts[0].parent):
        np.testing.assert_array_equal(moejax.load(source).logits(IDS), lm.logits(IDS))


@pytest.mark.parametrize(("lost", "given_part"), [(1, 0), (0, 2)])
def test_a_missing_part_is_named(parts, lost, given_part):
    parts[lost].unlink()
    assert f"{parts[lost]} is missing" in refusal(parts[given_part])


def test_a_part_copied_over_another_or_renamed(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert "named as part 3, but holds part 2" in refusal(parts[0])
    assert "one of 3 parts" in refusal(parts[0].rename(parts[0].with_name("renamed.gguf")))


@pytest.mark.parametrize("where", ["magic", "metadata", "tensor table", "last tensor"])
def test_a_cut_file(packed_file, tmp_path, where):
    data, path = packed_file.read_bytes(), tmp_path / "cut.gguf"
    path.write_bytes(data[: {"magic": 3, "metadata": 90, "tensor table": data.index(b"blk.1.")}.get(where, -1)])
    assert f"{path} is cut short" in refusal(path)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, and the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "keys, and the limit"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "header would pass the limit"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 0, 2**40), "entries in 'k'"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "unsupported type 9"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 1, 0, 1, b"t", 2**30), "axes for tensor t"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 256, 139, 0), "t has type 139"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 256, 15, 0), "t has type Q8_K"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 100, 12, 0), "Q4_K blocks do not fill"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "general.architecture is missing"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, complaint):
    (path := tmp_path / "bad.gguf").write_bytes(content)
    assert complaint in (message := refusal(path))
    assert str(path) in message


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda w, _: w.add_string("general.architecture", "llama"), "general.architecture is 'llama'"),
        (lambda w, _: w.add_expert_used_count(11), "with 10 experts, experts per token"),
        (lambda w, _: w.add_block_count(2**31), "layer_count"),
        (lambda w, _: w.add_head_count_kv(5), "cannot share 5"),
        (lambda w, _: w.add_string("qwen3moe.block_count", "2"), "qwen3moe.block_count must be a whole number"),
        (lambda w, _: w.kv_data[0].pop("qwen3moe.context_length"), "qwen3moe.context_length is missing"),
        (lambda w, _: w.add_string("qwen3moe.rope.scaling.type", "longrope"), "rope.scaling.type is 'longrope'"),
        (lambda w, _: w.add_rope_scaling_factor(2.0), "rope.scaling.type is 'linear'"),
        (lambda w, _: w.add_rope_dimension_count(32), "rope.dimension_count"),
        (lambda _, t: t.pop("blk.1.attn_k"), "blk.1.attn_k.weight is missing"),
        (lambda _, t: t.pop("blk.1.ffn_gate_inp"), "blk.1.ffn_gate_inp.weight is missing"),
        (lambda _, t: t.update({"blk.0.attn_q": ((256, 768), "F32")}), "attn_q.weight has shape (256, 768), where"),
        (lambda _, t: t.update({"blk.0.extra": ((8,), "F32")}), "blk.0.extra.weight has no place"),
    ],
)
def test_settings_and_tensors_that_disagree(tmp_path, edit, complaint):
    path = write_gguf(tmp_path / "bad.gguf", mix="Q4_K_M", edit=edit)
    assert complaint in (message := refusal(path))
    assert str(path) in message


@given(spoiled=st.lists(st.tuples(st.integers(0, 7000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_spoiled_header_is_read_or_refused_but_never_crashes(packed_file, tmp_path_factory, spoiled):
    data, path = bytearray(packed_file.read_bytes()), tmp_path_factory.getbasetemp() / "spoiled.gguf"
    for position, value in spoiled:
        data[position] = value
    path.write_bytes(data)
    with suppress(CheckpointError):
        checkpoint = open_checkpoint(path)
        assert sum(tensor.size for tensor in checkpoint.tensors.values()) < len(data)
        if checkpoint.load_tokenizer:
            checkpoint.load_tokenizer()


def test_a_model_or_cache_too_large_for_memory(packed_file, lm, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**6)
    with pytest.raises(MoejaxError, match=r"model\.gguf is too large for memory"):
        moejax.load(packed_file)
    with pytest.raises(MoejaxError, match="cache of 1,024 tokens is too large for memory"):
        lm.generate(IDS, max_tokens=2000)


def test_without_a_tokenizer_only_text_is_refused(tmp_path, lm):
    bare = moejax.load(write_gguf(tmp_path / "bare.gguf", mix="Q4_K_M", vocabulary=None))
    reply = bare.generate(IDS, max_tokens=3, temperature=0)
    assert (reply.token_ids, reply.text) == (lm.generate(IDS, max_tokens=3, temperature=0).token_ids, None)
    with pytest.raises(MoejaxError, match="no tokenizer"):
        bare.generate("text")


def test_a_tokenizer_of_an_unknown_kind_refuses_only_text(tmp_path):
    path = write_gguf(tmp_path / "odd.gguf", mix="Q4_K_M", edit=lambda writer, _: writer.add_tokenizer_pre("odd"))
    odd = moejax.load(path)
    with pytest.warns(UserWarning, match="tokenizer.ggml.pre is 'odd'"):
        assert len(odd.generate(IDS, max_tokens=3, temperature=0).token_ids) == 3
    with pytest.raises(CheckpointError, match=r"tokenizer\.ggml\.pre is 'odd'"):
        odd.generate("text")


def test_quantizing_twice_is_refused(packed_file):
    with pytest.raises(MoejaxError, match="quantized already"):
        moejax.load(packed_file, quantize="Q8_0")


def test_the_summary_counts_active_parameters(packed_file):
    summary = open_checkpoint(packed_file).summary()
    idle_experts = LOPSIDED["num_experts"] - LOPSIDED["num_experts_per_tok"]
    assert summary["parameters"] - summary["active_parameters"] == 2 * idle_experts * 3 * 512 * 256
    assert {name: use["tensors"] for name, use in summary["types"].items()} == {"Q4_K": 13, "Q6_K": 3, "F32": 11}


def test_the_summary_counts_active_parameters_in_uneven_layers(small, tmp_path):
    config, uneven = small.config, small.prune([(0, 0), (0, 1), (0, 2)])
    uneven.save(tmp_path / "uneven")
    summary = open_checkpoint(tmp_path / "uneven").summary()
    idle_experts = len(config.sparse_layers) * (config.expert_count - config.experts_per_token) - 3
    assert (
        summary["parameters"] - summary["active_parameters"]
        == idle_experts * 3 * config.expert_width * config.hidden_size
    )


def test_yarns_own_amplitude_is_not_applied_twice_after_saving(tmp_path):
    def with_amplitude(writer, _):
        writer.add_float32("qwen3moe.rope.scaling.yarn_attn_factor", 1.5)

    moejax.load(write_gguf(tmp_path / "model.gguf", LOPSIDED | YARN, edit=with_amplitude)).save(tmp_path / "again.gguf")
    assert open_checkpoint(tmp_path / "again.gguf").config.yarn._amplitude == pytest.approx(1.5)

"""Experts in the host's memory or on disk, beside the same model with all of them on the device."""

import copy
import gc
import re
import shutil
import weakref
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import psutil
import pytest
from flax import nnx

import moejax
from moejax import MoejaxError
from moejax.api import offloading
from moejax.checkpoints.identity import fingerprint, model_identity
from moejax.kernels import memory
from moejax.kernels.offloading import products
from moejax.quant.packed import offloaded_in
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.hybrids import QWEN35, TINY, write_hybrid_gguf
from tests.support.models import SMALL, write_gguf
from tests.support.weights import nmse

IDS = np.random.default_rng(0).integers(0, 256, 40).tolist()
SETTINGS = {"max_tokens": 12, "temperature": 1, "seed": 0, "ignore_eos": True}


def weight_bytes(lm):
    return sum(array.nbytes for array in jax.tree.leaves(lm))


def with_share(lm, path, share, **settings):
    """Loaded again, with room for about this share of its experts."""
    experts = sum(array.nbytes for w in lm.model.weights().values() if w.ndim == 3 for array in jax.tree.leaves(w))
    return moejax.load(path, memory=int(weight_bytes(lm) - (1 - share) * experts), **settings)


def store_of(lm):
    return offloaded_in(lm)[0].store


@pytest.fixture(scope="module")
def offloaded(lm, packed_file):
    return with_share(lm, packed_file, 0.3)


def reply_of(lm, ids=IDS):
    return lm.generate(ids, **SETTINGS).logprobs


def assert_same(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.parametrize("share", [0.11, 0.99])
def test_the_same_bits_within_the_memory_after_one_line(lm, packed_file, share, capsys):
    offloaded = with_share(lm, packed_file, share)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search("2 of 2 layers.* from disk.* tokens a second", line)
    assert_same(offloaded.logits(IDS), lm.logits(IDS))
    assert_same(reply_of(offloaded), reply_of(lm))
    assert offloaded.kernels["experts"].startswith("offloaded to cpu")
    store = store_of(offloaded)
    assert sum(values.nbytes for pool in store._pools.values() for values in pool.values.values()) <= store.budget


def test_a_model_that_fits_is_loaded_whole_and_in_silence(packed_file, capsys):
    assert not offloaded_in(moejax.load(packed_file, memory="1GB"))
    assert not capsys.readouterr().err


def test_one_that_does_not_fit_just_runs(lm, packed_file, monkeypatch):
    monkeypatch.setattr(offloading, "free_bytes", lambda device: weight_bytes(lm))
    offloaded = moejax.load(packed_file)
    assert store_of(offloaded).reads_from_disk
    assert_same(offloaded.logits(IDS), lm.logits(IDS))


def test_reading_past_the_systems_cache(lm, packed_file, monkeypatch):
    monkeypatch.setattr(offloading, "free_host_bytes", lambda: 0)
    assert_same(with_share(lm, packed_file, 0.3).logits(IDS), lm.logits(IDS))
    assert_same(moejax.load(packed_file).logits(IDS), lm.logits(IDS))


def saved(folder):
    moejax.load(write_gguf(folder / "model.gguf", mix="Q4_K_M")).save(folder / "saved")
    return folder / "saved"


slow = pytest.mark.slow
SOURCES = [
    pytest.param(lambda folder: write_gguf(folder / "model.gguf", SMALL, "BF16"), id="floats"),
    pytest.param(lambda folder: write_hybrid_gguf(folder / "model.gguf", QWEN35 | TINY), id="hybrid", marks=slow),
    pytest.param(lambda folder: write_hugging_face(folder, scheme=schemes.gptq(desc_act=True)), id="gptq", marks=slow),
    pytest.param(lambda folder: write_hugging_face(folder, scheme=schemes.nvfp4()), id="nvfp4", marks=slow),
    pytest.param(saved, id="saved", marks=slow),
]


@pytest.mark.parametrize("write", SOURCES)
@pytest.mark.filterwarnings("ignore:.*quantized activations")
def test_every_kind_of_checkpoint_runs_and_is_pruned(tmp_path, write):
    lm = moejax.load(path := write(tmp_path))
    offloaded = with_share(lm, path, 0.4)
    assert_same(offloaded.logits(IDS), lm.logits(IDS))
    offloaded.prune(0.25).save(tmp_path / "pruned")
    assert_same(moejax.load(tmp_path / "pruned").tensors("exps"), lm.prune(0.25).tensors("exps"))


@slow
def test_traces_edits_and_statistics(lm, offloaded):
    def findings(lm):
        edited = lm.edit("expert_hidden", lambda x, at: 2 * x, layers=1).route(2, mask=[(0, 3)])
        trace, stats = (
            edited.trace(IDS, record=["expert_outputs", "expert_ids"]),
            moejax.expert_stats(lm, IDS, context=20),
        )
        return trace.logprobs, trace["expert_outputs", 1], stats.reap, stats.load

    assert_same(findings(offloaded), findings(lm))


def test_pruning_reads_nothing_and_is_saved_as_usual(lm, offloaded, tmp_path):
    before = store_of(offloaded).bytes_read
    got, want = offloaded.prune(0.4), lm.prune(0.4)
    assert store_of(got).bytes_read == before
    assert_same(got.logits(IDS), want.logits(IDS))
    assert_same(got.tensors("blk.1.ffn_down"), want.tensors("blk.1.ffn_down"))
    got.save(tmp_path / "got.gguf"), want.save(tmp_path / "want.gguf")
    assert (tmp_path / "got.gguf").read_bytes() == (tmp_path / "want.gguf").read_bytes()
    assert (got.types, model_identity(got.model)) == (want.types, model_identity(want.model))
    assert fingerprint(got.model) == fingerprint(want.model)


@slow
def test_one_stack_of_a_layer_can_be_replaced(lm, offloaded):
    doubled = {name: 2 * values for name, values in lm.tensors("blk.0.ffn_up_exps").items()}
    assert_same(offloaded.replace(doubled).logits(IDS), lm.replace(doubled).logits(IDS))


@slow
def test_lora(lm, offloaded, packed_file, tmp_path):
    got, want = (moejax.finetune(each, IDS, steps=3, learning_rate=1e-3) for each in (offloaded, lm))
    np.testing.assert_allclose(got.history.losses, want.history.losses, rtol=2e-3)
    assert got.history.losses[-1] < got.history.losses[0] - 0.1
    got.save_adapter(adapter := tmp_path / "adapter.gguf")
    assert_same(got.logits(IDS), moejax.load(packed_file, adapter=adapter).logits(IDS))
    merged = offloaded.lora(match="attn_q\\b").merge_adapter()
    assert len(offloaded_in(merged)) == 6
    assert_same(merged.logits(IDS), lm.lora(match="attn_q\\b").merge_adapter().logits(IDS))


@slow
def test_a_users_own_jit_and_grad(lm, offloaded):
    def gradients(lm):
        graph, floats, rest = nnx.split(lm.model, nnx.Param, ...)
        loss = jax.grad(lambda floats, rest: nnx.merge(graph, floats, rest)(IDS).logits.var())
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.jit(loss)(floats, rest))])

    assert nmse(gradients(offloaded), gradients(lm)) < 1e-4


def test_a_long_prompt_reads_each_expert_once(tmp_path):
    lm = moejax.load(path := write_gguf(tmp_path / "model.gguf", SMALL))
    offloaded, ids = with_share(lm, path, 0.5), np.resize(np.arange(256), 1100).tolist()
    store = store_of(offloaded)
    for run in (partial(offloaded.generate, max_tokens=1), partial(moejax.expert_stats, offloaded, context=1100)):
        store.vacate()
        store.misses = 0
        run(ids)
        assert store.misses == 2 * SMALL["num_experts"]
    assert_same(reply_of(offloaded, ids), reply_of(lm, ids))


def test_often_used_experts_stay_while_others_pass_through(offloaded):
    store = store_of(offloaded)
    (often, *others), _ = store.own_numbers()
    for other in others * 2:
        misses = store.misses
        store.apply(np.array([[often]] * 32), lambda *_: None)
        store.apply(np.array([[other]]), lambda *_: None)
    assert store.misses - misses <= 1
    assert store._places[often] >= 0


@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
@slow
def test_two_devices_offload_to_their_host(small_file, small, monkeypatch, as_on_an_accelerator):
    if as_on_an_accelerator:  # which copies the rows, where a CPU lends its buffers
        call = products.call_host
        monkeypatch.setattr(products, "call_host", lambda target, *rest: call(replace(target, backend="gpu"), *rest))
    settings = {"mesh": {"expert": 2}, "placement": [1, 0, 0, 1, 1, 0, 1, 0, 0, 1]}
    whole, offloaded = moejax.load(small_file, **settings), moejax.load(small_file, memory="1MB", **settings)
    assert len(offloaded_in(offloaded)) == 6
    assert_same(offloaded.logits(IDS), whole.logits(IDS))
    assert_same(reply_of(offloaded), reply_of(whole))
    assert_same(offloaded.prune(0.3).tensors("exps"), small.prune(0.3).tensors("exps"))
    assert_same(offloaded.prune(0.3).logits(IDS), whole.prune(0.3).logits(IDS))


def test_the_memory_goes_with_the_last_model_that_uses_it(lm, packed_file):
    offloaded = with_share(lm, packed_file, 0.5)
    pruned = copy.deepcopy(offloaded.prune(0.4))
    want = reply_of(pruned)
    pool = weakref.ref(next(iter(store_of(offloaded)._pools.values())))
    del offloaded
    gc.collect()
    assert pool()
    assert_same(reply_of(pruned), want)
    del pruned
    gc.collect()
    assert not pool()


def test_the_experts_make_way_for_what_would_otherwise_be_refused(lm, packed_file, monkeypatch):
    store = store_of(offloaded := with_share(lm, packed_file, 0.9))
    want = offloaded.logits(IDS)
    monkeypatch.setattr(memory, "CACHES", weakref.WeakSet([store]))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: store.budget - store.held_bytes)
    with pytest.raises(MoejaxError, match="too large for memory"):
        offloaded.cache(16, 2048)
    assert store.held_bytes  # that would have been of no use
    offloaded.cache(1, 2048)
    assert not store.held_bytes
    assert_same(offloaded.logits(IDS), want)


def test_its_identity_is_the_same_when_only_its_experts_are_packed(small, tmp_path):
    small.replace(small.tensors("exps"), quantize="Q8_0").save(path := tmp_path / "model.gguf")
    lm = moejax.load(path)
    assert model_identity(with_share(lm, path, 0.5).model) == model_identity(lm.model)


def test_its_file_is_closed_with_it_and_no_other_is_read_in_its_place(lm, packed_file, tmp_path):
    def is_open():
        return str(path) in [file.path for file in psutil.Process().open_files()]

    offloaded = with_share(lm, path := shutil.copy(packed_file, tmp_path / "model.gguf"), 0.3)
    offloaded.logits(IDS)
    store = store_of(offloaded)  # as its programs keep it
    assert is_open()
    del offloaded
    gc.collect()
    assert not is_open()
    store.apply(np.array([[0]]), lambda *_: None)
    assert not is_open()
    shutil.copy(packed_file, tmp_path / "other.gguf").replace(path)
    with pytest.raises(MoejaxError, match="has changed since the model was loaded"):
        store.apply(np.array([[0]]), lambda *_: None)


def test_its_file_may_be_deleted_but_not_written_to(lm, packed_file, tmp_path):
    deleted, changed = (with_share(lm, shutil.copy(packed_file, tmp_path / f"{n}.gguf"), 0.3) for n in range(2))
    (tmp_path / "0.gguf").unlink()
    assert_same(deleted.logits(IDS), lm.logits(IDS))
    with (tmp_path / "1.gguf").open("ab") as file:
        file.write(b"\0")
    for use in (changed.logits, changed.generate):
        with pytest.raises(Exception, match=r"1\.gguf has changed since the model was loaded"):
            use(IDS)


@slow
def test_a_saved_folder_that_is_replaced_is_not_read(lm, tmp_path):
    offloaded = with_share(lm, folder := saved(tmp_path), 0.3)
    shutil.copytree(folder.rename(tmp_path / "old"), folder)
    with pytest.raises(MoejaxError, match="has been moved or replaced"):
        offloaded.tensors("exps")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"memory": "100kB"}, r"needs [\d.]+ MB even with its experts offloaded, and memory is 0.1 MB"),
        ({"memory": "1.5MB", "backend": "reference"}, "reference backend cannot offload"),
        ({"memory": "0.7MB", "quantize": "Q8_0"}, "`quantize` to a file first"),
        *(
            ({"memory": bad}, "memory is a size such as")
            for bad in ("8", "8 gigs", "-1GB", "0GB", 0.5, 0, True, "1,5GB")
        ),
    ],
)
def test_mistakes(small_file, settings, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        moejax.load(small_file, **settings)


def test_offloaded_floats_are_not_trained_in_full(small, small_file):
    with pytest.raises(MoejaxError, match="is offloaded; give a lora_rank"):
        moejax.finetune(with_share(small, small_file, 0.5), IDS, steps=1, lora_rank=0)

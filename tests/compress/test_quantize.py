"""From a checkpoint to a GGUF file, which gguf-py then reads."""

import errno
import json
import os
import re
import shutil
import threading
from dataclasses import asdict, replace
from pathlib import Path

import gguf
import numpy as np
import pytest

import moejax
from moejax import MoejaxError, RouterConfig, Yarn
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.imatrix_file import Entry
from moejax.cli import main
from moejax.compress import queue
from moejax.compress.to_gguf import QuantizeReport, TensorReport
from moejax.parallel.partition import Partition
from moejax.quant import FORMATS
from moejax.quant.encode import encode
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED, VARIANTS, VL, tensor_table, tensor_values, write_gguf, write_with
from tests.support.weights import nmse

SMALL = LOPSIDED | {"num_hidden_layers": 1, "num_experts": 5}
IDS = np.arange(0, 300, 15)
UP = "blk.0.ffn_up_exps.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("source") / "model.gguf", SMALL, edit=lambda w, _: w.add_license("MIT"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture(scope="module")
def imatrix():
    rng = np.random.default_rng(0)
    shapes = {name: (1, *shape)[-3::2] for name, _, shape in tensor_table(SMALL) if len(shape) > 1 and "blk" in name}
    entries = {f"{name}.weight": Entry(rng.lognormal(0, 2, shape), np.ones(shape[0])) for name, shape in shapes.items()}
    entries[UP].sums[3] = entries[UP].counts[3] = 0
    return moejax.Imatrix(entries, 1, 512)


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def test_each_expert_gets_its_own_importance_and_one_never_visited_gets_1(source, out, imatrix):
    report = moejax.quantize(source, out, "q4_k_m", imatrix=imatrix)
    written, values = tensors_of(out)[UP], np.float32(tensor_values(SMALL)[UP.removesuffix(".weight")])
    for expert, importance in enumerate(imatrix.entries[UP].sums):
        want = encode(values[expert], FORMATS["Q4_K"], None if expert == 3 else importance).data
        np.testing.assert_array_equal(written.data[expert], want)
    assert report.bytes == out.stat().st_size
    assert re.search(r"ffn_up_exps +Q4_K +1 +0\.4 +4\.50 +0\.0[4-7]", str(report))
    fields = gguf.GGUFReader(out).fields
    assert [fields[f"general.{key}"].contents() for key in ("license", "file_type")] == ["MIT", 15]


def test_threads_and_chunks_change_no_byte(source, out, imatrix, monkeypatch):
    files = set()
    for threads, chunk_weights in [(1, 1 << 21), (2, 30_000), (5, 77_777)]:
        monkeypatch.setattr(queue, "CHUNK_WEIGHTS", chunk_weights)
        moejax.quantize(source, out, "Q4_K_M", imatrix=imatrix, threads=threads)
        files.add(out.read_bytes())
    assert len(files) == 1


def test_small_experts_keep_every_thread_busy_and_little_is_read_ahead(source, monkeypatch):
    tensor, together, read = open_checkpoint(source).tensors[0, "up"], threading.Barrier(4, timeout=60), []
    monkeypatch.setattr(type(tensor), "read_rows", lambda *where: read.append(where) or np.ones((1, 256), np.float32))
    monkeypatch.setattr(queue, "CHUNK_WEIGHTS", 256 * 32)
    chunks = queue.run_queue([queue.Job(tensor, "F16", None, lambda *_: together.wait())], 4)
    ahead = [len(read) - done for done, _ in enumerate(chunks)]
    assert len(ahead) == 5 * 512 // 32
    assert max(ahead) <= 17


@pytest.mark.parametrize("variant", ["yarn", "dense", "granite", "vl"])
def test_converting_safetensors_gives_the_file_that_gguf_py_writes(tmp_path, out, variant):
    config = VARIANTS.get(variant, VL)
    moejax.quantize(write_hugging_face(tmp_path / "folder", config), out, "F32")
    got, want = map(gguf.GGUFReader, (out, write_gguf(tmp_path / "want.gguf", config, vocabulary=None)))
    assert {t.name: t.data.tobytes() for t in got.tensors} == {t.name: t.data.tobytes() for t in want.tensors}
    for key in want.fields.keys() - {"GGUF.kv_count"}:
        assert (got.fields[key].types, got.fields[key].contents()) == (
            want.fields[key].types,
            want.fields[key].contents(),
        )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dense_layers": (1,)}, "dense_layers"),
        ({"router": RouterConfig(renormalise=False)}, "router"),
        ({"router": RouterConfig(scoring="sigmoid", biased=True, groups=2, group_ranked_by=1)}, "router"),
        ({"qk_norm": False, "residual_scale": 0.5}, "qk_norm and residual_scale"),
        ({"yarn": Yarn(4.0, 512, beta_fast=16.0, attention_factor=1.5)}, "yarn"),
    ],
)
def test_what_llama_cpp_cannot_express_still_comes_back(lm, out, change, named):
    config = replace(lm.config, **change)
    with pytest.warns(UserWarning, match=f"llama.cpp cannot express this model's {named}:"):
        moejax.init(config).save(out)
    assert asdict(open_checkpoint(out).config) == asdict(config)


@pytest.mark.slow
def test_a_tokenizer_comes_through_a_saved_folder(lm, tmp_path, out):
    lm.route(experts_per_token=2).save(tmp_path / "saved")
    moejax.quantize(tmp_path / "saved", out, "Q4_K_M")  # the types are the same, so nothing is requantized
    again, chat = moejax.load(out), [{"role": "user", "content": "ab é<think>"}]
    assert again.generate(chat, max_tokens=5, seed=0).text == lm.route(2).generate(chat, max_tokens=5, seed=0).text
    assert again.tokenizer._serialise() == lm.tokenizer._serialise()


@pytest.mark.parametrize("mesh", [None, pytest.param({"expert": 4}, marks=pytest.mark.slow)])
def test_saving_a_loaded_model_keeps_every_byte(rng, tmp_path, out, mesh):
    scales = {"blk.0.ffn_up_exps.scale": rng.random(10, np.float32), "blk.0.attn_q.scale": rng.random(1, np.float32)}
    path = write_with(tmp_path / "model.gguf", "NVFP4", scales, config=VARIANTS["granite"] | {"num_hidden_layers": 1})
    moejax.load(path, mesh=mesh, placement=mesh and [3, 0, 3, 1, 0, 3, 1, 0, 1, 2]).save(out)
    got, want = ({name: t.data.tobytes() for name, t in tensors_of(each).items()} for each in (out, path))
    assert got == want


def test_saving_copies_each_array_to_the_host_once(rng, tmp_path, out, monkeypatch):
    scales = {"blk.0.ffn_up_exps.scale": rng.random(5, np.float32)}
    path, copied = write_with(tmp_path / "model.gguf", "NVFP4", scales, config=SMALL), []
    lm = moejax.load(path, backend="reference")
    monkeypatch.setattr(Partition, "to_host", lambda _, array: copied.append(array.nbytes) or np.asarray(array))
    lm.save(out)
    assert sorted(copied) == sorted(tensor.n_bytes for tensor in tensors_of(path).values())


def test_a_split_file_and_packing_while_loading_give_the_same_model(source, out):
    report = moejax.quantize(source, out, "Q4_K_M", split="600KB")
    assert sorted(out.parent.iterdir()) == report.files
    assert len(report.files) > 2
    want = moejax.load(report.files[0]).logits(IDS)
    np.testing.assert_array_equal(moejax.load(source, quantize="Q4_K_M").logits(IDS), want)


@pytest.mark.slow
def test_packing_while_loading_onto_a_mesh(source):
    got, want = (moejax.load(source, quantize="Q4_K_M", mesh=m, backend="reference") for m in ({"expert": 3}, None))
    assert nmse(got.logits(IDS), want.logits(IDS)) < 1e-9


def test_overrides_fallbacks_and_a_dry_run(tmp_path, out, capsys):
    path = write_gguf(tmp_path / "model.gguf", SMALL | {"moe_intermediate_size": 96, "head_dim": 12})
    overrides = ["--tensor-type", r"attn_[qk]\.=q2_k", "--tensor-type", "attn_(q|v)=bf16"]
    main(["quantize", str(path), str(out), "Q4_K_M", *overrides, "--dry-run", "--json"])
    printed, warned = capsys.readouterr()
    types = {tensor["name"].split(".")[-2]: tensor["type"] for tensor in json.loads(printed)["tensors"]}
    want = {"attn_q": "Q2_K", "attn_v": "BF16", "attn_q_norm": "F32", "ffn_down_exps": "Q8_0", "attn_output": "F16"}
    assert want.items() <= types.items()
    assert "2 tensors will get another type" in warned
    assert list(tmp_path.iterdir()) == [path]


def test_a_fallback_names_the_tensor_of_a_model_in_memory(tmp_path, out):
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", SMALL | {"moe_intermediate_size": 96}))
    with pytest.warns(UserWarning, match=r"^1 tensor will .*: blk\.0\.ffn_down_exps\.weight, with rows of 96"):
        moejax.quantize(lm, out, "Q4_K_M", dry_run=True)


def test_the_report_groups_tensors_whose_names_have_no_suffix():
    names = "blk.0.ssm_a", "blk.1.ssm_a", "blk.1.ssm_dt.bias", "output_norm.weight"
    report = QuantizeReport([], [TensorReport(name, "F32", 8, 32, 0.0) for name in names], 128, written=False)
    rows = [line.split()[:3] for line in str(report).splitlines()[1:-1]]
    assert rows == [["output_norm", "F32", "1"], ["ssm_a", "F32", "2"], ["ssm_dt", "F32", "1"]]


def with_entry(name, shape):
    return lambda imatrix: replace(imatrix, entries={**imatrix.entries, name: Entry(np.ones(shape), np.ones(shape[0]))})


@pytest.mark.parametrize(
    ("preset", "settings", "complaint"),
    [
        *((name, {}, f"{name} needs an imatrix") for name in ("IQ1_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "Q2_K_S")),
        ("Q4_0", {"tensor_types": {"down": "iq2_xs"}}, "needs an imatrix, since blk.0.ffn_down_exps.weight is to be"),
        ("Q4_X", {}, "the preset 'Q4_X' is not supported"),
        ("Q4_0", {"tensor_types": {"down": "Q4_K_M"}}, "the type 'Q4_K_M' is not supported"),
        ("Q4_0", {"tensor_types": {"(": "Q4_K"}}, "not a regular expression"),
        ("Q4_0", {"tensor_types": {"down_proj": "Q4_K"}}, "matches no matrix"),
        ("Q4_0", {"threads": 0}, "threads must be"),
        ("Q4_0", {"imatrix": with_entry(UP, (6, 256))}, f"{UP} has shape (6, 256), not (5, 256)"),
        ("Q4_0", {"imatrix": with_entry("blk.1.attn_q.weight", (1, 256))}, "has no blk.1.attn_q.weight"),
        ("IQ2_XS", {"imatrix": lambda m: replace(m, entries={UP: m.entries[UP]})}, "no entry for blk.0.attn_q.weight"),
    ],
)
def test_a_mistake_is_refused_before_any_work(source, out, imatrix, monkeypatch, preset, settings, complaint):
    monkeypatch.setattr(queue, "convert", lambda *_: pytest.fail("work began"))
    with pytest.raises(MoejaxError, match=re.escape(complaint)):
        moejax.quantize(source, out, preset, **{k: v(imatrix) if callable(v) else v for k, v in settings.items()})
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("preset", ["Q4_K_M", "Q8_0", "F16"])
def test_a_nan_weight_is_named(tmp_path, out, preset):
    def spoil(tensors):
        tensors["model.layers.0.mlp.experts.3.up_proj.weight"][7, 9] = np.nan

    with pytest.raises(MoejaxError, match=r"up_proj\.weight has NaN .*expert 3"):
        moejax.quantize(write_hugging_face(tmp_path / "folder", SMALL, edit=spoil), out, preset)
    assert os.listdir(tmp_path) == ["folder"]


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), MoejaxError)]
)
def test_a_run_that_stops_leaves_the_older_file(source, out, monkeypatch, fault, raised):
    moejax.quantize(source, out, "F16")
    older, work = out.read_bytes(), queue._work

    def failing(index, *rest):
        if index == 9:
            raise fault
        return work(index, *rest)

    monkeypatch.setattr(queue, "_work", failing)
    with pytest.raises(raised):
        moejax.quantize(source, out, "BF16")
    assert (list(out.parent.iterdir()), out.read_bytes()) == ([out], older)


def test_only_an_older_output_is_ever_replaced(source, tmp_path):
    path, notes = Path(shutil.copy(source, tmp_path)), tmp_path / "notes.txt"
    (tmp_path / "link.gguf").symlink_to(path)
    notes.write_text("mine")
    for output, complaint in [
        (path, "source"),
        (tmp_path / "link.gguf", "source"),
        (notes, "not a GGUF"),
        (notes / "x", "no folder"),
    ]:
        with pytest.raises(MoejaxError, match=complaint):
            moejax.quantize(path, output, "Q8_0")
    with pytest.raises(MoejaxError, match="is the source"):
        moejax.load(path).save(path)
    assert (path.read_bytes(), notes.read_text()) == (source.read_bytes(), "mine")


def test_a_gguf_file_replaces_only_one_of_its_own_kind(source, imatrix, tmp_path):
    lm = moejax.load(source)
    writers = {"model": lm.save, "imatrix": imatrix.save, "adapter": lm.lora(match="attn_v").save_adapter}
    for kind, write in writers.items():
        write(path := tmp_path / f"{kind}.gguf")
        write(path)
        kept = path.read_bytes()
        for other in writers.keys() - {kind}:
            with pytest.raises(MoejaxError, match=f"is not a GGUF {other} file"):
                writers[other](path)
        assert path.read_bytes() == kept


@pytest.mark.parametrize(
    "scheme", [schemes.mlx(), schemes.fp8(), schemes.gptq(desc_act=True)], ids=["mlx", "fp8", "gptq"]
)
def test_requantizing_takes_a_flag(tmp_path, out, scheme):
    folder = write_hugging_face(tmp_path / "folder", SMALL, scheme=scheme)
    packed = moejax.load(folder)
    for convert in (
        lambda **flag: moejax.quantize(folder, out, "Q8_0", **flag),
        lambda **flag: packed.save(out, **flag),
    ):
        with pytest.raises(MoejaxError, match=r"quantized already.*allow_requantize"):
            convert()
        convert(allow_requantize=True)
        assert np.median(nmse(moejax.load(out).logits(IDS), packed.logits(IDS), axis=-1)) < 1e-3

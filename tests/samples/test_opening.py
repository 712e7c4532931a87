"""What users stored with an earlier release still opens, whole. If a test fails, mend the code, not the sample."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.identity import fingerprint
from moejax.kernels.native.library import choose_instruction_set, instruction_sets, library
from tests.samples.make import IDS, train_on_a_stream
from tests.support.tiny import Gained

V1 = Path(__file__).parent / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())
TEXT = (V1 / "text.txt").read_text()
TRAINING = {"lora_rank": 2, "targets": ["experts"], "sequence_length": 16, "learning_rate": 0.05}
PIXELS = np.linspace(-1, 1, 96, dtype=np.float32).reshape(4, 24)
WITH_AN_IMAGE = moejax.Inputs(np.array([14, 12, 15, 1]), PIXELS, np.array([[1, 2, 2]]))


@pytest.fixture
def home(tmp_path):
    """A copy of the samples. A run names its inputs by absolute paths, which here become the copy's."""
    home = shutil.copytree(V1, tmp_path / "v1")
    for path in (home / "run/run.json", home / "run/config.yaml"):
        path.write_text(path.read_text().replace("SAMPLES_FOLDER", str(home)))
    return home


def load(path):
    return moejax.load(path, backend="reference")


def assert_logits(lm, prompt, sample):
    np.testing.assert_allclose(lm.logits(prompt)[-1, :16], EXPECTED[sample]["logits"], atol=1e-4)


def resume_training(home, **options):
    return moejax.finetune(
        load(home / "saved"), TEXT, steps=4, checkpoint_dir=home / "run/0-finetune/checkpoints", **TRAINING, **options
    )


def continue_run(home, config="run.yaml"):
    return moejax.run(home / config, [f"output={home / 'run'}"])


def follow_plan(home, plan):
    return moejax.quantize(home / "model.gguf", home / "out.gguf", types=plan, allow_requantize=True, dry_run=True)


def compare_with_cache(home):
    view = load(home / "saved").route(mask=[(0, 1)])
    return moejax.compare(view, None, TEXT, context=16, cache=home / "reference_cache")


def test_a_saved_folder(home):
    lm, want = load(home / "saved"), EXPECTED["saved_folder"]
    assert (lm.config.expert_counts, lm.types) == ((4, 3), want["types"])
    assert lm.tokenizer.apply_chat_template([{"role": "user", "content": "é"}]) == want["chat"]
    assert_logits(lm, "Experts", "saved_folder")


def test_a_saved_folder_with_types_that_gguf_lacks(home):
    lm = load(home / "own_blocks")
    assert lm.types == EXPECTED["own_blocks"]["types"]
    assert_logits(lm, [1, 2, 3], "own_blocks")


def test_gguf_files_with_keys_of_our_own(home):
    checkpoint = open_checkpoint(home / "model.gguf")
    assert (checkpoint.config.router.scoring, checkpoint.end_ids) == ("sigmoid", {7, 8, 9})
    assert checkpoint.encoders.config("vision").fps == 3
    assert_logits(load(home / "model.gguf"), WITH_AN_IMAGE, "gguf_files")


@pytest.mark.filterwarnings("ignore:llama.cpp cannot express")
def test_a_plan_of_types(home):
    stored = json.loads((home / "types.json").read_text())
    assert stored.pop("format_version") == 1
    assert stored["blk.0.ffn_up_exps.weight"] == "Q5_0"
    assert follow_plan(home, home / "types.json").types == stored


def test_a_fine_tuning_resumes(home):
    """The fourth loss depends on the optimizer's state."""
    taken = []
    tuned = resume_training(home, callback=taken.append)
    assert [row["step"] for row in taken] == [3, 4]
    assert tuned.history.losses == pytest.approx(EXPECTED["run_folder"]["losses_of_four_steps"], rel=1e-4)


@pytest.mark.parametrize("config", ["run.yaml", "run/config.yaml"])
def test_a_finished_run_gives_its_results(home, config):
    assert continue_run(home, config).rows == [EXPECTED["run_folder"]["row"]]
    for name in ("results.csv", "metrics.jsonl"):
        assert (home / "run" / name).read_bytes() == (V1 / "run" / name).read_bytes()


def test_a_run_is_continued_from_its_checkpoint_and_its_statistics(home):
    for step in ("2-prune", "3-evaluate"):
        shutil.rmtree(home / "run" / step)
    written = {path: path.stat().st_mtime_ns for path in home.glob("run/*/**/*")}
    assert continue_run(home).rows == [pytest.approx(EXPECTED["run_folder"]["row"], rel=1e-4)]
    assert {path: path.stat().st_mtime_ns for path in written} == written
    kept = "run/2-prune/kept_experts.json"
    assert json.loads((home / kept).read_text()) == json.loads((V1 / kept).read_text())


def test_a_reference_cache(home):
    found, want = compare_with_cache(home), EXPECTED["reference_cache"]
    assert {name: getattr(found, name) for name in want} == pytest.approx(want, rel=1e-2)


def test_a_run_that_has_moved_goes_on_and_is_held_to_every_byte_from_then_on(home):
    moved = home.rename(home.with_name("moved"))
    assert continue_run(moved).rows == [EXPECTED["run_folder"]["row"]]
    assert json.loads((moved / "run/run.json").read_text())["format_version"] == 2
    assert continue_run(moved).rows == [EXPECTED["run_folder"]["row"]]


def with_a_step(home, step, data="text.txt"):
    """As if version 1 had begun a run with one more step."""
    for path in (home / "run.yaml", home / "run/run.json"):
        path.write_text(path.read_text().replace("text.txt", data))
    (home / "text.txt").rename(home / data)
    manifest = json.loads((home / "run/run.json").read_text())
    manifest["experiments"][0]["steps"].append(step)
    (home / "run/run.json").write_text(json.dumps(manifest))
    (home / "run.yaml").write_text(f"{(home / 'run.yaml').read_text()}  - {json.dumps(step)}\n")


def test_a_run_keeps_the_defaults_that_it_began_with(home):
    with_a_step(home, {"generate": {"prompt": "a", "raw": True, "max_tokens": 2}})
    rows = continue_run(home).rows
    assert "temperature: 0.0" in (home / "run/config.yaml").read_text()
    assert continue_run(home).rows == continue_run(home, "run/config.yaml").rows == rows


def test_results_of_records_that_were_read_as_prose_are_not_given_as_right(home):
    with_a_step(home, {"route": {}}, data="text.jsonl")
    with pytest.raises(moejax.MoejaxError, match=r"text\.jsonl read as prose"):
        continue_run(home)


def test_a_reference_cache_takes_its_own_reference_and_none_that_only_shares_its_fingerprint(home):
    lm, options = load(home / "saved"), {"context": 16, "cache": home / "reference_cache"}
    assert moejax.compare(lm, lm, TEXT, **options).kl < 1e-6
    twin = lm.replace({name: -values for name, values in lm.tensors("output_norm").items()})
    with pytest.raises(moejax.MoejaxError, match="differs in its predictions"):
        moejax.compare(lm, twin, TEXT, **options)


@pytest.mark.slow
def test_a_reference_cache_from_kernels_that_summed_in_another_order(lm, tmp_path, monkeypatch):
    """On Granite in Q4_K_M that is five times the usual allowance. A small model magnifies it less."""
    monkeypatch.setattr("moejax.analysis.reference_cache._MOST_DRIFT", 0.001)
    text, options = np.random.default_rng(0).integers(0, 256, 256).tolist(), {"context": 256, "cache": tmp_path / "c"}
    best = instruction_sets(library())[-1]
    choose_instruction_set(library(), "portable")
    try:
        moejax.compare(lm, lm, text, **options)
    finally:
        choose_instruction_set(library(), best)
    manifest = json.loads((path := tmp_path / "c/reference.json").read_text())
    path.write_text(json.dumps(manifest | {"format_version": 1, "model": fingerprint(lm.model)}))
    assert moejax.compare(lm, lm, text, **options).kl < 0.01
    twin = lm.replace({name: -values for name, values in lm.tensors("output_norm").items()})
    with pytest.raises(moejax.MoejaxError, match="differs in its predictions"):
        moejax.compare(lm, twin, text, **options)


@pytest.fixture
def second(home):
    """The samples of version 2 lie beside those of version 1, which they were made from."""
    return shutil.copytree(V1.with_name("v2"), home.with_name("v2"))


def test_a_fine_tuning_of_version_2_resumes_on_another_backend(home, second):
    """Its weights were hashed in the CPU's layout."""
    taken, folder = [], second / "run/0-finetune/checkpoints"
    moejax.finetune(load(home / "saved"), TEXT, steps=3, checkpoint_dir=folder, callback=taken.append, **TRAINING)
    assert [row["step"] for row in taken] == [3]


@pytest.mark.slow
def test_a_streamed_training_of_version_2_resumes_at_the_same_records(second):
    taken = []
    history = train_on_a_stream(second, checkpoint_dir=second / "streamed/checkpoints", callback=taken.append)
    assert [row["step"] for row in taken] == [3, 4]
    assert history.losses == pytest.approx(json.loads((second / "streamed/losses.json").read_text()), rel=1e-4)


def test_a_run_of_version_2_gives_its_results(second, capsys):
    stored = json.loads((second / "run/1-evaluate/result.json").read_text())["measures"]["perplexity"]
    assert continue_run(second).rows[0]["evaluate.perplexity"] == stored
    assert not capsys.readouterr().err
    assert continue_run(second).rows[0]["evaluate.perplexity"] == stored
    assert "packing: joined" in (second / "run/config.yaml").read_text()  # for any step that is still to be taken


def test_a_reference_cache_of_version_2(home, second):
    view, want = (lm := load(home / "saved")).route(mask=[(0, 1)]), EXPECTED["reference_cache"]
    for reference in (None, lm):
        found = moejax.compare(view, reference, TEXT, context=16, cache=second / "reference_cache")
        assert {name: getattr(found, name) for name in want} == pytest.approx(want, rel=1e-2)


def test_the_record_of_a_base(home, second):
    lm = load(home / "own_blocks")
    assert "with an adapter" in repr(moejax.load(home / "own_blocks", adapter=second / "adapter.gguf"))
    lm.replace({name: -values for name, values in lm.tensors("attn_q.w").items()}).save(home / "other")
    with pytest.raises(moejax.CheckpointError, match="made for another model"):
        moejax.load(home / "other", adapter=second / "adapter.gguf")


def test_a_folder_with_custom_modules():
    lm = moejax.load(V1.with_name("v2") / "custom_modules", backend="reference", swap={"^norm$": Gained})
    np.testing.assert_allclose(lm.logits([1, 2, 3]), 1.5 * load(V1 / "saved").logits([1, 2, 3]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen4exp", "gpt-oss", "deepseek2"])
def test_a_folder_of_version_3(family):
    want = json.loads((V1.with_name("v3") / "logits.json").read_text())[family]
    np.testing.assert_allclose(load(V1.with_name("v3") / family).logits(IDS)[-1, :16], want, atol=1e-4)


IN_JSON = b'"format_version": 1', b'"format_version": 9'
IN_GGUF = [b"moejax.format_version" + struct.pack("<II", 4, version) for version in (1, 9)]  # type 4 is uint32


@pytest.mark.parametrize(
    ("name", "change", "use"),
    [
        ("saved/moejax.json", IN_JSON, lambda home: load(home / "saved")),
        ("model.gguf", IN_GGUF, lambda home: load(home / "model.gguf")),
        ("mmproj-model.gguf", IN_GGUF, lambda home: load(home / "model.gguf").logits(WITH_AN_IMAGE)),
        ("types.json", IN_JSON, lambda home: follow_plan(home, home / "types.json")),
        ("types.json", IN_JSON, lambda home: follow_plan(home, json.loads((home / "types.json").read_text()))),
        ("run/0-finetune/checkpoints/training.json", IN_JSON, resume_training),
        ("run/run.json", IN_JSON, continue_run),
        ("run.yaml", (b"data: {", b"version: 9\nnew_key: 1\ndata: {"), continue_run),
        ("reference_cache/reference.json", IN_JSON, compare_with_cache),
    ],
)
def test_a_newer_version_is_refused(home, name, change, use):
    (home / name).write_bytes((home / name).read_bytes().replace(*change, 1))
    with pytest.raises(moejax.MoejaxError, match=r"version is 9, and this moejax reads up to \d; upgrade it"):
        use(home)

import csv
import json
import os
import shutil

import pytest

import moejax
from moejax import digests
from moejax.cli import main
from moejax.runs.folder import read_result
from moejax.runs.inputs import Input, identity_of
from moejax.runs.results import RunResults
from tests.support import jobs
from tests.support.models import LOPSIDED, write_gguf
from tests.support.tiny import TINY

pytestmark = pytest.mark.slow
CONFIG = """\
model: {source: model.gguf}
data: {text: text.txt}
steps:
  - stats: {data: text, context: 32}
  - prune: {fraction: 0.2}
  - quantize: {preset: Q8_0}
  - finetune: {data: text, steps: 2, sequence_length: 32, targets: [experts]}
  - route: {}
  - evaluate: {data: text, context: 32, compare: true}
  - save: {format: adapter}
sweep:
  steps.route.experts_per_token: [2, 3]
"""
TEXT = "Experts stay packed, whatever is done to the model. " * 2


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("run")
    write_gguf(home / "model.gguf", LOPSIDED | {"num_hidden_layers": 1})
    (home / "text.txt").write_text(TEXT)
    (home / "config.yaml").write_text(f"output: {home / 'out'}\n{CONFIG}")
    return home, moejax.run(home / "config.yaml")


def test_the_results_are_those_of_the_python_calls(finished):
    home, results = finished
    out, lm = home / "out", moejax.load(home / "model.gguf")
    lowest = moejax.expert_stats(lm, TEXT, context=32).lowest("reap", 0.2)
    kept = json.loads((out / "1-prune-point0/kept_experts.json").read_text())
    assert kept == {"0": [expert for expert in range(10) if (0, expert) not in lowest]}
    tuned = moejax.load(out / "2-quantize-point0/model.gguf", adapter=out / results.rows[1]["save.file"])
    want = [moejax.compare(tuned.route(count), lm, TEXT, context=32).kl for count in (2, 3)]
    assert list(results.to_pandas()["evaluate.kl"]) == pytest.approx(want)
    assert [float(row["evaluate.kl"]) for row in csv.DictReader((out / "results.csv").open())] == pytest.approx(want)
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row.get("step") for row in metrics if row["task"] == "3-finetune-point0"] == [1, 2, None]
    facts = json.loads((out / "run.json").read_text())
    assert facts["inputs"][str(home / "text.txt")]["bytes"] == len(TEXT)
    assert facts["environment"]["moejax"] == moejax.__version__
    assert json.loads((out / "5-evaluate-point1/result.json").read_text())["kernels"]["matmul"].startswith("cpu")
    assert {path.name for path in out.rglob("*.png")} == {"stats.png", "training.png", "evaluation.png", "results.png"}


def test_run_again_it_does_only_what_is_left(finished, capsys):
    home, results = finished
    shutil.rmtree(home / "out/5-evaluate-point1")
    written = {path: path.stat().st_mtime_ns for path in (home / "out").glob("*/**/*")}
    main(["run", str(home / "config.yaml"), "--dry-run"])
    assert "4-route-point1 (done), 5-evaluate-point1, 6-save" in capsys.readouterr().out
    main(["run", str(home / "out/config.yaml"), f"output={home / 'out'}", "--json"])
    assert json.loads(capsys.readouterr().out)["results"] == results.rows
    assert {path: path.stat().st_mtime_ns for path in written} == written


def test_damaged_statistics_are_named(finished, tmp_path):
    home, _ = finished
    out = shutil.copytree(home / "out", tmp_path / "out")
    shutil.rmtree(out / "6-save-point1")
    path = out / "0-stats-point0/stats.npz"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(moejax.MoejaxError, match=r"stats\.npz is damaged"):
        moejax.run(home / "config.yaml", [f"output={out}"])


def test_other_results_are_never_overwritten(finished):
    home, _ = finished
    with pytest.raises(moejax.MoejaxError, match=r"differs in steps\.1\.prune\.fraction"):
        moejax.run(home / "config.yaml", ["steps.prune.fraction=0.5"])
    with pytest.raises(moejax.MoejaxError, match="exists already"):
        moejax.run(home / "config.yaml", [f"output={home}"])
    (home / "text.txt").write_text(TEXT.upper())
    try:
        with pytest.raises(moejax.MoejaxError, match=r"text\.txt has changed"):
            moejax.run(home / "config.yaml")
    finally:
        (home / "text.txt").write_text(TEXT)


def test_a_saved_source_with_another_adapter_is_another_input(small, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"output: {tmp_path / 'out'}\nmodel: {{source: saved}}\nsteps: [route]")
    small.lora(seed=0).save(tmp_path / "saved")
    moejax.run(config)
    shutil.rmtree(tmp_path / "saved")
    small.lora(seed=1).save(tmp_path / "saved")
    with pytest.raises(moejax.MoejaxError, match="saved has changed"):
        moejax.run(config)


SCORING = "model: {source: m.gguf}\ndata: {t: t.txt}\nsteps:\n  - evaluate: {data: t, context: 32}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (home := tmp_path / "project").mkdir()
    moejax.init(TINY, tokenizer="bytes").save(home / "m.gguf")
    (home / "t.txt").write_text(TEXT)
    (home / "r.yaml").write_text(SCORING)
    monkeypatch.chdir(home)
    return home


def test_any_changed_byte_of_the_weights_is_noticed_whatever_the_files_times(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    monkeypatch.setattr(digests, "_LEAST_REMEMBERED", 0)
    moejax.run("r.yaml")
    assert len(list(project.glob("cache/moejax/digests/*"))) == 2
    before, data = (path := project / "m.gguf").stat(), bytearray(path.read_bytes())
    data[-50] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(moejax.MoejaxError, match=r"m\.gguf has changed"):
        moejax.run("r.yaml")


def test_a_run_goes_on_after_its_project_has_moved(project, tmp_path, monkeypatch, capsys):
    first, _ = moejax.run("r.yaml"), moejax.run("r.yaml", ["output=out"])
    monkeypatch.chdir(moved := project.rename(tmp_path / "moved"))
    capsys.readouterr()
    again = moejax.run("r.yaml")
    assert (again.folder, again.rows) == (first.folder, first.rows)
    assert moejax.run("r.yaml", ["output=out"]).rows == first.rows
    assert "evaluate" not in capsys.readouterr().err
    moejax.init(TINY, seed=1, tokenizer="bytes").save(moved / "other.gguf")
    assert moejax.run("r.yaml", ["model.source=other.gguf"]).folder != first.folder
    with pytest.raises(moejax.MoejaxError, match=r"other\.gguf is not what .*m\.gguf was"):
        moejax.run("r.yaml", ["model.source=other.gguf", "output=out"])


@pytest.mark.parametrize(
    "line",
    [
        "dataset_kwargs: {data_files: {test: [own/*.py]}}",
        "dataset_path: own",
        "process_docs: !function own/utils.process",
        "include: other.yaml",
    ],
)
def test_the_files_that_a_task_names_are_inputs_too(tmp_path, line):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/utils.py").write_text("1")
    (tmp_path / "other.yaml").write_text("include: own/../task.yaml\ndataset_path: own")
    (tmp_path / "task.yaml").write_text(line)
    before = identity_of(task := Input("task", str(tmp_path / "task.yaml")))
    (tmp_path / "own/utils.py").write_text("2")
    assert identity_of(task) != before


@pytest.mark.parametrize("override", ["output=az://bucket/run", "data.t=https://example.org/t.txt"])
def test_an_address_that_is_no_buckets_is_refused(project, override):
    with pytest.raises(moejax.MoejaxError, match=":// address"):
        moejax.run("r.yaml", [override])


@pytest.mark.slow
def test_the_result_of_a_very_long_training_is_read_again(tmp_path):
    (tmp_path / "result.json").write_text('{"history": [1]}' + " " * 140_000_000)  # as long as 280,000 steps make it
    assert read_result(tmp_path) == {"history": [1]}


def test_seeds_are_averaged_even_if_one_has_diverged(tmp_path):
    rows = [{"seed": seed, "evaluate.perplexity": value} for seed, value in enumerate([2.0, float("inf")])]
    results = RunResults(tmp_path, ["seed"], rows)
    assert results.over_seeds().rows == [{"seeds": 2, "evaluate.perplexity": float("inf")}]
    assert "inf" in str(results)


def test_text_in_the_table_stays_text(tmp_path):
    table = RunResults(tmp_path, [], [{"generate.text": "=1+1", "evaluate.kl": -1.0}])._to_csv()
    assert table.splitlines()[1] == "'=1+1,-1.0"


@pytest.mark.exhaustive
def test_two_processes_give_the_same_results(finished, tmp_path):
    home, results = finished
    command = ["-m", "moejax", "run", home / "config.yaml", f"output={tmp_path}", "sweep=", "--json"]
    (first, _), second = jobs.run(command, command)
    assert second == ["", ""]
    (row,) = json.loads(first)["results"]
    for name in ("stats.entropy", "finetune.last_loss", "evaluate.kl"):
        assert row[name] == pytest.approx(results.rows[1][name], rel=0.03)

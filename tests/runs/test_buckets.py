"""Data, checkpoints and run folders in buckets. Each scenario runs apart, beside an emulator."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

import moejax
from moejax.data.corpus import files_in, identity_of_files
from moejax.paths import any_path, file_system, refreshed
from tests.support import jobs
from tests.support.buckets import run_with_buckets
from tests.support.tiny import TEXT, TINY

SETTINGS = {"steps": 5, "sequence_length": 32, "learning_rate": 0.01, "validation": TEXT, "checkpoint_every": 2}
CONFIG = """
model: {source: model.gguf}
data: {web: "BUCKET/web/*.jsonl", test: "BUCKET/web/0.jsonl"}
output: BUCKET/run
steps:
  - imatrix: {data: test, context: 32, chunks: 2}
  - quantize: {preset: Q8_0}
  - finetune: {data: web, steps: 4, sequence_length: 32, tracker: tensorboard, profile: [2, 2]}
  - evaluate: {data: test, context: 32, chunks: 2}
  - save: {format: peft}
"""


def prepared(bucket):
    (lm := moejax.init(TINY, tokenizer="bytes")).save("model.gguf")
    Path("run.yaml").write_text(CONFIG.replace("BUCKET", bucket))
    Path("web").mkdir()
    for number in range(2):
        lines = "".join(json.dumps({"text": f"Record {number}.{n}"}) + "\n" for n in range(50))
        for folder in (Path("web"), any_path(f"{bucket}/web")):
            (folder / f"{number}.jsonl").write_text(lines)
    return lm


def names_in(address):
    root = refreshed(any_path(address))
    return {name.partition(root.name + "/")[2] for name in file_system(root).find(address)}


def training(bucket):
    lm, options = prepared(bucket), SETTINGS | {"checkpoint_dir": f"{bucket}/checkpoints"}
    want, seen = moejax.finetune(lm, Path("web"), **SETTINGS).history, []

    def terminate(row):
        if row["step"] == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(type(file_system(bucket)), "_cp_file", side_effect=AssertionError("a rename")):
        with pytest.raises(SystemExit):
            moejax.finetune(lm, f"{bucket}/web", callback=terminate, **options)
        any_path(f"{bucket}/checkpoints/step_4/state/process_0/manifest.ocdbt").write_text("Left by a killed save.")
        got = moejax.finetune(lm, Path(f"{bucket}/web"), callback=seen.append, **options).history
    assert [row["step"] for row in seen] == [4, 5]
    assert (got.losses, got.validation) == (want.losses, want.validation)
    found = {name.partition("/")[0] for name in names_in(f"{bucket}/checkpoints")}
    assert found == {".partial-writer", "best.gguf", "step_5", "training.json"}
    assert sorted(os.listdir()) == ["cache", "model.gguf", "run.yaml", "web"]

    with mock.patch("moejax.data.corpus._FEW_BYTES", 0), mock.patch("moejax.data.corpus._SAMPLED_BYTES", 1):
        before, shard = identity_of_files(files_in([f"{bucket}/web"])), any_path(f"{bucket}/web/1.jsonl")
        shard.write_text(shard.read_text().replace("Record", "record"))
        assert identity_of_files(files_in([f"{bucket}/web"])) != before

    def start_another(row):
        if row["step"] == 1:
            moejax.finetune(lm, TEXT, **options)

    options["checkpoint_dir"] = f"{bucket}/contested"
    with pytest.raises(moejax.CheckpointError, match="another training has started"):
        moejax.finetune(lm, TEXT, callback=start_another, **options)
    assert len(moejax.finetune(lm, TEXT, **options).history.rows) == 5

    with pytest.raises(moejax.MoejaxError, match=f"{bucket}/absent.txt"):
        moejax.finetune(lm, f"{bucket}/absent.txt")
    with pytest.raises(moejax.CheckpointError, match=f"{bucket}-absent/run"):
        moejax.finetune(lm, TEXT, checkpoint_dir=f"{bucket}-absent/run", callback=lambda row: pytest.fail("it trained"))


def a_run(bucket):
    prepared(bucket)
    want = moejax.run("run.yaml", ["output=local", "data.web=web", "data.test=web/0.jsonl"]).rows
    with mock.patch("moejax.runs.steps.compare", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        moejax.run("run.yaml")
    assert moejax.run("run.yaml").rows == moejax.run("run.yaml").rows == want

    def kinds(names):
        """Less what is named by chance or by the clock."""
        return {"/".join(name.split("/")[:2]) for name in names if "tensorboard/" not in name}

    local = [str(path.relative_to("local")) for path in Path("local").rglob("*") if path.is_file()]
    assert kinds(found := names_in(f"{bucket}/run")) == kinds(local)
    assert all(any(part in name for name in found) for part in ("tensorboard/events", "profile/plugins"))
    assert len(any_path(f"{bucket}/run/metrics.jsonl").read_text().splitlines()) == 4 + 5
    assert not list(Path("cache/moejax/buckets").iterdir())


def a_job(bucket):
    prepared(bucket)
    want = moejax.run("run.yaml", ["output=local", "data.web=web", "data.test=web/0.jsonl"]).rows[0]
    command = ["-m", "moejax", "run", "run.yaml", "mesh={expert: 2}", "--json"]
    (got,) = json.loads(jobs.run(command, command)[0][0])["results"]
    assert got["evaluate.perplexity"] == pytest.approx(want["evaluate.perplexity"], rel=1e-3)
    assert moejax.run("run.yaml").rows == [got]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [training, a_run, pytest.param(a_job, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("scheme", [pytest.param("s3", marks=pytest.mark.exhaustive), "gs"])
def test_a_bucket_gives_what_a_disk_does(tmp_path, scenario, scheme):
    run_with_buckets(scenario, tmp_path, scheme)

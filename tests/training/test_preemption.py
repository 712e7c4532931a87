"""Checkpoints that are written while a training goes on, and trainings that are told to end."""

import json
import multiprocessing
import os
import shutil
import signal
import threading
import time

import numpy as np
import optax
import pytest

import moejax
from moejax.training import checkpoints, resuming, stored_history
from tests.support import jobs
from tests.support.tiny import TEXT, TINY

pytestmark = pytest.mark.slow
SETTINGS = {"steps": 6, "sequence_length": 32, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def lm():
    return moejax.init(TINY, tokenizer="bytes")


@pytest.fixture(scope="module")
def want(lm):
    return moejax.finetune(lm, TEXT, validation="Held out.", validate_every=3, **SETTINGS).history


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def terminating_at(step):
    return lambda row: row["step"] == step and os.kill(os.getpid(), signal.SIGTERM)


def steps_taken(lm, want, **options):
    seen = []
    history = moejax.finetune(lm, TEXT, callback=seen.append, **SETTINGS | options).history
    assert history.losses == want.losses
    np.testing.assert_array_equal(history.loads, want.loads)
    return [row["step"] for row in seen]


@pytest.mark.parametrize("folder", ["run", None])
def test_sigterm_costs_no_step_even_with_no_folder_named(lm, want, tmp_path, folder):
    with pytest.raises(SystemExit) as ending:
        moejax.finetune(lm, TEXT, checkpoint_dir=folder, callback=terminating_at(4), **SETTINGS)
    assert ending.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert steps_taken(lm, want, checkpoint_dir=folder) == [5, 6]
    assert not list(tmp_path.glob("runs/checkpoints/*"))


def test_a_validation_does_not_hold_up_the_end_and_is_made_up_for(lm, want, monkeypatch):
    options, step = (
        {"validation": "Held out.", "validate_every": 3, "checkpoint_dir": "run"},
        moejax.training.data.Dataset.step,
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(
            "moejax.training.data.Dataset.step", lambda *given: terminating_at(3)({"step": given[1]}) or step(*given)
        )
        moejax.finetune(lm, TEXT, **options, **SETTINGS)
    with open("run/step_3/history.json") as file:
        assert [row["step"] for row in json.load(file)["validation"]] == [0]
    assert moejax.finetune(lm, TEXT, **options, **SETTINGS).history.validation == want.validation


def test_a_program_keeps_its_own_handler(lm):
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
    try:
        tuned = moejax.finetune(lm, TEXT, callback=terminating_at(2), **SETTINGS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert (len(caught), len(tuned.history.rows)) == (1, 6)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_still_be_terminated(lm):
    def end_a_child(row):
        forking = multiprocessing.get_context("fork")
        has_started = forking.Event()
        (child := forking.Process(target=lambda: has_started.set() or time.sleep(20))).start()
        has_started.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    assert len(moejax.finetune(lm, TEXT, callback=end_a_child, **SETTINGS | {"steps": 1}).history.rows) == 1


def test_sigterm_during_the_last_validation_loses_nothing(lm, want, monkeypatch):
    def stop_and_be_terminated(row):
        row.stop()
        monkeypatch.setattr("moejax.training.trainer.Trainer.validate", lambda _: os.kill(os.getpid(), signal.SIGTERM))

    with pytest.raises(SystemExit):
        moejax.finetune(lm, TEXT, callback=stop_and_be_terminated, **SETTINGS)
    monkeypatch.setattr("moejax.training.trainer.Trainer.validate", lambda _: None)
    assert steps_taken(lm, want) == [2, 3, 4, 5, 6]


def test_a_long_training_keeps_checkpoints_that_only_the_same_work_goes_on_from(lm, want, tmp_path, monkeypatch):
    def interrupt(row):
        if row["step"] == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN_UNNAMED", 0)
    with pytest.raises(KeyboardInterrupt):
        moejax.finetune(lm, TEXT, callback=interrupt, **SETTINGS)
    (folder,) = tmp_path.glob("runs/checkpoints/*")
    for other, options in [
        (moejax.init(TINY, 1, tokenizer="bytes"), {}),
        (lm, {"seed": 1}),
        (lm, {"checkpoint_dir": False}),
    ]:
        moejax.finetune(other, TEXT, callback=(seen := []).append, **SETTINGS | options)
        assert len(seen) == 6
    assert steps_taken(lm, want) == [4, 5, 6]
    assert not folder.exists()


def test_trouble_with_a_folder_that_nobody_named_ends_no_training(lm, want, tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN_UNNAMED", 0)
    (tmp_path / "runs").write_text("A file is in the way.")
    with pytest.warns(UserWarning, match="keeps no checkpoints, since cannot write"):
        assert len(steps_taken(lm, want)) == 6


def test_a_host_with_no_room_for_a_checkpoint_that_nobody_asked_for_ends_no_training(lm, want, monkeypatch):
    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN_UNNAMED", 0)
    monkeypatch.setattr(resuming, "free_host_bytes", lambda: 1000)
    with pytest.warns(UserWarning, match="keeps no checkpoints, since one takes .* of the host's memory"):
        assert len(steps_taken(lm, want)) == 6


def test_steps_go_on_during_a_save_which_still_holds_its_own_step(lm, want, tmp_path, monkeypatch):
    write, may_write = checkpoints.write_own_shards, threading.Event()

    def after_step(row):
        if row["step"] == 5:
            assert not list(tmp_path.glob("run/step_*"))
            may_write.set()

    monkeypatch.setattr(checkpoints, "write_own_shards", lambda *given: may_write.wait(60) and write(*given))
    monkeypatch.setattr(stored_history, "_STEPS_TOGETHER", 2)
    options = {"checkpoint_dir": "run", "checkpoint_every": 3, "keep_every": 3}
    moejax.finetune(lm, TEXT, callback=after_step, **options, **SETTINGS)
    assert sorted(os.listdir("run")) == ["history", "step_3", "step_6", "training.json"]
    assert sorted(os.listdir("run/history")) == ["0", "2"]
    assert steps_taken(lm, want, **options) == []
    shutil.rmtree("run/step_6")
    assert steps_taken(lm, want, checkpoint_dir="run") == [4, 5, 6]
    assert os.path.exists("run/step_3")  # though this call did not ask to keep it


def test_a_save_that_fails_is_reported_and_leaves_the_one_before(lm, want, monkeypatch):
    write = stored_history.write_json

    def until_the_disk_is_full(path, values):
        if path.parent.name == "step_4":
            raise OSError(28, "No space left on device")
        write(path, values)

    options = {"checkpoint_dir": "run", "checkpoint_every": 2}
    with monkeypatch.context() as patch, pytest.raises(moejax.CheckpointError, match="No space left"):  # noqa: PT012
        patch.setattr(stored_history, "write_json", until_the_disk_is_full)
        moejax.finetune(lm, TEXT, **options, **SETTINGS)
    assert steps_taken(lm, want, **options) == [3, 4, 5, 6]


def test_a_changed_byte_is_noticed(lm, tmp_path):
    moejax.finetune(lm, TEXT, checkpoint_dir="run", **SETTINGS)
    path = max(tmp_path.glob("run/step_6/state/process_0/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(moejax.CheckpointError, match="step_6 is damaged"):
        moejax.finetune(lm, TEXT, checkpoint_dir="run", **SETTINGS)


@pytest.mark.exhaustive
def test_placed_experts_and_an_optimizers_random_key_resume_on_another_mesh(lm):
    lm.save("model")
    optimizer = optax.chain(optax.add_noise(0.0, 0.5, key=0), optax.sgd(0.1, momentum=0.9))
    settings = {"sequence_length": 32, "lora_rank": 0, "optimizer": optimizer, "checkpoint_dir": "run"}
    want = moejax.finetune(lm, TEXT, steps=3, batch_size=2, **settings | {"checkpoint_dir": None}).history.losses
    meshes = [{"data": 2, "expert": 2}, {"data": 2, "expert": 3}, {"data": 4, "expert": 2}]
    for steps, mesh in enumerate(meshes, 1):
        placed = moejax.load("model", mesh=mesh, placement=[1, 0, 0, 1, 0, 1, 1, 0] if mesh["expert"] == 2 else None)
        got = moejax.finetune(placed, TEXT, steps=steps, **settings).history.losses
    assert got == pytest.approx(want, rel=1e-5)


_CONFIG = """
model: {source: model.gguf}
data: {web: "web/*.jsonl", code: code}
steps:
  - finetune:
      {data: {web: 3, code: 1}, steps: 12, lora_rank: 0, learning_rate: 3e-3, sequence_length: 64, checkpoint_every: 3}
"""
# The command, with a fault: `process:step:what`.
_WITH_A_FAULT = """
import os, signal, sys, time
from moejax.cli import main
from moejax.data import corpus
from moejax.training import checkpoints, streaming, trainer

corpus._PART_BYTES, streaming._LEAST_WINDOW_TOKENS, streaming._LEAST_WINDOW_ROWS = {".jsonl": 1000}, 600, 1
process, step, what = sys.argv[1].split(":")
write, take_step, items = checkpoints.write_own_shards, trainer.Trainer.take_step, streaming.items_of_file

def faulty_write(folder, arrays):
    if folder.parent.name == f"step_{step}" and what != "term":
        time.sleep(1 if what == "kill" else int(what))
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    write(folder, arrays)

def faulty_step(self):
    if len(self.history.rows) + 1 == int(step) and what == "term":
        os.kill(os.getpid(), signal.SIGTERM)
    return take_step(self)

def noted_items(path, share):
    print(path, share.number, file=open(f"read-{os.environ['JAX_PROCESS_ID']}", "a"))
    return items(path, share)

streaming.items_of_file = noted_items
if os.environ["JAX_PROCESS_ID"] == process:
    checkpoints.write_own_shards, trainer.Trainer.take_step = faulty_write, faulty_step
main(["run", "run.yaml", *sys.argv[2:]])
"""


@pytest.fixture
def project(lm, tmp_path):
    lm.save("model.gguf")
    (tmp_path / "run.yaml").write_text(_CONFIG)
    for name in ("web/0", "web/1", "code/0"):
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps({"text": f"{name} {n}" + "." * (n % 19)}) + "\n" for n in range(900)))
    return tmp_path


def statuses(processes, output, fault="0:0:term", *more, devices=1):
    with jobs.started(
        *[["-c", _WITH_A_FAULT, fault, f"output={output}", *more]] * processes, devices=devices
    ) as started:
        if fault.endswith("kill"):  # as a scheduler does, once one has gone
            while all(process.poll() is None for process in started):
                time.sleep(0.05)
            return None
        endings = list(map(jobs.ending, started))
    return {status if status in (0, 143) else errors for status, _, errors in endings}


def saved_steps(folder):
    return [int(path.parent.name[5:]) for path in folder.glob("*/checkpoints/step_*/history.json")]


def rows_of(folder):
    history = json.loads((folder / "0-finetune/result.json").read_text())["history"]
    return [row["loss"] for row in history], [row["tokens"] for row in history]


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, pytest.param(2, id="the same mesh")])
def test_a_job_of_four_is_terminated_then_killed_in_a_save_and_goes_on_with_two(project, devices):
    mesh = "mesh={data: 2, expert: 2}"
    assert statuses(4, "whole", "0:0:term", mesh) == {0}
    shares = [set((project / f"read-{process}").read_text().splitlines()) for process in range(4)]
    assert all(shares)
    assert sum(map(len, shares)) == len(set().union(*shares))
    losses, tokens = rows_of(project / "whole")

    assert statuses(4, "out", "2:4:term", mesh) == {143}
    assert saved_steps(project / "out") == [4]
    statuses(4, "out", "1:9:kill", mesh)
    assert saved_steps(project / "out") == [6]
    assert (project / "out/0-finetune/checkpoints/step_9").exists()
    assert statuses(2, "out", devices=devices) == {0}  # on the automatic mesh
    got_losses, got_tokens = rows_of(project / "out")
    assert (got_losses[:6], got_tokens) == (losses[:6], tokens)  # two steps of those followed a restore
    print(np.abs(np.array(got_losses) / losses - 1).max())
    assert got_losses == (losses if devices == 2 else pytest.approx(losses, rel=1e-5))


@pytest.mark.exhaustive
def test_a_save_that_outlasts_the_timeout_ends_nothing(project):
    assert statuses(2, "out", "1:6:40", "--timeout", "25") == {0}
    assert saved_steps(project / "out") == [12]


_IN_PYTHON = """
import os, signal, sys, moejax
from moejax.parallel.cluster import Job, find_job
from moejax.parallel.job import start_job
from moejax.training import resuming

start_job(job := find_job(Job(), os.environ), 120)
resuming._SECONDS_TO_APPEAR = 1
lm = moejax.load("model.gguf", mesh={"data": 2})
if sys.argv[1] == "apart":
    os.chdir(["web", "code"][job.process_id])

def after_step(row):
    print(row["step"], end=" ", file=sys.stderr)
    if row["step"] == 2 and job.process_id:
        os.kill(os.getpid(), signal.SIGTERM)

moejax.finetune(lm, "Some text.", steps=3, callback=after_step)
"""


@pytest.mark.exhaustive
def test_a_job_in_python_that_names_no_folder(project):
    def endings(place):
        with jobs.started(*[["-c", _IN_PYTHON, place]] * 2) as started:
            return [(status, errors) for status, _, errors in map(jobs.ending, started)]

    for status, errors in endings("apart"):
        assert status == 143
        assert "is not the folder that process 0 sees" in errors
    assert [status for status, _ in endings("together")] == [143, 143]
    for status, errors in endings("together"):
        assert (status, errors.partition("\n")[2]) == (0, "3 ")

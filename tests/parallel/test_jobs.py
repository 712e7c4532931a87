"""Several processes as one job."""

import json
import signal
import socket
import time

import jax
import pytest

import moejax
from moejax.cli import main
from moejax.parallel.cluster import Job, find_job
from tests.support import jobs
from tests.support.models import write_gguf
from tests.support.weights import nmse

slow = pytest.mark.slow
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_JOB_ID": "123456"}
SLICES = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1", "MEGASCALE_COORDINATOR_ADDRESS": "a-0:8080"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


@pytest.mark.parametrize(
    ("flags", "variables", "want"),
    [
        (Job(), {}, None),
        (Job(), {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
        (Job(), {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}, None),
        (Job(processes=1), SLURM, None),
        (Job("head", 2, 0), {}, ("head:8476", 2, 0)),
        (Job(), SLURM | {"SLURM_STEP_NODELIST": "gpu[007-009,012],other"}, ("gpu007:23456", 4, 3)),
        (Job(), SLURM | {"SLURM_STEP_NODELIST": "rack[1,3]-n[02-04]"}, ("rack1-n02:23456", 4, 3)),
        (Job("[::1]:99"), MPI, ("[::1]:99", 2, 1)),
        (Job(), MPI | {"JAX_COORDINATOR_ADDRESS": "head:5"}, ("head:5", 2, 1)),
        (Job(), {"TPU_WORKER_HOSTNAMES": "w-0.pod,w-1.pod", "TPU_WORKER_ID": "1"}, ("w-0.pod:8476", 2, 1)),
        (Job(), SLICES | {"TPU_WORKER_HOSTNAMES": "b-0,b-1", "TPU_WORKER_ID": "1"}, ("a-0:8476", 4, 3)),
        (Job(), SLICES | {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}, ("a-0:8476", 2, 1)),
    ],
)
def test_a_job_is_found_from_flags_and_variables(flags, variables, want):
    assert find_job(flags, variables) == want


@pytest.mark.parametrize(
    ("flags", "variables", "complaint"),
    [
        (Job(), MPI, "also needs --coordinator"),
        (Job(), SLICES, "--processes and --process-id"),
        (Job("head"), {}, "--processes and --process-id"),
        (Job("head", 2, 2), {}, "process id must be a whole number from 0 to 1"),
        (Job("head:70000", 2, 0), {}, "HOST or HOST:PORT"),
        (Job(), {"JAX_NUM_PROCESSES": "two"}, "JAX_NUM_PROCESSES"),
    ],
)
def test_half_a_job_is_refused(flags, variables, complaint):
    with pytest.raises(moejax.MoejaxError, match=complaint):
        find_job(flags, variables)


def test_jax_is_never_left_to_look_for_a_cluster(packed_file, monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *job, **settings: calls.append((job, settings)))
    main(["inspect", str(packed_file)])
    assert not calls
    monkeypatch.setattr("os.dup2", lambda *_: None)
    main(["inspect", str(packed_file), "--coordinator", "127.0.0.1:9", "--processes", "2", "--process-id", "1"])
    ((job, settings),) = calls
    assert (job, settings["cluster_detection_method"]) == (("127.0.0.1:9", 2, 1), "deactivate")


@slow
def test_process_0_alone_reads_and_prints(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")  # a random packed head repeats rows, which then tie
    command = ["-m", "moejax", "chat", path, "--max-tokens", 6, "--temperature", 0]
    (out, errors), other = jobs.run(command, command, devices=2, text="é?\n")
    want = moejax.load(path).generate([{"role": "user", "content": "é?"}], max_tokens=6, temperature=0)
    assert out == want.text + "\n"
    assert errors.startswith("[prefill")
    assert other == ["", ""]


@slow
@pytest.mark.parametrize(
    "arguments",
    [
        "bench {} --runs 1 --new-tokens 2 --prompt-tokens 40 --mesh expert=2",
        pytest.param("check --types Q4_K --backend cpu", marks=pytest.mark.exhaustive),
    ],
)
def test_the_other_commands_run_in_a_job(packed_file, arguments):
    command = ["-m", "moejax", *(word.format(packed_file) for word in arguments.split()), "--json"]
    (out, _), other = jobs.run(command, command)
    assert "cpu (" in json.dumps(json.loads(out))
    assert other == ["", ""]


_SUM = """
import os, sys
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
from moejax.parallel.job import start_job
from moejax.parallel.cluster import Job, find_job
from moejax.parallel.mesh import make_mesh

job = find_job(Job(), os.environ)
if sys.argv[1] == "command":
    start_job(job, 120)
    mesh = jax.sharding.Mesh(jax.devices(), "expert")
else:
    jax.distributed.initialize(*job, cluster_detection_method="deactivate", coordinator_bind_address=job.coordinator)
    mesh = make_mesh({"expert": 2}, jax.devices())
x = jax.make_array_from_callback((4,), NamedSharding(mesh, P("expert")), np.arange(4).__getitem__)
program = jax.jit(lambda x: x.sum()).lower(x).compile()
print(program(x), program.runtime_executable().fingerprint, file=sys.stderr)
"""


@slow
@pytest.mark.parametrize("started_by", ["command", "user"])
def test_hosts_with_scripts_in_different_places_compile_the_same_program(tmp_path, monkeypatch, started_by):
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")  # or one might load the other's
    scripts = [tmp_path / name for name in ("a.py", "b.py")]
    for script in scripts:
        script.write_text(_SUM)
    (_, first), (_, second) = jobs.run(*([script, started_by] for script in scripts))
    assert first.startswith("6 ")
    assert first == second


_SAVE_AND_RESTORE = """
import json, os, sys, time
import jax, moejax
from moejax.parallel.job import start_job
from moejax.parallel.cluster import Job, find_job

start_job(find_job(Job(), os.environ), 120)
source, folder, batches = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
moejax.load(source, mesh={"expert": 4}, placement=[3, 0, 3, 1, 0, 3, 1, 0, 1, 2]).save(folder)
time.sleep(35 * jax.process_index())  # longer than Gloo would wait to connect
lm = moejax.load(folder, mesh={"data": 2, "expert": 2}, backend="reference")
logits = [lm.logits(batch).tolist() for batch in batches]
print(json.dumps([logits, lm.generate([1], max_tokens=8, temperature=5).token_ids]), file=open(sys.argv[4], "w"))
"""


@pytest.mark.exhaustive
def test_saving_and_a_late_restore_and_uneven_batches(rng, packed_file, exact_lm, tmp_path):
    batches = [rng.integers(0, 300, shape).tolist() for shape in [(3, 5), (1, 37), (2, 1)]]
    reports = [tmp_path / name for name in "ab"]
    command = "-c", _SAVE_AND_RESTORE, packed_file, tmp_path / "saved", json.dumps(batches)
    jobs.run(*([*command, report] for report in reports), devices=2)
    first, second = (json.loads(report.read_text()) for report in reports)
    assert first == second  # sampled with no seed, too
    assert max(nmse(got, exact_lm.logits(batch)) for got, batch in zip(first[0], batches, strict=True)) < 1e-9


@slow
@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_when_one_is_killed_the_other_says_so(packed_file, victim):
    command = ["-m", "moejax", "chat", packed_file, "--max-tokens", 2, "--timeout", 30, *jobs.SHARING_EXPERTS]
    with jobs.started(command, command) as processes:
        print("hello", file=processes[0].stdin, flush=True)
        assert processes[0].stderr.readline().startswith("[prefill")
        processes[victim].kill()
        status, _, errors = jobs.ending(processes[1 - victim], "again\n" * victim)
    assert status
    assert "another process has stopped" in errors
    assert "Traceback" not in errors


@pytest.mark.exhaustive
def test_a_chat_waits_for_a_person_but_not_for_a_frozen_process(packed_file):
    command = ["-m", "moejax", "chat", packed_file, "--max-tokens", 2, "--timeout", 20, *jobs.SHARING_EXPERTS]
    with jobs.started(command, command) as processes:
        for pause in (0, 22):
            time.sleep(pause)
            print("hello", file=processes[0].stdin, flush=True)
            assert processes[0].stderr.readline().startswith("[prefill")
        processes[0].send_signal(signal.SIGSTOP)
        status, _, errors = jobs.ending(processes[1])
    assert status
    assert "another process has stopped" in errors or "detected fatal errors" in errors  # if JAX notices first


_ONE_IS_STUCK = """
import os, sys, time
import jax, moejax
from moejax.parallel.cluster import Job, find_job

job = find_job(Job(), os.environ)
jax.distributed.initialize(*job, cluster_detection_method="deactivate", coordinator_bind_address=job.coordinator)
lm = moejax.load(sys.argv[1], mesh={"expert": 2})
lm.logits([1, 2])
if job.process_id:
    time.sleep(3600)  # its heart goes on beating
lm.logits([1, 2]) if sys.argv[2] == "step" else lm.save(sys.argv[3])
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["step", "save"])
def test_a_process_that_is_alive_but_stuck_is_not_waited_for(packed_file, tmp_path, monkeypatch, where):
    monkeypatch.setenv("MOEJAX_TIMEOUT", "15")
    command = ["-c", _ONE_IS_STUCK, packed_file, where, tmp_path / "saved"]
    with jobs.started(command, command) as processes:
        status, _, errors = jobs.ending(processes[0])
    assert status == 1
    assert "in process 0 of 2: another process has stopped or is stuck: nothing has finished for 15 seconds" in errors


@slow
def test_a_mistake_on_one_host_ends_both(packed_file):
    commands = [
        ["-m", "moejax", "generate", path, "--prompt", "hi", "--timeout", 30, *jobs.SHARING_EXPERTS]
        for path in (packed_file, "absent.gguf")
    ]
    with jobs.started(*commands) as processes:
        first, second = map(jobs.ending, processes)
    assert all([first[0], second[0]])
    assert "another process has stopped" in first[2]
    assert "in process 1 of 2: 'absent.gguf' is not a file" in second[2]


@slow
def test_a_port_in_use_gets_a_message(packed_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["-m", "moejax", "inspect", packed_file, "--coordinator", f"127.0.0.1:{taken.getsockname()[1]}"]
        with jobs.started(command, ["-c", ""]) as processes:
            status, _, errors = jobs.ending(processes[0])
    assert status
    assert "cannot listen on port" in errors
    assert "Traceback" not in errors


@slow
def test_waiting_alone_ends_with_a_message(packed_file):
    with jobs.started(["-m", "moejax", "inspect", packed_file, "--timeout", 3], ["-c", ""]) as processes:
        status, _, errors = jobs.ending(processes[0])
    assert status
    assert "DEADLINE_EXCEEDED" in errors


_HYBRID_BATCH = """
import sys, moejax
lm = moejax.load(sys.argv[1], backend="reference", mesh={"data": 2, "expert": 2})
print(len(lm.generate_batch([[1], [2]], max_tokens=2)))
"""


@slow
def test_a_hybrid_does_not_hang_on_a_mesh_of_every_device(tmp_path):
    """XLA has only a thread for each device here, and in the other tests some to spare."""
    config = moejax.ModelConfig(
        family="qwen35moe", vocabulary_size=16, hidden_size=64, layer_count=1, head_count=4, key_head_count=2,
        head_size=32, max_positions=256, expert_count=8, experts_per_token=2, expert_width=32, shared_width=32,
        delta=moejax.DeltaNet(layers=(0,), key_head_count=2, value_head_count=4, key_size=32, value_size=32),
    )  # fmt: skip
    moejax.init(config).save(tmp_path / "model")
    assert jobs.run(["-c", _HYBRID_BATCH, tmp_path / "model"], devices=4)[0][0] == "2\n"

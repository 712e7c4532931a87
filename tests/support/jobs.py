"""Real processes that meet on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

_DEADLINE = 240
# Two devices cannot split the small models' attention, so on the automatic mesh each would hold all of one.
SHARING_EXPERTS = ("--mesh", "expert=2")
# Runs the command, and then adds the process's peak memory in KiB to a file. Its parent's would count in `ru_maxrss`.
_MEASURED = """
import re, sys
from moejax.cli import main
main(sys.argv[2:])
open(sys.argv[1], "w").write(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@contextmanager
def started(*commands, devices=1):
    """A process for each command, which is a list of Python's arguments. None outlives the block."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(len(commands))}
    job |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "MOEJAX_THREADS": "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=os.environ | job | {"JAX_PROCESS_ID": str(index)},
            text=True,
            **pipes,
        )
        for index, command in enumerate(commands)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


def ending(process, text=None):
    """Its status, output and errors."""
    printed = process.communicate(text, timeout=_DEADLINE)
    return process.returncode, *printed


def run(*commands, devices=1, text=None):
    """What each printed, once all have succeeded. Process 0 is given `text` to read."""
    with started(*commands, devices=devices) as processes:
        endings = [ending(process, None if index else text) for index, process in enumerate(processes)]
    assert not any(status for status, *_ in endings), endings
    return [printed for _, *printed in endings]


def run_measured(folder, processes, *arguments):
    """Process 0's output, and each one's peak memory in bytes."""
    reports = [folder / f"peak-{index}" for index in range(processes)]
    printed = run(*(["-c", _MEASURED, report, *arguments] for report in reports))
    return printed[0][0], [1024 * int(report.read_text()) for report in reports]

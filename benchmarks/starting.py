"""Seconds from starting Python to the first token after a prompt of 20, in alternation.

    python -m benchmarks.starting MODEL ... --llama-cpp PYTHON

Each model is started once before it is timed. llama.cpp, from PYTHON's llama-cpp-python, takes only the GGUF files.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import cyclopts

from moejax.kernels.native.library import thread_count

_MOEJAX = "import moejax; moejax.load({path!r}).generate(list(range(5, 25)), max_tokens=1)"
_LLAMA_CPP = (
    "import llama_cpp; "
    "model = llama_cpp.Llama({path!r}, n_threads={threads}, n_threads_batch={threads}, verbose=False); "
    "model.eval(list(range(5, 25))); model.sample()"
)
# In a virtual machine, memory that was freed a moment ago is far quicker to get, which would favour whoever came next.
_SECONDS_BETWEEN = 5


def _seconds(python: str | Path, program: str, model: Path) -> float:
    time.sleep(_SECONDS_BETWEEN)
    command = [python, "-c", program.format(path=str(model), threads=thread_count()) + "; print(flush=True)"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            raise SystemExit(f"{model} gave no token")
        return time.perf_counter() - start


def main(*models: Path, llama_cpp: Path | None = None, rounds: int = 5) -> None:
    arms = {("moejax", model): (sys.executable, _MOEJAX, model) for model in models}
    if llama_cpp:
        arms |= {("llama.cpp", model): (llama_cpp, _LLAMA_CPP, model) for model in models if model.suffix == ".gguf"}
    _, *runs = ({name: _seconds(*arm) for name, arm in arms.items()} for _ in range(1 + rounds))
    for program, model in arms:
        times = [run[program, model] for run in runs]
        print(f"| {program} | {model.name} | {median(times):.1f} ({min(times):.1f}-{max(times):.1f}) |")


if __name__ == "__main__":
    cyclopts.run(main)

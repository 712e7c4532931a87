"""What training and statistics cost on Granite.

python -m benchmarks.research_speed lora Q4_K_M.gguf      beside PEFT: install it in MOEJAX_TRANSFORMERS_PYTHON
python -m benchmarks.research_speed stats Q4_K_M.gguf     beside plain scoring
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import cyclopts

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.runs.inputs import data_named

app = cyclopts.App()


def _ids(model: Path, count: int) -> list[int]:
    return open_checkpoint(model).load_tokenizer().encode(data_named("sample:test"))[:count]


@app.command(show=False)
def own_steps(model: Path, targets: str, tokens: int, steps: int) -> None:
    tuned = moejax.finetune(
        moejax.load(model), json.load(sys.stdin), steps=steps, sequence_length=tokens, targets=targets.split("+")
    )
    seconds = [row["seconds"] for row in tuned.history.rows]
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))


@app.command
def lora(model: Path, tokens: int = 512, steps: int = 4, rounds: int = 2) -> None:
    """Rank 8, one sequence. Each arm is a process; its first step is not counted."""
    peer = [os.environ["MOEJAX_TRANSFORMERS_PYTHON"], "-P", Path(__file__).with_name("peft_step.py")]
    own, peer = (
        [sys.executable, "-m", "benchmarks.research_speed", "own-steps", model],
        [*peer, open_checkpoint("granite").path],
    )
    programs = {"moejax": own, "PEFT": peer}
    arms = {f"{name}, {on}": [*programs[name], on] for on in ("attention+experts", "attention") for name in programs}
    ids, found = json.dumps(_ids(model, tokens + 1)), {name: [] for name in arms}
    for name in [*arms] * rounds:
        printed = subprocess.check_output(list(map(str, [*arms[name], tokens, steps])), input=ids, text=True)
        found[name].append(json.loads(printed.splitlines()[-1]))
    for name, runs in found.items():
        seconds, peak = [each for times, _ in runs for each in times[1:]], max(kib for _, kib in runs)
        print(f"{name:<28}{median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f}), {peak * 1024 / 1e9:.2f} GB")


@app.command
def stats(model: Path, rounds: int = 5) -> None:
    lm, ids = moejax.load(model), _ids(model, 1024)
    arms = {
        "scoring": lambda: moejax.compare(lm, None, ids),
        "statistics": lambda: moejax.expert_stats(lm, ids),
        "steered scoring": lambda: moejax.compare(lm.route(zero=[(0, 0)]), None, ids),
    }
    seconds = {name: [] for name in arms}
    for name in [*arms] * (rounds + 1):
        start = time.perf_counter()
        arms[name]()
        seconds[name].append(time.perf_counter() - start)
    for name, (_, *times) in seconds.items():
        ratio = median(times) / median(seconds["scoring"][1:])
        print(f"{name:<16}{median(times):.2f} s ({min(times):.2f}-{max(times):.2f}), {ratio:.2f} times scoring")


if __name__ == "__main__":
    app()

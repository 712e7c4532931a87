"""What it costs to tell one model from another, beside loading it. Prints medians of alternating rounds.

python -m benchmarks.identity_speed MODEL.gguf [--rounds 5]
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cyclopts
import jax

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.identity import model_identity
from moejax.checkpoints.sketch import sketch_of_checkpoint, sketch_of_model
from moejax.digests import files_identity


def one_round(path: Path, timed: Callable[..., Any]) -> None:
    lm = timed("Loading", lambda: jax.block_until_ready(moejax.load(path)))
    timed("The identity of the model in memory", model_identity, lm.model)
    timed("A sketch of the model in memory", sketch_of_model, lm.model)
    timed("A sketch of its file", sketch_of_checkpoint, open_checkpoint(path))
    with TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        timed("The digest of its file, the first time", files_identity, [path])
        timed("The digest of its file, again", files_identity, [path])


def main(model: Path, rounds: int = 5) -> None:
    seconds = defaultdict(list)

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name].append(time.perf_counter() - start)
        return result

    for _ in range(rounds):
        one_round(model, timed)
    print("| | First round, seconds | Median | Of a load |\n|---|---|---|---|")
    for name, own in seconds.items():
        share = statistics.median(own) / statistics.median(seconds["Loading"])
        print(f"| {name} | {own[0]:.2f} | {statistics.median(own):.2f} | {share:.1%} |")


if __name__ == "__main__":
    cyclopts.run(main)

"""The full-size vision encoder beside transformers', with random float32 weights.

python -m benchmarks.vision_speed 512x512 1024x1024      needs MOEJAX_TRANSFORMERS_PYTHON
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cyclopts
import numpy as np
import psutil

import moejax

app = cyclopts.App()


@app.command(show=False)
def own(folder: Path, rows: int, columns: int) -> None:
    """Prints what vision_peer.py prints."""
    encode = moejax.load(folder)._encoders.module("image")
    patches, before = np.load(folder / "patches.npy"), psutil.Process().memory_info().rss
    encode(patches, (rows, columns))
    start = time.perf_counter()
    features = encode(patches, (rows, columns))
    seconds = time.perf_counter() - start
    np.save(folder / "moejax.npy", features)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([seconds, int(peak) * 1024 - before]))


@app.default
def main(*sizes: str, depth: int = 27, rounds: int = 2) -> None:
    """Each arm is a process, whose first pass is not counted. Memory is the peak above the loaded weights."""
    peer = [os.environ["MOEJAX_TRANSFORMERS_PYTHON"], "-P", Path(__file__).with_name("vision_peer.py")]
    arms = {"moejax": [sys.executable, "-m", "benchmarks.vision_speed", "own"], "transformers": [*peer, "run"]}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*peer, "write", folder, str(depth)], check=True, capture_output=True)
        for size in sizes:
            rows, columns = (2 * round(int(side) / 32) for side in size.split("x"))
            np.save(Path(folder, "patches.npy"), np.random.default_rng(0).standard_normal((rows * columns, 1536), "f4"))
            found = {name: [] for name in arms}
            for name in [*arms] * rounds:
                printed = subprocess.check_output(
                    [*arms[name], folder, str(rows), str(columns)], stderr=subprocess.DEVNULL
                )
                found[name].append(json.loads(printed))
            seconds = {name: median(run[0] for run in runs) for name, runs in found.items()}
            ours, theirs = (np.load(Path(folder, f"{name}.npy")) for name in arms)
            cells = [
                f"{name} {seconds[name]:.1f} s, {max(run[1] for run in found[name]) / 1e9:.2f} GB" for name in arms
            ]
            error, ratio = (
                np.square(ours - theirs).sum() / np.square(theirs).sum(),
                seconds["transformers"] / seconds["moejax"],
            )
            print(f"{size}, {rows * columns:,} patches: {'; '.join(cells)}; {ratio:.2f}x; NMSE {error:.0e}", flush=True)


if __name__ == "__main__":
    app()

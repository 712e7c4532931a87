"""What a long training pays for its data and its checkpoints.

python -m benchmarks.long_runs data TEXT TOKENIZER [--megabytes 20 200 2000]
python -m benchmarks.long_runs saving [--megabytes 1000] [--rounds 3]

`data` makes corpora of 2 MB shards from the paragraphs of a text, and starts a process on each. The model is tiny, so
that the data's costs show. `saving` sets the wait for a checkpoint beside Orbax's blocking save of the same arrays.
"""

import gzip
import json
import multiprocessing
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import cyclopts
import jax
import pyarrow
from pyarrow import parquet

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.saved import write_with_orbax
from moejax.training.checkpoints import Checkpoints
from moejax.training.history import History
from moejax.training.optimizer import State
from moejax.training.trainer import Progress
from tests.support.tiny import TINY

app = cyclopts.App()


def write_corpus(folder: Path, text: str, suffix: str, megabytes: int) -> None:
    """Its shards are links to one file."""
    paragraphs, records, size = cycle(line for line in text.splitlines() if len(line) > 200), [], 0
    while size < 2e6:
        records.append({"text": next(paragraphs)})
        size += len(records[-1]["text"])
    folder.mkdir()
    if (first := folder / f"0{suffix}").suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), first, row_group_size=1000)
    else:
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        first.write_bytes(gzip.compress(lines) if first.suffix == ".gz" else lines)
    for number in range(1, megabytes // 2):
        (folder / f"{number}{suffix}").hardlink_to(first)


def first_step(folder: Path, tokenizer: str, is_streamed: bool) -> tuple[float, float]:
    """Seconds from the call to the end of the first step, and the process's peak bytes by then."""
    config = replace(TINY, vocabulary_size=open_checkpoint(tokenizer).config.vocabulary_size)
    lm, start, ends = moejax.init(config, tokenizer=tokenizer), time.perf_counter(), []
    data = folder if is_streamed else sorted(folder.iterdir())
    tuned = moejax.finetune(lm, data, steps=1, callback=lambda row: ends.append(time.perf_counter()))
    return ends[0] - start, tuned.history.rows[0]["peak_memory"]


@app.command
def data(
    text: Path,
    tokenizer: str,
    megabytes: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (20, 200, 2000),
) -> None:
    print("| Files | MB of text | Seconds to the first step | Peak MB |\n|---|---|---|---|")
    cases = [(suffix, size, True) for suffix in (".jsonl", ".jsonl.gz", ".parquet") for size in megabytes]
    cases += [(".jsonl", size, False) for size in megabytes[:2]]
    for number, (suffix, size, is_streamed) in enumerate([cases[0], *cases]):  # the first compiles the programs
        with TemporaryDirectory() as home, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            write_corpus(folder := Path(home, "corpus"), text.read_text(), suffix, size)
            seconds, peak = pool.submit(first_step, folder, tokenizer, is_streamed).result()
        if number:
            label = f"`{suffix}`" + ("" if is_streamed else ", in memory")
            print(f"| {label} | {size:,} | {seconds:.1f} | {peak / 1e6:,.0f} |", flush=True)


@app.command
def saving(megabytes: int = 1000, rounds: int = 3) -> None:
    model, times = moejax.init(TINY).model, defaultdict(list)
    arrays = {str(n): jax.random.normal(jax.random.key(n), (250, 1000)) for n in range(megabytes)}
    history = History([{"step": 1}], [], [jax.numpy.zeros((1, 8), int)])
    for _ in range(rounds):
        with TemporaryDirectory() as home:
            checkpoints, start = Checkpoints(Path(home, "ours"), model, None), time.perf_counter()
            checkpoints.save(Progress(State({"0": arrays}, {}, {}), history, None, None))
            times["Until the next step can start"].append(time.perf_counter() - start)
            checkpoints.finish()
            times["Until the checkpoint is whole"].append(time.perf_counter() - start)
            start = time.perf_counter()
            write_with_orbax(Path(home, "orbax"), arrays)
            times["Orbax, blocking"].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    app()

"""Our search beside ggml's on a few of Granite's experts: one core, in alternation, with the same importance.

python -m benchmarks.quantizer [TYPE ...] --imatrix FILE --library libggml-base.so

The library should be compiled for this CPU, as llama-cpp-python's is.
"""

import os
import statistics
import time
from pathlib import Path

import cyclopts
import numpy as np

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.compress.recipe import gguf_names
from moejax.quant import FORMATS
from moejax.quant.encode import ENCODED_TYPES, encode
from tests.support.peers import ggml_quantize
from tests.support.weights import weighted_error

_EXPERTS = [(1, "gate", 0), (7, "down", 9), (14, "up", 18), (22, "down", 27)]


def main(*types: str, imatrix: Path, library: Path, rounds: int = 3) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    checkpoint, entries = open_checkpoint("granite"), moejax.Imatrix.load(imatrix).entries
    samples = []
    for layer, role, expert in _EXPERTS:
        tensor, entry = checkpoint.tensors[layer, role], entries[gguf_names(checkpoint)[layer, role]]
        samples.append((np.float32(tensor.read_rows(expert, range(tensor.shape[1]))), entry.importance[expert]))
    millions = sum(values.size for values, _ in samples) / 1e6
    print("| Type | Million weights/s: moejax | ggml | Ratio | Squared error, over ggml's |\n" + "|---" * 5 + "|")
    for name in types or ENCODED_TYPES:
        arms = [
            lambda values, importance, name=name: encode(values, FORMATS[name], importance).data,
            lambda values, importance, name=name: ggml_quantize(values, name, importance, library),
        ]
        errors = [np.mean([weighted_error(arm(*sample), name, *sample) for sample in samples]) for arm in arms]
        rates: list[list[float]] = [[], []]
        for arm in [0, 1] * rounds:
            start = time.process_time()
            for sample in samples:
                arms[arm](*sample)
            rates[arm].append(millions / (time.process_time() - start))
        ours, theirs = map(statistics.median, rates)
        print(f"| {name} | {ours:.0f} | {theirs:.1f} | {ours / theirs:.1f} | {errors[0] / errors[1]:.3f} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)

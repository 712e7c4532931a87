"""moejax beside llama.cpp on this CPU, in alternation.

    python -m benchmarks.cpu_speed models MODEL.gguf ... --peer-python PYTHON
    python -m benchmarks.cpu_speed formats [TYPE ...] --peer-python PYTHON

PYTHON is the interpreter of an environment in which llama-cpp-python was compiled for this CPU.
It prints tokens per second as median (lowest-highest), and the median's share of what this machine's limits allow.
"""

import gc
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cyclopts
import jax

import moejax
from moejax.decoder import Decoder
from moejax.inference.bench import measure_speed
from moejax.kernels.check.limits import measure_limits
from moejax.kernels.native.library import thread_count
from tests.support.models import QWEN3_30B, write_gguf
from tests.support.weights import GGUF_PY_TYPES

# Experts of the real shape and next to nothing else, and too many for any cache.
_ONLY_EXPERTS = QWEN3_30B | {
    "vocab_size": 320, "num_hidden_layers": 8, "num_experts": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
_HEADER = "| | Prefill: moejax | llama.cpp | Ratio | Decode: moejax | llama.cpp | Ratio |\n" + "|---" * 7 + "|"
_SECONDS_FOR_THREADS_TO_SLEEP = 0.05
app = cyclopts.App()


class _Sizes(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    depth: int = 0
    batch: int = 1


_Arm = Callable[[], list[float]]  # gives one run's rates of prefill and decoding


def _limits(model: Decoder, sizes: _Sizes) -> list[float]:
    """The rates if prefill were only the layers' integer products, and decoding only reading weights and cache."""
    config, limits = model.config, measure_limits(model.runtime.kernels.target)
    operations = 0
    cached = sizes.depth + sizes.new_tokens // 2
    read = model.cache_bytes(cached, 1)
    for (layer, role), weight in model.weights().items():
        used = config.experts_per_token / weight.shape[0] if len(weight.shape) == 3 else 1
        if role != "embedding" or config.tied_embeddings:
            read += used * sum(array.nbytes for array in jax.tree.leaves(weight))
        operations += 0 if layer is None else 2 * used * math.prod(weight.shape)
    return [limits.operations / operations, limits.bytes / read if sizes.batch == 1 else 0]


@contextmanager
def _moejax(model: Path, sizes: _Sizes) -> Iterator[_Arm]:
    """Its rates are followed by their limits, measured straight after."""
    runner = moejax.load(model, backend="cpu")._runner()

    def run() -> list[float]:
        speed = measure_speed(runner, *sizes[:3], runs=1, batch=sizes.batch)
        return [speed.prefill_tokens_per_second, speed.decode_tokens_per_second, *_limits(runner.model, sizes)]

    yield run


@contextmanager
def _llama_cpp(model: Path, sizes: _Sizes, python: Path, flash: int) -> Iterator[_Arm]:
    command = [python, Path(__file__).with_name("llama_cpp_speed.py"), model, *sizes, thread_count(), flash]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def run() -> list[float]:
            time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
            print(file=peer.stdin, flush=True)
            return [float(rate) for rate in peer.stdout.readline().split()]

        if not peer.stdout.readline():
            raise SystemExit(f"llama.cpp did not load {model}")
        yield run


def _run_alone(load: Callable[[], AbstractContextManager[_Arm]]) -> list[float]:
    gc.collect()
    with load() as arm:
        return arm()


def _compare(model: Path, python: Path, sizes: _Sizes, rounds: int, flash: tuple[int, ...], reload: bool) -> None:
    """llama.cpp gets the best of its flash attention settings."""
    loads = [partial(_moejax, model, sizes), *(partial(_llama_cpp, model, sizes, python, on) for on in flash)]
    with ExitStack() as stack:
        arms = [partial(_run_alone, load) if reload else stack.enter_context(load()) for load in loads]
        runs = [[arm() for arm in arms] for _ in range(rounds)]
    cells = [model.stem]
    for phase in range(2):
        mine, *theirs = ([run[arm][phase] for run in runs] for arm in range(len(arms)))
        best, limit = max(theirs, key=median), median(run[0][2 + phase] for run in runs)
        for rates in mine, best:
            digits = int(median(rates) < 100)
            spread = f"{min(rates):.{digits}f}-{max(rates):.{digits}f}"
            share = f", {median(rates) / limit:.0%}" if limit else ""
            cells.append(f"{median(rates):.{digits}f} ({spread}){share}")
        cells.append(f"{median(mine) / median(best):.2f}")
    print(f"| {' | '.join(cells)} |", flush=True)


@app.command
def models(
    *paths: Path,
    peer_python: Path,
    rounds: int = 5,
    prompt_tokens: int = 512,
    new_tokens: int = 128,
    depth: int = 0,
    batch: int = 1,
    reload: bool = False,
) -> None:
    """Whole models. Three copies of each are in memory at once, or with --reload one at a time."""
    print(_HEADER)
    for path in paths:
        _compare(path, peer_python, _Sizes(prompt_tokens, new_tokens, depth, batch), rounds, (0, 1), reload)


@app.command
def formats(*types: str, peer_python: Path, rounds: int = 5) -> None:
    """For each type, a model in which experts are 95% of the work. In prefill each gets 16 tokens."""
    print(_HEADER)
    for name in types or GGUF_PY_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            path = write_gguf(Path(folder) / f"{name}.gguf", _ONLY_EXPERTS, name)
            _compare(path, peer_python, _Sizes(64, 32), rounds, flash=(0,), reload=False)


if __name__ == "__main__":
    app()

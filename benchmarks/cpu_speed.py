"""moejax beside llama.cpp and ik_llama.cpp on this CPU, in alternation.

    python -m benchmarks.cpu_speed models MODEL.gguf ... --llama-cpp PYTHON --ik LLAMA_BENCH
    python -m benchmarks.cpu_speed formats [TYPE ...] --llama-cpp PYTHON
    python -m benchmarks.cpu_speed offloaded MODEL.gguf MEMORY --llama-cpp PYTHON
    python -m benchmarks.cpu_speed sparse QWEN4.gguf [DEPTH ...]
    python -m benchmarks.cpu_speed drafts GRANITE.gguf --llama-cpp PYTHON

PYTHON is the interpreter of an environment in which llama-cpp-python was compiled for this CPU, and LLAMA_BENCH is
ik_llama.cpp's program of that name. Either may be left out. It prints tokens per second as median (lowest-highest), and
the median's share of what this machine's limits allow.
"""

import gc
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cyclopts
import jax
import numpy as np

import moejax
from moejax import nn
from moejax.decoder import Decoder
from moejax.inference.bench import measure_speed, timed_rounds
from moejax.kernels.check.limits import measure_limits
from moejax.kernels.native.library import thread_count
from moejax.roles import TABLE
from tests.support.models import QWEN3_30B, write_gguf
from tests.support.weights import GGUF_PY_TYPES

# Experts of the real shape and next to nothing else, and too many for any cache.
_ONLY_EXPERTS = QWEN3_30B | {
    "vocab_size": 320, "num_hidden_layers": 8, "num_experts": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
_TO_EDIT = """def summarise(records, limit=10):
    totals = {}
    for record in records:
        if record.get("amount") is None:
            continue
        name = record["customer"].strip().lower()
        totals[name] = totals.get(name, 0) + record["amount"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = []
    for position, (name, amount) in enumerate(ranked[:limit], start=1):
        lines.append(f"{position:>3}. {name:<20} {amount:>10.2f}")
    if len(ranked) > limit:
        lines.append(f"and {len(ranked) - limit} more customers")
    return lines
"""
_TO_CORRECT = (
    "The harbour was built in 1842, after a storm had wrecked teh old wooden pier. For sixty years it carried slate "
    "from the quarries in the hills to ports all along the coast, and the town grew up around it. When the railway "
    "arrived, the trade moved inland, and the warehouses stood empty untill the fishing fleet took them over. Today a "
    "dozen boats still land their catch there every morning. The customs house has become a museum, wich is open from "
    "Easter to October, and visitors can climb the lighthouse at the end of the northern wall for a small fee."
)
_TASKS = {
    "Editing code": f"Rename the variable `totals` to `sums`. Reply with only the code.\n\n```python\n{_TO_EDIT}```",
    "Correcting prose": f"Correct the spelling in this text. Reply with only the text.\n\n{_TO_CORRECT}",
    "Writing a story": "Write a story about a clockmaker who loses track of time.",
    "Explaining": "Explain how vaccines work, and why some need boosters.",
    "Writing code": "Write a Python class for a bank account, with tests.",
}
_SECONDS_FOR_THREADS_TO_SLEEP = 0.05
_CALLS_TO_COMPILE = 6  # in which the default finds drafts worth that
app = cyclopts.App()


class _Sizes(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    depth: int = 0
    batch: int = 1


_Arm = Callable[[], list[float]]  # gives one run's rates of prefill and decoding
_Load = Callable[[], AbstractContextManager[_Arm]]


def _limits(model: Decoder, sizes: _Sizes) -> list[float]:
    """The rates if prefill were only the layers' integer products, and decoding only reading weights and cache."""
    config, limits = model.config, measure_limits(model.runtime.kernels.target)
    operations = 0
    cached = sizes.depth + sizes.new_tokens // 2
    read = model.cache_bytes(cached, 1)
    for (layer, role), weight in model.weights().items():
        if role == TABLE:
            continue
        used = config.experts_per_token / weight.shape[0] if len(weight.shape) == 3 else 1
        if role != "embedding" or config.tied_embeddings:
            read += used * sum(array.nbytes for array in jax.tree.leaves(weight))
        operations += 0 if layer is None else 2 * used * math.prod(weight.shape)
    return [limits.operations / operations, limits.bytes / read if sizes.batch == 1 else 0]


@contextmanager
def _moejax(model: Path, sizes: _Sizes, memory: str | None = None) -> Iterator[_Arm]:
    """Its rates are followed by their limits, measured straight after."""
    runner = moejax.load(model, backend="cpu", memory=memory)._runner()

    def run() -> list[float]:
        speed = measure_speed(runner, *sizes[:3], runs=1, batch=sizes.batch)
        return [speed.prefill_tokens_per_second, speed.decode_tokens_per_second, *_limits(runner.model, sizes)]

    yield run


@contextmanager
def _llama_cpp(model: Path, sizes: _Sizes, python: Path, flash: int, repack: int = 1) -> Iterator[_Arm]:
    command = [python, Path(__file__).with_name("llama_cpp_speed.py"), model, *sizes, thread_count(), flash, repack]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def run() -> list[float]:
            time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
            print(file=peer.stdin, flush=True)
            return [float(rate) for rate in peer.stdout.readline().split()]

        if not peer.stdout.readline():
            raise SystemExit(f"llama.cpp did not load {model}")
        yield run


@contextmanager
def _ik_llama_cpp(model: Path, sizes: _Sizes, program: Path, repack: int) -> Iterator[_Arm]:
    """Each run is a process, which warms up first."""
    if sizes.depth or sizes.batch > 1:
        raise SystemExit("ik_llama.cpp is timed only for one sequence from its start")
    options = {"-m": model, "-p": sizes.prompt_tokens, "-n": sizes.new_tokens, "-t": thread_count(), "-rtr": repack}
    command = [str(word) for word in (program, *chain(*options.items()), "-r", 1, "-o", "json")]

    def run() -> list[float]:
        return [test["avg_ts"] for test in json.loads(subprocess.run(command, capture_output=True, check=True).stdout)]

    yield run


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Peers:
    llama_cpp: Path | None = None
    ik: Path | None = None

    def loads(self, model: Path, sizes: _Sizes, flash: tuple[int, ...] = (0, 1)) -> dict[str, list[_Load]]:
        """By peer, one for each of its settings. It is given the best."""
        found = {}
        if self.llama_cpp:
            found["llama.cpp"] = [partial(_llama_cpp, model, sizes, self.llama_cpp, on) for on in flash]
        if self.ik:
            found["ik_llama.cpp"] = [partial(_ik_llama_cpp, model, sizes, self.ik, on) for on in (0, 1)]
        return found


def _run_alone(load: _Load) -> list[float]:
    gc.collect()
    with load() as arm:
        return arm()


def _alternate(loads: dict[str, list[_Load]], rounds: int, reload: bool = False) -> dict[str, list[np.ndarray]]:
    """By name and setting, the figures of each round."""
    with ExitStack() as stack:
        arms = {
            name: [partial(_run_alone, load) if reload else stack.enter_context(load()) for load in own]
            for name, own in loads.items()
        }
        runs = [{name: [arm() for arm in own] for name, own in arms.items()} for _ in range(rounds)]
    return {name: list(np.swapaxes([run[name] for run in runs], 0, 1)) for name in loads}


def _cell(rates: np.ndarray, limit: float = 0) -> str:
    digits = int(median(rates) < 100)
    share = f", {median(rates) / limit:.0%}" if limit else ""
    return f"{median(rates):.{digits}f} ({min(rates):.{digits}f}-{max(rates):.{digits}f}){share}"


def _beside(own: np.ndarray, peers: dict[str, list[np.ndarray]], phase: int, limit: float = 0) -> Iterator[str]:
    """A ratio is the median of the rounds' own."""
    for name, settings in peers.items():
        best = max((runs[:, phase] for runs in settings), key=median)
        yield f"{name} {_cell(best, limit)} | {median(own / best):.2f}"


def _compare(model: Path, peers: dict[str, list[_Load]], sizes: _Sizes, rounds: int, reload: bool = False) -> None:
    found = _alternate({"moejax": [partial(_moejax, model, sizes)]} | peers, rounds, reload)
    (own,) = found.pop("moejax")
    for phase, name in enumerate(["prefill", "decoding"]):
        limit = median(own[:, 2 + phase])
        cells = model.stem, name, _cell(own[:, phase], limit), *_beside(own[:, phase], found, phase, limit)
        print(f"| {' | '.join(cells)} |", flush=True)


@app.command
def models(
    *paths: Path,
    peers: Peers | None = None,
    rounds: int = 5,
    prompt_tokens: int = 512,
    new_tokens: int = 128,
    depth: int = 0,
    batch: int = 1,
    reload: bool = False,
) -> None:
    """Whole models. Up to four copies of each are in memory at once, or with --reload one at a time."""
    sizes = _Sizes(prompt_tokens, new_tokens, depth, batch)
    for path in paths:
        _compare(path, (peers or Peers()).loads(path, sizes), sizes, rounds, reload)


@app.command
def formats(*types: str, peers: Peers | None = None, rounds: int = 5) -> None:
    """For each type, a model in which experts are 95% of the work. In prefill each gets 16 tokens."""
    sizes = _Sizes(64, 32)
    for name in types or GGUF_PY_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            path = write_gguf(Path(folder) / f"{name}.gguf", _ONLY_EXPERTS, name)
            _compare(path, (peers or Peers()).loads(path, sizes, flash=(0,)), sizes, rounds)


def _timed_reply(ask: Callable[..., moejax.Completion], draft: str | None) -> list[float]:
    """Calls per second, and the rate of decoding."""
    start = time.perf_counter()
    reply = ask(draft=draft)
    return [1 / (time.perf_counter() - start), reply.decode_tokens_per_second]


@app.command
def drafts(path: Path, *, peers: Peers | None = None, rounds: int = 5, new_tokens: int = 192) -> None:
    """Greedy replies by default: whole calls beside those without drafts, and decoding beside the peers'.

    The steps that check drafts have been compiled. The peers decode random tokens from an empty cache.
    """
    lm = moejax.load(path, backend="cpu")
    for name, task in _TASKS.items():
        ask = partial(lm.generate, [{"role": "user", "content": task}], max_tokens=new_tokens, temperature=0)
        *_, first = (ask() for _ in range(_CALLS_TO_COMPILE))
        assert first.token_ids == ask(draft=None).token_ids

        loads = {str(draft): [partial(nullcontext, partial(_timed_reply, ask, draft))] for draft in ("auto", None)}
        found = _alternate(loads | (peers or Peers()).loads(path, _Sizes(1, len(first.token_ids))), rounds)
        (own,), (plain,) = found.pop("auto"), found.pop("None")
        counts = str(len(first.token_ids)), f"{first.accepted_draft_tokens} of {first.draft_tokens}"
        cells = name, *counts, _cell(own[:, 1]), f"{median(own[:, 0] / plain[:, 0]):.2f}", *_beside(own[:, 1], found, 1)
        print(f"| {' | '.join(cells)} |", flush=True)


@app.command
def offloaded(model: Path, memory: str, *, llama_cpp: Path, new_tokens: int = 32, rounds: int = 3) -> None:
    """A file that is larger than memory, which llama.cpp maps. Each has the machine to itself, and warms up first."""
    sizes = _Sizes(512, new_tokens)
    loads = {
        "moejax": [partial(_moejax, model, sizes, memory)],
        "llama.cpp": [partial(_llama_cpp, model, sizes, llama_cpp, 1, 0)],
    }
    found = _alternate(loads, rounds, reload=True)
    (own,) = found.pop("moejax")
    for phase, name in enumerate(["Prefill", "Decoding"]):
        print(f"| {name} | {_cell(own[:, phase])} |", *_beside(own[:, phase], found, phase), "|")


def _without_its_indexer(attention: nn.Attention) -> nn.Attention:
    attention.indexer = None
    return attention


@app.command
def sparse(model: Path, *depths: int, rounds: int = 9) -> None:
    """Qwen4 after so many tokens, beside the same model with dense attention."""
    lm = moejax.load(model, backend="cpu")
    runners = lm._runner(), lm.swap("self_attn$", _without_its_indexer)._runner()
    for depth in depths or (0, 8192, 32768):
        arms = [timed_rounds(runner, 512, 64, depth) for runner in runners]
        rates = np.array([[next(arm) for arm in arms] for _ in range(rounds)])
        for phase, name in enumerate(["Prefill", "Decoding"]):
            own, dense = rates[:, :, phase].T
            print(f"| {depth:,} | {name} | {_cell(own)} | {_cell(dense)} | {np.median(own / dense):.2f} |", flush=True)


if __name__ == "__main__":
    app()

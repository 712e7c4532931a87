"""What offloaded experts cost on a CPU. `cpu_speed offloaded` compares with llama.cpp.

python -m benchmarks.offloading pruning MODEL MEMORY OUT.gguf      generating, measuring and pruning, with their peak
python -m benchmarks.offloading hits MODEL TEXT_FILE               a trained model with room for half of its experts
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import cyclopts
import jax
import numpy as np

import moejax
from moejax.kernels.memory import peak_bytes
from moejax.quant.packed import offloaded_in

app = cyclopts.App()


@contextmanager
def _step(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"| {name} | {time.perf_counter() - start:.0f} | {peak_bytes(jax.devices()[0]) / 1e9:.2f} |", flush=True)


@app.command
def pruning(model: Path, memory: str, output: Path, *, tokens: int = 2048, fraction: float = 0.75) -> None:
    print("| Step | Seconds | Peak so far, GB |\n|---|---|---|")
    with _step("Loading"):
        lm = moejax.load(model, memory=memory)
    ids = np.random.default_rng(0).integers(0, lm.config.vocabulary_size, tokens).tolist()
    with _step(f"Generating 16 tokens after {tokens:,}"):
        lm.generate(ids, max_tokens=16, ignore_eos=True)
    with _step(f"`expert_stats` of {tokens:,} tokens"):
        stats = moejax.expert_stats(lm, ids, context=tokens)
    with _step(f"Pruning {fraction:.0%} by REAP, and generating 16 tokens"):
        pruned = lm.prune(stats.lowest("reap", fraction))
        want = pruned.generate(ids[:16], max_tokens=16, ignore_eos=True, seed=0).logprobs
    with _step("Saving that"):
        pruned.save(output)
    del lm, pruned
    got = moejax.load(output).generate(ids[:16], max_tokens=16, ignore_eos=True, seed=0).logprobs
    print(
        f"The file has {output.stat().st_size / 1e9:.1f} GB. Loaded whole, it has the same bits: {(got == want).all()}"
    )


@app.command
def hits(model: Path, text: Path, *, prompts: int = 5) -> None:
    """Each prompt is 512 tokens from another part of the text, and is continued for 128. Rates are medians."""
    whole = moejax.load(model)
    sizes = [
        (weight.ndim, array.nbytes) for weight in whole.model.weights().values() for array in jax.tree.leaves(weight)
    ]
    half = moejax.load(model, memory=sum(size // 2 if ndim == 3 else size for ndim, size in sizes))
    store, ids = offloaded_in(half)[0].store, whole.tokenizer.encode(text.read_text()[:100_000])
    rates: dict[str, list[tuple[float, float]]] = {"All in memory": [], "Room for half": []}
    shares = []
    for start in range(0, (1 + prompts) * 3000, 3000):  # the first warms up
        for name, lm in zip(rates, (whole, half), strict=True):
            ask = partial(lm.stream, max_tokens=128, ignore_eos=True, seed=0, draft=None)
            next(reply := ask(ids[start : start + 512]))
            store.hits = store.misses = 0
            done = reply.finish()
            rates[name].append((done.prefill_tokens_per_second, done.decode_tokens_per_second))
        shares.append(store.hits / (store.hits + store.misses))
    for name, (_, *runs) in rates.items():
        print(f"| {name} |", *(f"{median(phase):.0f} |" for phase in zip(*runs, strict=True)))
    print(f"In decoding, {median(shares[1:]):.1%} of the chosen experts were in memory")


if __name__ == "__main__":
    app()

"""Speed by llama-bench's method: random tokens, one warm-up, no sampling, and a wait for every token."""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

from moejax.decoder import Decoder
from moejax.decoder.building import build, default_dtype, first_values, runtime_for
from moejax.errors import MoejaxError, require_integer
from moejax.inference.engine import MOST_SLOTS
from moejax.inference.kv_cache import ROW_TOKENS, KVCache, rows_of
from moejax.inference.pages import pages_for
from moejax.inference.runner import Runner
from moejax.inference.step import Row
from moejax.kernels import Kernels
from moejax.kernels.attention import PAGE_TOKENS
from moejax.models.family import Outline, family_of
from moejax.parallel import Partition, WeightSpec
from moejax.quant import Weight
from moejax.quant.synthetic import random_weight
from moejax.roles import MIXER_OUTPUTS


@dataclass(frozen=True)
class Speed:
    """Medians, and every run's own figure."""

    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    prefill_runs: list[float]
    decode_runs: list[float]


def prefill(cache: KVCache, slot: int, start: int, ids: Int32[np.ndarray, " tokens"], at_a_time: int) -> None:
    for first in range(0, len(ids), at_a_time):
        steps = cache.advance_all(rows_of(slot, start + first, ids[first : first + at_a_time]), ROW_TOKENS)
    steps[-1].logits.block_until_ready()


def timed_rounds(
    runner: Runner, prompt_tokens: int, new_tokens: int, depth: int, batch: int = 1
) -> Iterator[tuple[float, float]]:
    """Tokens a second in prefill and in decoding, without end. Decoding's is the total of `batch` sequences."""
    for name, value in [("prompt tokens", prompt_tokens), ("new tokens", new_tokens)]:
        require_integer(name, value, 1, 1 << 24)
    require_integer("the batch", batch, 1, MOST_SLOTS)
    require_integer("depth", depth, 0, 1 << 24)
    if (needed := depth + max(prompt_tokens, new_tokens)) > runner.limit:
        raise MoejaxError(f"the benchmark needs {needed:,} tokens, too many for the context of {runner.limit:,}")
    rng = np.random.default_rng(0)

    def random_ids(count: int) -> np.ndarray:
        return rng.integers(0, runner.model.config.vocabulary_size, count, np.int32)

    cache = KVCache(runner, batch, batch * pages_for(needed) * PAGE_TOKENS)
    for slot in range(batch if depth else 0):
        prefill(cache, slot, 0, random_ids(depth), runner.longest_pass)

    def prefill_rate() -> float:
        ids, start = random_ids(prompt_tokens), time.perf_counter()
        prefill(cache, 0, depth, ids, runner.longest_pass)
        return prompt_tokens / (time.perf_counter() - start)

    def decode_rate(steps: int) -> float:
        ids, start = random_ids(steps * batch).reshape(steps, batch).tolist(), time.perf_counter()
        for place, tokens in enumerate(ids, depth):
            rows = [Row(slot, place, [token]) for slot, token in enumerate(tokens)]
            cache.advance(rows, 1).logits.block_until_ready()
        return steps * batch / (time.perf_counter() - start)

    decode_rate(1)  # these two compile
    prefill_rate()
    while True:
        yield prefill_rate(), decode_rate(new_tokens)


def measure_speed(runner: Runner, prompt_tokens: int, new_tokens: int, depth: int, runs: int, batch: int = 1) -> Speed:
    require_integer("runs", runs, 1, 1 << 24)
    rounds = itertools.islice(timed_rounds(runner, prompt_tokens, new_tokens, depth, batch), runs)
    prefills, decodes = map(list, zip(*rounds, strict=True))
    return Speed(statistics.median(prefills), statistics.median(decodes), prefills, decodes)


def random_values(rng: np.random.Generator, spec: WeightSpec) -> Weight:
    """In host memory. Small outputs keep tokens distinct, and so the routing varied, as in a trained model."""
    if len(spec.shape) == 1:
        return first_values(spec.role, *spec.shape)  # type: ignore[return-value]
    is_small = spec.role in (*MIXER_OUTPUTS, "down", "shared_down") or spec.role.endswith("bias")
    deviation = 1 if spec.role == "embedding" else (0.1 if is_small else 1) * spec.shape[-1] ** -0.5
    return random_weight(rng, spec.shape, spec.type_name, deviation)


def random_model(kernels: Kernels, outline: Outline) -> Decoder:
    """A real shape and mix of types, for timing without a checkpoint.

    Layers get copies of the same matrices, which spares making 18 GB of them. Each has its own router.
    """
    rng = np.random.default_rng(0)

    def make(spec: WeightSpec) -> Weight:
        return kernels.place(random_values(rng, spec))

    shared = functools.cache(make)
    weights = {
        name: make(spec) if spec.role == "router" else jax.tree.map(jnp.copy, shared(spec))
        for name, spec in outline.specs.items()
    }
    dtype = default_dtype(kernels)
    return build(
        family_of(outline.config).model, runtime_for(outline.config, weights, Partition(kernels), dtype), weights
    )

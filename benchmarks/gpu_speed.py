"""Speed on a GPU at Qwen3-30B-A3B's shape, with random weights. Prints median (lowest-highest).

python -m benchmarks.gpu_speed layer [--type Q4_K] [--tokens 1 128 2048] [--profile]
python -m benchmarks.gpu_speed model [--layers 48] [--profile]
"""

import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np

from moejax.checkpoints.presets import PRESETS, q4_k_m
from moejax.inference.bench import measure_speed, random_model
from moejax.inference.kv_cache import ROW_TOKENS, KVCache, rows_of
from moejax.inference.runner import Runner
from moejax.kernels import ExpertChoice, Kernels, experts
from moejax.models.family import weight_shapes
from moejax.quant.synthetic import random_weight

CONFIG = PRESETS["30b"]
_WARM_UPS = 3
app = cyclopts.App()


def kernel_events(call: Callable[[], Any]) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    return sorted((event for line in lines for event in line.events), key=lambda event: event.start_ns)


def _microseconds(events: Sequence[Any]) -> float:
    return (max(event.end_ns for event in events) - events[0].start_ns) / 1e3


def _print_profile(events: Sequence[Any]) -> None:
    by_name = defaultdict(list)
    for event in events:
        by_name[re.sub(r"[_.]\d+$", "", event.name)[:60]].append(event.duration_ns / 1e3)
    print(f"{_microseconds(events):10.0f} us from first to last, in {len(events)} kernels")
    for name, times in sorted(by_name.items(), key=lambda item: -sum(item[1]))[:16]:
        print(f"{sum(times):10.0f} us in {len(times)} of {name}", flush=True)


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f}-{max(values):.0f})"


@app.command
def layer(
    type: str = "Q4_K",
    tokens: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (1, 8, 32, 128, 512, 2048, 8192),
    runs: int = 7,
    profile: bool = False,
) -> None:
    """One expert layer, from the start of its first kernel to the end of its last, with the cache flushed before."""
    kernels, rng, shapes = Kernels("gpu"), np.random.default_rng(0), weight_shapes(CONFIG)
    weights = [kernels.place(random_weight(rng, shapes[0, role], type, 0.02)) for role in ("gate", "up", "down")]
    run, ballast = jax.jit(partial(experts, kernels)), jnp.ones(1 << 26)
    print(f"| Tokens | Microseconds on {kernels.target.device.device_kind} |\n|---|---|")
    for count in tokens:
        ids = np.argsort(rng.random((count, CONFIG.expert_count)))[:, : CONFIG.experts_per_token].astype(np.int32)
        x = rng.standard_normal((count, CONFIG.hidden_size)).astype(jnp.bfloat16)
        call, times = partial(run, *jax.device_put((x, *weights, ExpertChoice(ids, np.float32(ids > 0))))), []
        for _ in range(_WARM_UPS + runs):
            ballast.sum().block_until_ready()
            times.append(_microseconds(events := kernel_events(call)))
        print(f"| {count} | {_spread(times[_WARM_UPS:])} |", flush=True)
        if profile:
            _print_profile(events)


def _step(slots: KVCache, ids: np.ndarray) -> jax.Array:
    return slots.advance(rows_of(0, 0, ids), ROW_TOKENS if len(ids) > 1 else 1).logits


@app.command
def model(layers: int = 48, prompt_tokens: int = 2048, runs: int = 5, profile: bool = False) -> None:
    """The whole model in Q4_K_M, by the method of `moejax bench`."""
    outline = q4_k_m(replace(CONFIG, layer_count=layers))
    runner, ids = Runner(random_model(Kernels("gpu"), outline)), np.arange(prompt_tokens, dtype=np.int32)
    speed = measure_speed(runner, prompt_tokens, 128, 0, runs)
    print(f"Tokens per second: prefill {_spread(speed.prefill_runs)}, decode {_spread(speed.decode_runs)}", flush=True)
    slots = KVCache(runner, 1, prompt_tokens)
    for part in [ids, ids[:1]] if profile else []:
        _print_profile(kernel_events(partial(_step, slots, part)))


if __name__ == "__main__":
    app()

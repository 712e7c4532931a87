"""What statistics, steering and traces cost, beside plain scoring: python -m benchmarks.research_speed Q4_K_M.gguf"""

import time
from pathlib import Path
from statistics import median

import cyclopts

import moejax
from moejax.runs.inputs import data_named


def main(model: Path, rounds: int = 5) -> None:
    lm = moejax.load(model)
    ids = lm.tokenizer.encode(data_named("sample:test"))[:2048]
    arms = {
        "scoring": lambda: moejax.compare(lm, None, ids),
        "statistics": lambda: moejax.expert_stats(lm, ids),
        "steered scoring": lambda: moejax.compare(lm.route(zero=[(0, 0)]), None, ids),
        "a whole trace": lambda: list(lm.traces(ids)),
        "to the last layer": lambda: list(lm.traces(ids, {"mlp_out": [lm.config.layer_count - 1]})),
        "mlp_out of layer 4": lambda: list(lm.traces(ids, {"mlp_out": [4]})),
        "residual of layer 4": lambda: list(lm.traces(ids, {"residual": [4]})),
    }
    seconds = {name: [] for name in arms}
    for name in [*arms] * (rounds + 1):
        start = time.perf_counter()
        arms[name]()
        seconds[name].append(time.perf_counter() - start)
    for name, (_, *times) in seconds.items():
        ratio = median(times) / median(seconds["scoring"][1:])
        print(f"{name:<21}{median(times):.2f} s ({min(times):.2f}-{max(times):.2f}), {ratio:.2f} times scoring")


if __name__ == "__main__":
    cyclopts.run(main)

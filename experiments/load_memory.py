"""Time and peak memory to load a safetensors checkpoint of Qwen3-30B-A3B's shape, with a tensor for each expert.

python -m experiments.load_memory mlx|gptq|fp8 LAYERS ...
"""

import json
import tempfile
import time
from functools import cache
from pathlib import Path

import cyclopts
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from tests.support import jobs, schemes
from tests.support.models import QWEN3_30B, tensor_table

_DISTINCT_ROWS = 128  # of the vocabulary


def _write(folder: Path, scheme: schemes.Scheme, layers: int) -> int:
    """All experts are alike, and each stack of them is a file. Returns the number of tensors."""

    @cache
    def planes(name: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        repeats = shape[0] // _DISTINCT_ROWS if shape[0] == QWEN3_30B["vocab_size"] else 1
        values = np.random.default_rng(0).normal(0, 0.02, (shape[0] // repeats, *shape[1:]))
        found = (scheme if len(shape) > 1 else schemes.FLOATS).pack(name, values)[0]
        if list(found) == [name]:
            found[name] = found[name].astype(jnp.bfloat16)
        return {key.rpartition(".")[2]: np.concatenate([array] * repeats).copy() for key, array in found.items()}

    config, count = QWEN3_30B | {"num_hidden_layers": layers}, 0
    for index, (_, pattern, shape) in enumerate(tensor_table(config)):
        own = planes(f"{pattern if pattern.endswith('.gate') else pattern.rpartition('.')[2]}.weight", shape[-2:])
        names = [pattern.format(expert) for expert in range(shape[0] if len(shape) == 3 else 1)]
        tensors = {f"{name}.{plane}": array for name in names for plane, array in own.items()}
        save_file(tensors, folder / f"model-{index:05}.safetensors")
        count += len(tensors)
    (folder / "config.json").write_text(json.dumps(config | scheme.config))
    return count


def main(scheme: str, *layer_counts: int) -> None:
    print("| Scheme | Layers | Tensors | GB | Seconds | Peak GB |\n" + "|---" * 6 + "|")
    for layers in layer_counts:
        with tempfile.TemporaryDirectory() as name:
            count = _write(
                folder := Path(name), schemes.mlx(4, 64) if scheme == "mlx" else getattr(schemes, scheme)(), layers
            )
            size, start = sum(path.stat().st_size for path in folder.iterdir()), time.perf_counter()
            _, (peak,) = jobs.run_measured(
                folder, 1, "bench", folder, "--prompt-tokens", 1, "--new-tokens", 1, "--runs", 1
            )
            seconds = time.perf_counter() - start
        print(f"| {scheme} | {layers} | {count:,} | {size / 1e9:.2f} | {seconds:.0f} | {peak / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)

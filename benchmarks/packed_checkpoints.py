"""Safetensors checkpoints of Qwen3-30B-A3B's shape, with a tensor for each expert.

python -m benchmarks.packed_checkpoints loading SCHEME LAYERS ...     time and peak memory
python -m benchmarks.packed_checkpoints running [SCHEME ...]          size and speed on a CPU, beside GGUF's types
"""

import json
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import moejax
from moejax.inference.bench import measure_speed
from tests.support import jobs, schemes
from tests.support.models import QWEN3_30B, tensor_table, write_gguf

_DISTINCT_ROWS = 128  # of the vocabulary
# Too large for any cache, and with no float head to hide the packed weights' speed.
_FOR_RUNNING = QWEN3_30B | {"vocab_size": 384, "num_hidden_layers": 8, "num_experts": 32}
_SCHEMES = {  # each with the GGUF type of like width
    "mlx": (schemes.mlx(4, 64), "Q4_K"),
    "awq": (schemes.awq(), "Q4_K"),
    "awq-32": (schemes.awq(32), "Q4_K"),
    "int4": (schemes.compressed(4, 32), "Q4_K"),
    "int4-rows": (schemes.compressed(4, -1, symmetric=False), "Q4_K"),
    "int8": (schemes.compressed(8, -1), "Q8_0"),
    "gptq": (schemes.gptq(), "Q4_K"),
    "gptq-reordered": (schemes.gptq(desc_act=True), "Q4_K"),
    "gptq-3": (schemes.gptq(3, sym=False), "Q3_K"),
    "fp8": (schemes.fp8(), "Q8_0"),
    "fp8-32": (schemes.fp8(block=(32, 32)), "Q8_0"),
    "nvfp4": (schemes.nvfp4(), "Q4_K"),
}
app = cyclopts.App()


def _write(folder: Path, scheme: schemes.Scheme, config: dict) -> tuple[int, int]:
    """All experts are alike, and each stack of them is a file. Returns the numbers of tensors and bytes."""

    @cache
    def planes(name: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        repeats = shape[0] // _DISTINCT_ROWS if shape[0] == config["vocab_size"] else 1
        values = np.random.default_rng(list(name.encode())).normal(
            0, 1 if "embed" in name else 0.02, (shape[0] // repeats, *shape[1:])
        )
        found = (scheme if len(shape) > 1 else schemes.FLOATS).pack(name, values)[0]
        if list(found) == [name]:
            found[name] = found[name].astype(jnp.bfloat16)
        return {
            key.rpartition(".")[2]: (np.concatenate([array] * repeats) if array.ndim else array).copy()
            for key, array in found.items()
        }

    count = 0
    for index, (_, pattern, shape) in enumerate(tensor_table(config)):
        own = planes(f"{pattern if pattern.endswith('.gate') else pattern.rpartition('.')[2]}.weight", shape[-2:])
        names = [pattern.format(expert) for expert in range(shape[0] if len(shape) == 3 else 1)]
        tensors = {f"{name}.{plane}": array for name in names for plane, array in own.items()}
        save_file(tensors, folder / f"model-{index:05}.safetensors")
        count += len(tensors)
    (folder / "config.json").write_text(json.dumps(config | scheme.config))
    return count, sum(path.stat().st_size for path in folder.iterdir())


@app.command
def loading(scheme: str, *layer_counts: int) -> None:
    print("| Scheme | Layers | Tensors | GB | Seconds | Peak GB |\n" + "|---" * 6 + "|")
    for layers in layer_counts:
        with tempfile.TemporaryDirectory() as name:
            count, size = _write(folder := Path(name), _SCHEMES[scheme][0], QWEN3_30B | {"num_hidden_layers": layers})
            start = time.perf_counter()
            _, (peak,) = jobs.run_measured(
                folder, 1, "bench", folder, "--prompt-tokens", 1, "--new-tokens", 1, "--runs", 1
            )
            seconds = time.perf_counter() - start
        print(f"| {scheme} | {layers} | {count:,} | {size / 1e9:.2f} | {seconds:.0f} | {peak / 1e9:.2f} |", flush=True)


def _rates(lm: moejax.LanguageModel) -> np.ndarray:
    speed = measure_speed(lm._runner(), prompt_tokens=64, new_tokens=48, depth=0, runs=1)
    return np.array([speed.prefill_tokens_per_second, speed.decode_tokens_per_second])


@app.command
def running(*names: str, rounds: int = 9) -> None:
    """Speeds are medians of the ratios in alternating rounds. In prefill each expert gets 16 tokens."""

    @cache
    def from_gguf(type_name: str) -> moejax.LanguageModel:
        with tempfile.TemporaryDirectory() as folder:
            return moejax.load(write_gguf(Path(folder, "model.gguf"), _FOR_RUNNING, type_name), backend="cpu")

    print("| Scheme | Memory over file | Beside | Prefill | Decode |\n" + "|---" * 5 + "|")
    for name in names or _SCHEMES:
        scheme, like = _SCHEMES[name]
        with tempfile.TemporaryDirectory() as folder:
            _, size = _write(Path(folder), scheme, _FOR_RUNNING)
            lm = moejax.load(folder, backend="cpu")
        held = sum(array.nbytes for array in jax.tree.leaves(list(lm.model.weights().values())))
        prefill, decode = map(median, zip(*(_rates(lm) / _rates(from_gguf(like)) for _ in range(rounds)), strict=True))
        print(f"| {name} | {held / size:.2f} | {like} | {prefill:.2f} | {decode:.2f} |", flush=True)


if __name__ == "__main__":
    app()

"""Writes a Q4_K_M file of Qwen3-30B-A3B's shape with random weights, for measuring speed and memory.

python -m benchmarks.random_model OUT.gguf [--layers 48]
"""

from pathlib import Path

import cyclopts

from tests.support.models import QWEN3_30B, write_gguf


def main(output: Path, layers: int = 48) -> None:
    partial = output.with_name(output.name + ".partial")
    write_gguf(partial, QWEN3_30B | {"num_hidden_layers": layers}, "Q4_K_M").rename(output)


if __name__ == "__main__":
    cyclopts.run(main)

"""Writes a Q4_K_M file of a real model's shape with random weights, for measuring speed and memory.

python -m benchmarks.random_model OUT.gguf [--model 30b] [--layers 48]
"""

from pathlib import Path
from typing import Literal

import cyclopts

from tests.support.hybrids import QWEN35, write_hybrid_gguf
from tests.support.models import QWEN3_30B, QWEN3_235B, write_gguf

_QWEN35_35B = QWEN35 | {
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "num_experts": 256, "num_experts_per_tok": 8, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "mrope_section": [11, 11, 10], "max_position_embeddings": 40960,
}  # fmt: skip


def main(output: Path, model: Literal["30b", "235b", "3.5-35b"] = "30b", layers: int | None = None) -> None:
    config = {"30b": QWEN3_30B, "235b": QWEN3_235B, "3.5-35b": _QWEN35_35B}[model]
    write = write_hybrid_gguf if config is _QWEN35_35B else write_gguf
    partial = output.with_name(output.name + ".partial")
    write(partial, config | ({"num_hidden_layers": layers} if layers else {}), "Q4_K_M").rename(output)


if __name__ == "__main__":
    cyclopts.run(main)

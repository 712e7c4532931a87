"""Writes a file of a real model's shape with random weights, for measuring speed and memory.

python -m benchmarks.random_model OUT.gguf [--model 30b] [--layers 48]

It is Q4_K_M, but for gpt-oss, whose experts are MXFP4 as they are published.
"""

from functools import lru_cache, partial
from pathlib import Path

import cyclopts
import numpy as np

from moejax import ModelConfig
from moejax.checkpoints import Checkpoint
from moejax.checkpoints.live import LiveTensor, stored_arrays
from moejax.compress.recipe import make_recipe
from moejax.compress.to_gguf import GGUFWriting
from moejax.errors import require_one_of
from moejax.inference.bench import random_values
from moejax.models.family import Outline, weight_shapes
from moejax.roles import WeightName
from tests.support.families import PUBLISHED_SHAPES
from tests.support.hybrids import QWEN35, write_hybrid_gguf
from tests.support.models import QWEN3_30B, QWEN3_235B, write_gguf

_QWEN35_35B = QWEN35 | {
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
    "num_key_value_heads": 2, "head_dim": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "num_experts": 256, "num_experts_per_tok": 8, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "mrope_section": [11, 11, 10], "max_position_embeddings": 40960,
}  # fmt: skip
_WITH_A_TOKENIZER = {"30b": QWEN3_30B, "235b": QWEN3_235B, "3.5-35b": _QWEN35_35B}


def _write_without_a_tokenizer(output: Path, config: ModelConfig) -> None:
    rng, shapes = np.random.default_rng(0), weight_shapes(config)

    @lru_cache(maxsize=2)
    def values(name: WeightName) -> np.ndarray:
        return stored_arrays(random_values(rng, outline.specs[name]))[""]

    def checkpoint(types: dict[WeightName, str]) -> Checkpoint:
        tensors = {name: LiveTensor(str(name), types[name], shapes[name], partial(values, name)) for name in shapes}
        return Checkpoint(output, config, tensors, frozenset(), None)

    recipe = make_recipe(checkpoint(dict.fromkeys(shapes, "F32")), "MXFP4_MOE" if config.swiglu else "Q4_K_M")
    outline = Outline(config, recipe.types)
    GGUFWriting(checkpoint(dict(recipe.types)), recipe, output, labels={}, threads=1).write()


def main(output: Path, model: str = "30b", layers: int | None = None) -> None:
    """Without --layers, a model other than Qwen3 and Qwen3.5 gets four."""
    require_one_of("the model", model, [*_WITH_A_TOKENIZER, *PUBLISHED_SHAPES])
    if model in PUBLISHED_SHAPES:
        return _write_without_a_tokenizer(output, PUBLISHED_SHAPES[model](layers or 4))
    config = _WITH_A_TOKENIZER[model]
    write = write_hybrid_gguf if config is _QWEN35_35B else write_gguf
    unfinished = output.with_name(output.name + ".partial")
    write(unfinished, config | ({"num_hidden_layers": layers} if layers else {}), "Q4_K_M").rename(output)


if __name__ == "__main__":
    cyclopts.run(main)

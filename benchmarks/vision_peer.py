"""Runs in transformers' own environment: writes Qwen3-VL's vision encoder before a tiny decoder, or times it."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

TEXT = {"vocab_size": 64, "num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "head_dim": 128}


def _memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def write(folder: str, depth: str) -> None:
    deepstack = [block for block in (8, 16, 24) if block < int(depth)]
    vision = {"depth": int(depth), "out_hidden_size": 2048, "deepstack_visual_indexes": deepstack}
    config = transformers.Qwen3VLMoeConfig(text_config=TEXT, vision_config=vision)
    transformers.Qwen3VLMoeForConditionalGeneration(config).save_pretrained(folder)


@torch.inference_mode()
def run(folder: str, rows: str, columns: str) -> None:
    """Prints the seconds of a pass, and the peak of memory above the weights."""
    encode = transformers.Qwen3VLMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).model.visual
    patches, grid = torch.tensor(np.load(Path(folder, "patches.npy"))), torch.tensor([[1, int(rows), int(columns)]])
    encode(patches[:4], torch.tensor([[1, 2, 2]]))  # which brings in the mapped weights
    before = _memory("VmRSS")
    encode(patches, grid)
    start = time.perf_counter()
    features = encode(patches, grid)
    seconds = time.perf_counter() - start
    np.save(Path(folder, "transformers.npy"), torch.stack([features.pooler_output, *features.deepstack_features]))
    print(json.dumps([seconds, _memory("VmHWM") - before]))


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](*sys.argv[2:])

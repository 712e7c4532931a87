"""A device's share of a checkpoint, read without touching the rest."""

import os

import numpy as np
import pytest

from moejax.checkpoints import open_checkpoint
from moejax.parallel.mesh import expert_maps
from moejax.quant import dequantize
from tests.support.folders import write_hugging_face
from tests.support.models import VARIANTS, tensor_values, write_gguf

WRITERS = {
    "split GGUF": lambda folder, config: write_gguf(folder / "model.gguf", config, "Q8_0", split_max_tensors=7),
    "safetensors": lambda folder, config: write_hugging_face(folder, config, "Q8_0", shards=3),
}
NAMES = {"query": "attn_q", "output": "attn_output", "gate": "ffn_gate_exps", "up": "ffn_up_exps"}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("variant", ["plain", "granite"])
def test_only_a_devices_own_bytes_are_read(tmp_path, monkeypatch, write, variant):
    config = VARIANTS[variant] | {
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
    }
    checkpoint, values = open_checkpoint(WRITERS[write](tmp_path, config)), tensor_values(config, "Q8_0")
    splits, (slots,) = checkpoint.outline.splits("cpu", 2), expert_maps([1, 0, 0, 1, 1, 0, 1, 0, 0, 1], 1, 10, 2)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    for role, name in NAMES.items():
        tensor, spec = checkpoint.tensors[1, role], checkpoint.outline.specs[1, role]
        for part in splits.parts(spec, slots if len(spec.shape) == 3 else None):
            counts.clear()
            want = values[f"blk.1.{name}"].take(part.indices, part.axis)
            np.testing.assert_array_equal(dequantize(tensor.read(part)), np.float32(want))
            assert sum(counts) == tensor.size / 2

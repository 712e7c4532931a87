"""Random LoRA files, written by gguf-py, and the weights that they stand for."""

import gguf
import numpy as np

from tests.support.models import LOPSIDED, tensor_table, tensor_values

RANK, ALPHA = 4, 6.0


def write_lora(path, config=LOPSIDED, mix="F32", only="", edit=lambda tensors: None, architecture=None):
    """For every matrix with `only` in its name. Returns the model's weights with the update added."""
    rng, merged, tensors = np.random.default_rng(7), tensor_values(config, mix), {}
    for name, _, shape in tensor_table(config):
        if len(shape) == 1 or only not in name or (name == "token_embd" and config["tie_word_embeddings"]):
            continue
        *experts, rows, columns = shape
        a, b = rng.normal(0, columns**-0.5, (*experts, RANK, columns)), rng.normal(0, 0.1, (*experts, rows, RANK))
        merged[name] = merged[name] + ALPHA / RANK * b @ a
        if config["model_type"] == "granitemoe" and name.endswith(("attn_q", "attn_k")):
            b = b.reshape(-1, 2, config["head_dim"] // 2, RANK).swapaxes(1, 2).reshape(b.shape)
        tensors[f"{name}.weight.lora_a"], tensors[f"{name}.weight.lora_b"] = (
            (b, a.T) if name == "token_embd" else (a, b)
        )
    edit(tensors)
    writer = gguf.GGUFWriter(path, architecture or config["model_type"].replace("_", ""))
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", ALPHA)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return merged

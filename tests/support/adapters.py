"""Random adapters, written by gguf-py or by safetensors, and the weights that they stand for."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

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


def write_module_lora(folder, config, only="", edit=lambda tensors: None, **settings):
    """PEFT's folder as under transformers 4, where each expert is a module. Returns what is added to each weight."""
    rng, added, tensors, modules = np.random.default_rng(7), {}, {}, set()
    for name, module, shape in tensor_table(config):
        if len(shape) == 1 or only not in name or name == "token_embd":
            continue
        count, rows, columns = (1, *shape)[-3:]
        a, b = (rng.normal(0, 0.1, size).astype(np.float32) for size in [(count, RANK, columns), (count, rows, RANK)])
        added[name] = (ALPHA / RANK * b @ a).reshape(shape)
        modules.add(module.rpartition(".")[2])
        for expert in range(count):
            prefix = f"base_model.model.{module.format(expert)}"
            tensors |= {f"{prefix}.lora_A.weight": a[expert], f"{prefix}.lora_B.weight": b[expert]}
    edit(tensors)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": sorted(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings, indent=2))
    return added

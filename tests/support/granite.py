"""Granite from the hub as a Q4_K_M file, quantized by llama.cpp.

python -m tests.support.granite OUT.gguf
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

from tests.support.models import tensor_table, write_gguf
from tests.support.peer_cache import remembered
from tests.support.peers import llama_cpp, llama_cpp_files
from tests.support.weights import FLOAT_TYPES


def download():
    return Path(
        snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json", "*.safetensors"])
    )


def _vocabulary(folder):
    tokenizer, settings = (
        json.loads((folder / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [(3 if added[token]["special"] else 4) if token in added else 1 for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    return tokens, types, merges, settings["chat_template"], "refact"


def write_q4_k_m(path):
    """It takes a minute, so it is kept like a peer's answer: for this code, checkpoint and build of llama.cpp."""
    folder, support = download(), Path(__file__).parent
    code = [(support / name).read_text() for name in ("granite.py", "models.py", "weights.py")]
    remembered([code, version("gguf")], [folder, path, llama_cpp_files()], lambda: _quantize(folder, path))
    return path


def _quantize(folder, path):
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "num_experts": config["num_local_experts"],
        "moe_intermediate_size": config["intermediate_size"],
    }
    names = {ours: theirs for ours, theirs, _ in tensor_table(config)}
    tensors = safe_open(folder / "model.safetensors", "numpy")

    def source(name, shape, type_name):
        experts = names[name].partition("mlp")[0] + "block_sparse_moe"
        if len(shape) < 3:
            values = tensors.get_tensor(f"{names[name]}.weight")
        elif "down" in name:
            values = tensors.get_tensor(f"{experts}.output_linear.weight")
        else:
            values = np.split(tensors.get_tensor(f"{experts}.input_linear.weight"), 2, axis=1)["up" in name]
        return np.ascontiguousarray(values, FLOAT_TYPES[type_name]).view(np.uint8)

    floats = write_gguf(path.with_suffix(".bf16"), config, "BF16", vocabulary=_vocabulary(folder), source=source)
    llama_cpp("llama-quantize", floats, path, "Q4_K_M")
    floats.unlink()


if __name__ == "__main__":
    write_q4_k_m(Path(sys.argv[1]))

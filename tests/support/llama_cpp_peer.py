"""A llama.cpp that is new enough for Qwen4. Its converter runs beside transformers, and its library on its own."""

import json
import runpy
import sys
from pathlib import Path


def convert(source, folder, file):
    """Random models have no tokenizer, and no draft head."""
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion

    architecture = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    conversion.get_model_class(architecture).set_vocab = lambda model: model._set_vocab_none()
    sys.argv = ["convert", folder, "--outfile", file, "--outtype", "f32", *["--no-mtp"] * ("Qwen4" in architecture)]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


def logits(path, ids):
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    settings.flash_attn_type, settings.n_ctx = 0, 256
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for at, id_ in enumerate(ids):
        batch.token[at], batch.pos[at], batch.logits[at], batch.n_seq_id[at], batch.seq_id[at][0] = id_, at, True, 1, 0
    assert llama.llama_decode(context, batch) == 0
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return [llama.llama_get_logits_ith(context, at)[:size] for at in range(len(ids))]


if __name__ == "__main__":
    function, answer = sys.argv[1:]
    Path(answer).write_text(json.dumps(globals()[function](**json.load(sys.stdin))))

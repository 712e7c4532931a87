"""llama.cpp's speed by the method of `moejax bench`. Runs where llama-cpp-python is installed.

    python llama_cpp_speed.py MODEL PROMPT_TOKENS NEW_TOKENS DEPTH BATCH THREADS FLASH_ATTENTION REPACK

It prints a line when it is ready, and then answers each line of input with one run's prefill and decode rates.
A file that is larger than memory must stay mapped, and so needs a REPACK of 0.
"""

import sys
import time

import llama_cpp as llama
import numpy as np
from llama_cpp._logger import set_verbose


def main(
    path: str, prompt_tokens: int, new_tokens: int, depth: int, sequences: int, threads: int, flash: int, repack: int
) -> None:
    features = llama.llama_print_system_info().decode()
    if "AVX2 = 1" not in features and "NEON = 1" not in features:
        sys.exit(f"this llama.cpp was built without vector instructions, so it is no peer: {features}")
    set_verbose(False)
    llama.llama_backend_init()
    loading = llama.llama_model_default_params()
    loading.use_extra_bufts = bool(repack)
    model = llama.llama_model_load_from_file(path.encode(), loading)
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = sequences * (depth + max(prompt_tokens, new_tokens)), sequences
    settings.n_batch = max(depth, prompt_tokens, sequences)
    settings.n_threads, settings.n_threads_batch, settings.flash_attn_type = threads, threads, flash
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(settings.n_batch, 0, 1)
    rng, vocabulary = np.random.default_rng(0), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def seconds_to_feed(slots: range, places: range) -> float:
        batch.n_tokens = len(slots) * len(places)
        for at, (slot, place) in enumerate((slot, place) for slot in slots for place in places):
            batch.token[at], batch.pos[at], batch.logits[at] = rng.integers(vocabulary), place, place == places[-1]
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, slot
        began = time.perf_counter()
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        llama.llama_synchronize(context)
        return time.perf_counter() - began

    def rate(slots: range, steps: int, tokens: int) -> float:
        if not all(llama.llama_memory_seq_rm(llama.llama_get_memory(context), slot, depth, -1) for slot in slots):
            sys.exit("llama.cpp cannot cut a recurrent state back, so this model is timed only at depth 0")
        starts = range(depth, depth + steps * tokens, tokens)
        return len(slots) * steps * tokens / sum(seconds_to_feed(slots, range(at, at + tokens)) for at in starts)

    for slot in range(sequences):  # also the warm-up
        seconds_to_feed(range(slot, slot + 1), range(depth or prompt_tokens))
    print("ready", flush=True)
    for _ in sys.stdin:
        print(rate(range(1), 1, prompt_tokens), rate(range(sequences), new_tokens, 1), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

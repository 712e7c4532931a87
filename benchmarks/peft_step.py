"""Runs in transformers' own environment: times LoRA steps with PEFT, and prints a JSON line.

In float32, since on a CPU its bfloat16 steps take minutes.
"""

import json
import resource
import sys
import time

import peft
import torch
import transformers


def main(folder: str, targets: str, tokens: int, steps: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    experts = sorted({".".join(name.split(".")[3:]) for name, weight in model.named_parameters() if weight.ndim == 3})
    experts = experts if "experts" in targets else None
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=attention, target_parameters=experts)
    ).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
    ids, seconds = torch.tensor([json.load(sys.stdin)[:tokens]]), []
    for _ in range(steps):
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))

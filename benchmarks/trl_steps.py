"""Runs in transformers' own environment: two epochs of one of TRL's trainers with PEFT, of which the second is timed.

It reads the job as JSON, and prints the seconds and its peak memory.
"""

import json
import os
import resource
import sys
import tempfile
import time
import zlib
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import peft
import torch
import transformers
import trl


class _Timing(transformers.TrainerCallback):
    seconds = 0.0

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def _reward(completions: list[Any], **_: Any) -> list[int]:
    return [zlib.crc32(completion[0]["content"].encode()) % 1000 for completion in completions]


def main(
    folder: str, method: str, records: list[Any], experts: bool, dtype: str, recompute: bool, settings: dict[str, Any]
) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    stacks = sorted({".".join(name.split(".")[3:]) for name, weight in model.named_parameters() if weight.ndim == 3})
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=attention, target_parameters=stacks if experts else None)
    with tempfile.TemporaryDirectory() as scratch:
        config = getattr(trl, f"{method}Config")(
            scratch, num_train_epochs=2, learning_rate=1e-5, use_cpu=True, bf16=False, router_aux_loss_coef=0.0,
            activation_checkpointing=recompute, report_to="none", save_strategy="no", disable_tqdm=True, **settings,
        )  # fmt: skip
        trainer = getattr(trl, f"{method}Trainer")(
            model,
            *[_reward] * (method == "GRPO"),
            args=config,
            train_dataset=datasets.Dataset.from_list(records),
            peft_config=lora,
            callbacks=[timing := _Timing()],
        )
        trainer.train()
    print(json.dumps([timing.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))


if __name__ == "__main__":
    main(**json.load(sys.stdin))

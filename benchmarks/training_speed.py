"""SFT, DPO and GRPO on Granite, beside TRL with PEFT, which is to be installed in MOEJAX_TRANSFORMERS_PYTHON.

python -m benchmarks.training_speed Q4_K_M.gguf [--no-experts] [--no-recompute] [--dtype float32] [--methods SFT]

Each arm is a process that trains on the same records for two epochs, of which the second is timed.
"""

import json
import math
import os
import resource
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any, Literal

import cyclopts

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.runs.inputs import data_named

Method = Literal["SFT", "DPO", "GRPO"]
GROUP, REPLY_TOKENS = 8, 64
# TRL packs for SFT alone. Otherwise its batches hold about as many tokens as one of our rows.
IN_TRL = {
    "SFT": {"packing": True, "max_length": 512, "per_device_train_batch_size": 1},
    "DPO": {"per_device_train_batch_size": 2},
    "GRPO": {
        "num_generations": GROUP,
        "max_completion_length": REPLY_TOKENS,
        "per_device_train_batch_size": GROUP,
        "gradient_accumulation_steps": 2,
    },
}
app = cyclopts.App()


def _records(method: Method) -> list[dict[str, Any]]:
    def said(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    if method == "GRPO":
        return [{"prompt": said("user", f"Write a long story about {topic}.")} for topic in ("a storm", "two cats")]
    texts = [" ".join(text.split()) for text in str(data_named("sample:train")).split("\n\n") if 260 < len(text) < 400]
    prompts = [{"prompt": said("user", f"Go on: {text[:60]}")} for text in texts]
    replies = [said("assistant", text[60:]) for text in texts]
    if method == "SFT":
        return [prompts[index] | {"completion": replies[index]} for index in range(11)]
    return [prompts[index] | {"chosen": replies[index], "rejected": replies[-1 - index]} for index in range(6)]


def _reward(record: Any, completion: moejax.Completion) -> int:
    """It is hardly ever tied, so no reply is skipped."""
    return zlib.crc32(str(completion.text).encode()) % 1000


@app.command(show=False)
def own(model: Path, method: Method, experts: bool) -> None:
    lm, records = moejax.load(model), _records(method)
    settings = {"epochs": 2, "learning_rate": 1e-5, "targets": ["attention", "experts"][: 1 + experts]}
    if method == "GRPO":
        tuned = moejax.grpo(lm, records, _reward, GROUP, REPLY_TOKENS, accumulation=2, **settings)
    else:
        tuned = (moejax.finetune if method == "SFT" else moejax.dpo)(lm, records, **settings)
    second = tuned.history.rows[len(tuned.history.rows) // 2 :]
    seconds, tokens = (math.fsum(row[name] for row in second) for name in ("seconds", "tokens"))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, tokens]))


def _last_line(command: list[Any], job: Any = None) -> Any:
    return json.loads(
        subprocess.check_output(list(map(str, command)), input=json.dumps(job), text=True).splitlines()[-1]
    )


@app.default
def main(
    model: Path,
    methods: tuple[Method, ...] = ("SFT", "DPO", "GRPO"),
    experts: bool = True,
    recompute: bool = True,
    dtype: str = "bfloat16",
) -> None:
    """`experts` are adapted beside attention. `recompute` (activation checkpointing) and `dtype` are TRL's."""
    peer = [os.environ["MOEJAX_TRANSFORMERS_PYTHON"], "-P", Path(__file__).with_name("trl_steps.py")]
    options = {
        "folder": str(open_checkpoint("granite").path),
        "experts": experts,
        "recompute": recompute,
        "dtype": dtype,
    }
    for method in methods:
        ours, our_kib, tokens = _last_line([sys.executable, "-m", __spec__.name, "own", model, method, experts])
        job = options | {"method": method, "records": _records(method), "settings": IN_TRL[method]}
        theirs, their_kib = _last_line(peer, job)
        print(
            f"{method:<5}{tokens:.0f} scored tokens: {ours:.1f} s and TRL's {theirs:.1f}, {theirs / ours:.1f} times; "
            f"{our_kib * 1024 / 1e9:.2f} GB and TRL's {their_kib * 1024 / 1e9:.2f}, {our_kib / their_kib:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    app()

"""Held-out loss by learning rate and schedule, from which training's defaults were chosen.

python -m benchmarks.learning_rates Q4_K_M.gguf train.json held_out.json 1e-3:constant 1e-4:linear 1e-4:linear:0
"""

from pathlib import Path
from typing import Literal

import cyclopts

import moejax


def main(
    model: Path,
    data: Path,
    held_out: Path,
    *arms: str,
    steps: int = 48,
    method: Literal["finetune", "dpo"] = "finetune",
) -> None:
    """An arm is RATE:SCHEDULE, and perhaps :WARMUP_STEPS."""
    lm = moejax.load(model)
    for arm in arms:
        rate, schedule, *warmup = arm.split(":")
        settings = {
            "learning_rate": float(rate),
            "schedule": schedule,
            "warmup_steps": int(*warmup) if warmup else None,
        }
        tuned = getattr(moejax, method)(lm, data, validation=held_out, steps=steps, validate_every=steps, **settings)
        before, after = tuned.history.validation
        print(f"{data.stem:<16}{arm:<20}{before['loss']:.4f} to {after['loss']:.4f}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)

"""Bytes on a device and bytes exchanged in a training step, by the GPU compiler and by `moejax plan`. Nothing is run.

python -m benchmarks.training_costs [--jobs 235b:8:8 235b:8:64 235b:8:256 30b:0:64] [--tokens 2048]

A job is a model, a LoRA rank of 8 or 0 for full training, and a number of H100s. The mesh is the automatic one, with a
row of so many tokens for each of its rows. Needs the `cuda` and `test` extras, and JAX_PLATFORMS=cpu.
"""

from typing import Annotated, NamedTuple

import cyclopts

from moejax.checkpoints.sources import open_outline
from moejax.training.plan import TrainingPlan, make_training_plan
from tests.support.absent_devices import Compiled, compile_for

JOBS = ("235b:8:8", "235b:8:64", "235b:8:256", "30b:0:64")


class Costs(NamedTuple):
    compiled: Compiled
    planned: TrainingPlan


def costs_of(job: str, tokens: int) -> Costs:
    model, rank, count = job.split(":")
    planned = make_training_plan(
        open_outline(model, floats=rank == "0"), f"h100:{count}", None, tokens, None, int(rank)
    )
    case = {"0": "whole_full_step:BF16", "8": "whole_lora_step:Q4_K_M"}[rank]
    (compiled,) = compile_for(f"h100:{count}:{planned.mesh['expert']}", model, [f"{case}:{tokens}"]).values()
    return Costs(compiled, planned)


def main(
    jobs: Annotated[tuple[str, ...], cyclopts.Parameter(consume_multiple=True)] = JOBS, tokens: int = 2048
) -> None:
    print("| Job | Mesh | GB on a device | Planned | GB sent | Planned, over `expert` + `data` | Seconds to compile |")
    print("|---|---|---|---|---|---|---|")
    for job in jobs:
        compiled, planned = costs_of(job, tokens)
        mesh, sent = "{data} x {expert}".format(**planned.mesh), sum(compiled.exchanged.values())
        held = f"{compiled.bytes_per_device / 1e9:.2f} | {planned.bytes_per_device / 1e9:.2f}"
        exchanged = f"{sent / 1e9:.2f} | {planned.sent_over_expert / 1e9:.2f} + {planned.sent_over_data / 1e9:.2f}"
        print(f"| {job} | {mesh} | {held} | {exchanged} | {compiled.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)

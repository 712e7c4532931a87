"""A quarter of the experts merged away, against pruned away. Then both learn from the whole model.

python experiments/merge_and_distil.py granite.gguf train.txt test.txt
"""

from pathlib import Path

import cyclopts
import numpy as np

import moejax


def merged(lm: moejax.LanguageModel, stats: moejax.ExpertStats, gone: list[tuple[int, int]]) -> moejax.LanguageModel:
    """Each expert that goes is averaged, by saliency, into the one that stays whose router row is most like its own."""
    for index, layer in enumerate(stats.layers):
        tensors, stays = lm.tensors(rf"blk\.{layer}\.ffn_(gate_inp|.*_exps)"), np.ones(stats.load.shape[1], bool)
        stays[[expert for own, expert in gone if own == layer]] = False
        rows = np.asarray(tensors[f"blk.{layer}.ffn_gate_inp.weight"])
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        members = np.eye(stays.sum())[(rows @ rows[stays].T).argmax(axis=1)].T
        shares = members * (stats.reap[index] * stats.load[index] + 1e-9)
        shares /= shares.sum(axis=1, keepdims=True)
        kind = lm.types[f"blk.{layer}.ffn_up_exps.weight"]
        means = {name: np.tensordot(np.float32(shares), np.asarray(stack), 1) for name, stack in tensors.items()}
        lm = lm.replace(means, quantize=kind)
    return lm


def main(model: str, train: Path, test: Path, steps: int = 40, chunks: int = 32, context: int = 256) -> None:
    lm = moejax.load(model)
    stats = moejax.expert_stats(lm, train, context=context, chunks=chunks)
    gone = stats.lowest("reap", 0.25)

    def held_out(each: moejax.LanguageModel) -> float:
        return -np.log(moejax.compare(each, None, test, context=context, chunks=chunks).perplexity)

    print(f"log-likelihood  before   after  won back\nwhole          {(whole := held_out(lm)):7.3f}")
    for name, small in [("merged", merged(lm, stats, gone)), ("pruned", lm.prune(gone))]:
        rate = {"learning_rate": 1e-3, "schedule": "cosine", "warmup_steps": 0}
        taught = moejax.finetune(small, train, teacher=lm, steps=steps, sequence_length=context, **rate)
        before, after = held_out(small), held_out(taught)
        print(f"{name:14} {before:7.3f} {after:7.3f} {(after - before) / (whole - before):9.0%}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)

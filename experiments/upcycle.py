"""Sparse upcycling: a small dense model's feed-forward layers are copied into experts, and training goes on.

python experiments/upcycle.py train.txt test.txt
"""

from pathlib import Path

import cyclopts
import numpy as np

import moejax

DENSE = moejax.ModelConfig(
    family="qwen3", vocabulary_size=259, hidden_size=128, layer_count=4, head_count=4, key_head_count=2, head_size=32,
    dense_width=256, max_positions=256,
)  # fmt: skip


def upcycled(lm: moejax.LanguageModel, experts: int) -> moejax.LanguageModel:
    """Any router will do: a token's weights add up to 1, and its experts are all alike."""
    rng, changes = np.random.default_rng(0), {}
    for name, matrix in lm.tensors(r"ffn_(gate|up|down)\.").items():
        changes |= {name: None, name.replace(".weight", "_exps.weight"): np.stack([matrix] * experts)}
    for layer in range(lm.config.layer_count):
        changes[f"blk.{layer}.ffn_gate_inp.weight"] = rng.normal(0, 0.02, (experts, lm.config.hidden_size))
    return lm.replace(changes, experts_per_token=2)


def main(train: Path, test: Path, steps: int = 400) -> None:
    def trained(lm: moejax.LanguageModel, seed: int) -> moejax.LanguageModel:
        settings = {"lora_rank": 0, "batch_size": 8, "sequence_length": 256, "schedule": "cosine", "balance_loss": 0.01}
        return moejax.finetune(
            lm, train, steps=steps, learning_rate=1e-3, warmup_steps=steps // 10, seed=seed, **settings
        )

    dense = trained(moejax.init(DENSE, tokenizer="bytes"), seed=0)
    sparse, sample = upcycled(dense, experts=8), "The logits must not move."
    print(f"largest change in a logit: {abs(sparse.logits(sample) - dense.logits(sample)).max():.1e}")
    print("held-out loss  at first  trained")
    for name, lm in [("dense", dense), ("upcycled", sparse)]:
        losses = (np.log(moejax.compare(each, None, test, chunks=64).perplexity) for each in (lm, trained(lm, seed=1)))
        print(f"{name:13}", *(f"{loss:8.4f}" for loss in losses))


if __name__ == "__main__":
    cyclopts.run(main)

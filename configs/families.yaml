# Does pruning by REAP beat pruning by frequency in every family? Each model is measured against itself, since their
# tokenizers differ. The downloads are large, and of these models only Granite has been run: `model.source=granite`.
version: 1
model: {source: granite, quantize: Q8_0}
data:
  train: sample:train
  test: sample:test
steps:
  - stats: {data: train, chunks: 8}
  - prune: {by: reap, fraction: 0.25}
  - evaluate: {data: test, chunks: 4, compare: true}
sweep:
  model.source:
    - granite
    - allenai/OLMoE-1B-7B-0924
    - Qwen/Qwen1.5-MoE-A2.7B
    - deepseek-ai/DeepSeek-V2-Lite
    - Qwen/Qwen3-30B-A3B
  steps.prune.by: [reap, frequency]

# GRPO on packed weights: sorting four numbers, with a reward that a program checks. It ends with a model and an adapter
# for llama.cpp. 1-grpo/training.png has the curve.
version: 1
model: {source: granite}
data:
  train: sorting/train.jsonl
  test: sorting/test.jsonl
steps:
  - quantize: {preset: Q4_K_M}
  - grpo: {data: train, validation: test, reward: "sorting/reward.py:is_right", steps: 30, max_tokens: 20, validate_every: 5}
  - save: {format: adapter}

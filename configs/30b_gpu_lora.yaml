# LoRA on Qwen3-30B-A3B, on one GPU of 40 GB. Name your data: data.train=chats.jsonl data.test=held_out.txt
version: 1
model: {source: 30b, backend: gpu}
data:
  train: sample:train
  test: sample:test
steps:
  - evaluate: {data: test, chunks: 16}
  - finetune: {data: train, steps: 200, sequence_length: 2048, learning_rate: 1e-4, warmup_steps: 10}
  - evaluate: {data: test, chunks: 16}
  - save: {format: adapter}

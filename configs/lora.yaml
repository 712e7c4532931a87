# LoRA over packed weights. Granite knows the sample text well, so it gains little from it.
# For chats, name a JSONL file: data.train=chats.jsonl
version: 1
model: {source: granite, quantize: Q8_0}
data:
  train: sample:train
  test: sample:test
steps:
  - evaluate: {data: test, chunks: 4}
  - finetune: {data: train, steps: 20, lora_rank: 8, sequence_length: 256, learning_rate: 3e-4, warmup_steps: 2}
  - evaluate: {data: test, chunks: 4}
  - save: {format: adapter}

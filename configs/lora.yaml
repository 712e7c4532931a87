# LoRA over packed weights. The last evaluation sets the tuned model against the loaded one, on text that it has not seen.
# For chats, name a JSONL file: data.train=chats.jsonl
version: 1
model: {source: granite, quantize: Q8_0}
data:
  train: sample:train
  test: sample:test
steps:
  - finetune: {data: train, steps: 20, lora_rank: 8, sequence_length: 256}
  - evaluate: {data: test, chunks: 16, compare: true}
  - save: {format: adapter}

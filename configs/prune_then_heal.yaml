# Drops a quarter of Granite's experts, and wins some of the loss back with an adapter.
version: 1
model: {source: granite, quantize: Q8_0}
data:
  train: sample:train
  test: sample:test
steps:
  - stats: {data: train, chunks: 8}
  - prune: {by: reap, fraction: 0.25}
  - evaluate: {data: test, chunks: 4, compare: true}
  - save: {format: gguf}
  - finetune: {data: train, steps: 20, sequence_length: 256, learning_rate: 3e-4, targets: [attention, experts]}
  - evaluate: {data: test, chunks: 4, compare: true}
  - save: {format: adapter}

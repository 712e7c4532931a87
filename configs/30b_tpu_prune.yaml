# REAP against frequency and chance on Qwen3-30B-A3B, on a TPU v5e-4.
version: 1
model: {source: 30b, backend: tpu}
mesh: {expert: 4}
data:
  calibration: sample:train
  test: sample:test
steps:
  - stats: {data: calibration, context: 2048}
  - prune: {by: reap, fraction: 0.25}
  - evaluate: {data: test, chunks: 16, compare: true}
sweep:
  steps.prune.by: [reap, frequency, random]
  steps.prune.fraction: [0.125, 0.25, 0.5]

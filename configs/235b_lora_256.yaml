# LoRA on the packed Qwen3-235B-A22B, for 256 H100s or TPU chips: 32 rows a step, 32 at once. It has never been run.
# Name your data and folder: data.train=/corpus data.test=held_out.jsonl output=/shared/run
version: 1
model: {source: 235b}
mesh: auto
data:
  train: sample:train
  test: sample:test
steps:
  - finetune:
      data: train
      validation: test
      steps: 2000
      sequence_length: 2048
      batch_size: 32
      accumulation: 1
      learning_rate: 1e-4
  - save: {format: adapter}

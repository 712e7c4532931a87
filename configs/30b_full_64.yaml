# Training all of Qwen3-30B-A3B, from its bfloat16 weights, on 64 H100s or TPU v6e chips. It has never been run.
# Name your data and folder: data.train=/corpus data.test=held_out.jsonl output=/shared/run
version: 1
model: {source: Qwen/Qwen3-30B-A3B}
mesh: auto
data:
  train: sample:train
  test: sample:test
steps:
  - finetune:
      data: train
      validation: test
      lora_rank: 0
      steps: 10000
      sequence_length: 2048
      batch_size: 32
      learning_rate: 1e-5
      schedule: cosine
      weight_decay: 0.1
      balance_loss: 0.001
      checkpoint_every: 250  # each takes 366 GB
  - save: {format: safetensors}

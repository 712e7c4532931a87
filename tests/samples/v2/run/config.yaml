version: 1
model: {source: /samples/v1/saved, quantize: null, adapter: null, allow_mismatch: false, context: null,
  init: null, tokenizer: bytes, seed: 0, backend: cpu, dtype: null}
mesh: null
data: {text: /samples/v1/text.txt}
steps:
- finetune:
    steps: 2
    lora_rank: 2
    lora_alpha: null
    targets: [experts]
    learning_rate: 0.05
    warmup_steps: 0
    schedule: constant
    weight_decay: 0.0
    clip_norm: 1.0
    batch_size: null
    accumulation: 1
    sequence_length: 16
    balance_loss: 0.0
    z_loss: 0.0
    shuffle: true
    seed: 0
    checkpoint_every: 50
    data: text
    distil: false
- evaluate: {data: text, context: 16, chunks: null, compare: false, replay: false}
sweep: {}

model: {source: ../v1/saved, backend: cpu}
data: {text: ../v1/text.txt}
steps:
  - finetune: {data: text, steps: 2, lora_rank: 2, targets: [experts], sequence_length: 16, learning_rate: 0.05}
  - evaluate: {data: text, context: 16}

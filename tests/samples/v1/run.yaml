model: {source: saved, backend: reference}
data: {text: text.txt}
steps:
  - finetune: {data: text, steps: 2, lora_rank: 2, targets: [experts], sequence_length: 16, learning_rate: 0.05}
  - stats: {data: text, context: 16}
  - prune: {fraction: 0.34}
  - evaluate: {data: text, context: 16}

# What does Granite lose with fewer experts per token?
version: 1
model: {source: granite, quantize: Q8_0}
data:
  test: sample:test  # or a UTF-8 file
steps:
  - route: {}
  - evaluate: {data: test, chunks: 4, compare: true}
sweep:
  steps.route.experts_per_token: [4, 5, 6, 7, 8]

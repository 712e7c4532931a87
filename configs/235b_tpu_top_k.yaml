# Fewer experts per token for Qwen3-235B-A22B, on a TPU v5e-16. Run it on all four hosts, in a folder that they share.
version: 1
model: {source: 235b, backend: tpu}
mesh: {expert: 16}
data:
  test: sample:test
steps:
  - route: {}
  - evaluate: {data: test, chunks: 16, compare: true}
sweep:
  steps.route.experts_per_token: [4, 6, 8]

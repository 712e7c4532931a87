# Size against quality for three presets, with one imatrix. The GGUF files stay in the run's folder.
version: 1
model: {source: granite}
data:
  calibration: sample:train
  test: sample:test
steps:
  - imatrix: {data: calibration, chunks: 8}
  - quantize: {preset: Q4_K_M}
  - evaluate: {data: test, chunks: 4, compare: true}
sweep:
  steps.quantize.preset: [Q3_K_M, Q4_K_M, Q6_K]

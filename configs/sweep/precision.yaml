# FP8 against BF16 under the same optimizer. Give the text as data.path.
grid:
  experiment: quality_60m
  optim: [galore, muon]
  precision: [bf16, fp8]
  seed: [0, 1, 2]

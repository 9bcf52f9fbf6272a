# FP8 against BF16 under the same optimizer. Give the text as data.path.
grid:
  experiment: quality_60m
  optim: [adamw, galore_projected]
  precision: [bf16, fp8]
  seed: [0, 1, 2]

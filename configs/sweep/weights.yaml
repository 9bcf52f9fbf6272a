# 8-bit weights against BF16 ones, at shares of the width from a half to a sixteenth. Give the text as data.path.
grid:
  experiment: quality_60m
  model.dtype: [bf16, 8bit]
  optim.rank: [256, 128, 32]
  seed: [0, 1, 2]

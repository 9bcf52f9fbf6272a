# 8-bit weights against BF16 ones, under the optimizer of 7b_16gb. Give the text as data.path.
grid:
  experiment: quality_60m
  optim.rule: muon
  optim.moments: 8bit
  optim.update_proj_gap: 200
  optim.lean: true
  model.dtype: [bf16, 8bit]
  optim.rank: [128, 64, 32]
  seed: [0, 1, 2]

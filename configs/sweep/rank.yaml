# The rank, at width 512, without and with the residual. Give the text as data.path.
grid:
  experiment: quality_60m
  optim.residual: [false, true]
  optim.rank: [32, 64, 128, 256]

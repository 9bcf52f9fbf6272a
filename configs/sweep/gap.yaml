# The steps between two refreshes of a basis. Give the text as data.path.
grid:
  experiment: quality_60m
  optim.residual: [false, true]
  optim.update_proj_gap: [25, 50, 200, 800]

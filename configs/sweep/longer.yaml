# The projected presets with more steps, in about equal time, to set against AdamW's loss after 1,300. Each
# run has a whole schedule of its own. Give the text as data.path.
grid:
  experiment: quality_60m
variants:
  quality_fp8: {optim: galore_quality, train.steps: 1450}
  orthogonal_fp8: {optim: galore_orthogonal, train.steps: 1560}
  projected_fp8: {optim: galore_projected, train.steps: 1620}

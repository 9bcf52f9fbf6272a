# The projected presets against AdamW's loss after 1,300 steps. Their steps take equal time on an H100, and
# each run has a whole schedule of its own. Give the text as data.path.
grid:
  experiment: quality_60m
  seed: [0, 1, 2]
variants:
  adamw_bf16: {optim: adamw, precision: bf16}
  quality_fp8: {optim: galore_quality, train.steps: 1470}
  orthogonal_fp8: {optim: galore_orthogonal, train.steps: 1570}
  projected_fp8: {optim: galore_projected, train.steps: 1630}

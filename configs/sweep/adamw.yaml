# AdamW's rates: the matrices', the head's, and all together; and its β₁. Give the text as data.path.
grid:
  experiment: quality_60m
  optim: adamw
  precision: bf16
variants:
  matrices: {optim.scale: [0.01, 0.02, 0.04]}
  head: {optim.head_scale: [0.0625, 1]}
  all: {optim.lr: [0.02, 0.08]}
  momentum: {optim.betas: [[0.7, 0.95], [0.9, 0.95]]}

# The comparison of `optimizer` at twice the width, with no further tuning. By rule, the rank doubles, the
# matrices' rate halves, and lr stays. Give the text as data.path.
grid:
  experiment: quality_60m
  model.hidden_size: 1024
  model.intermediate_size: 2816
  model.num_attention_heads: 16
  optim.rank: 256
variants:
  adamw_bf16: {optim: adamw, precision: bf16, optim.scale: 0.01}
  full_fp8: {optim: galore_full, optim.scale: 0.03125}
  quality_fp8: {optim: galore_quality, optim.scale: 0.03125}
  orthogonal_fp8: {optim: galore_orthogonal, optim.scale: 0.03125}
  projected_fp8: {optim: galore_projected, optim.scale: 0.03125}
  paper_bf16: {optim: galore_paper, precision: bf16, optim.lr: 0.04, optim.scale: 0.03125}

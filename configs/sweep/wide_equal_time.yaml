# As `longer`, for the model and the rates of `wide`. Give the text as data.path.
grid:
  experiment: quality_60m
  model.hidden_size: 1024
  model.intermediate_size: 2816
  model.num_attention_heads: 16
  optim.rank: 256
  seed: [0, 1, 2]
variants:
  adamw_bf16: {optim: adamw, precision: bf16, optim.scale: 0.01}
  quality_fp8: {optim: galore_quality, optim.scale: 0.03125, train.steps: 1250}
  orthogonal_fp8: {optim: galore_orthogonal, optim.scale: 0.03125, train.steps: 1400}
  projected_fp8: {optim: galore_projected, optim.scale: 0.03125, train.steps: 1430}

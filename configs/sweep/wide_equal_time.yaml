# As `longer`, for the model of `wide`: each preset gets the time in which galore_quality reaches AdamW's loss
# there. Give the text as data.path.
grid:
  experiment: quality_60m
  model.hidden_size: 1024
  model.intermediate_size: 2816
  model.num_attention_heads: 16
  optim.rank: 256
  optim.scale: 0.03125
variants:
  quality_fp8: {optim: galore_quality, train.steps: 1200}
  orthogonal_fp8: {optim: galore_orthogonal, train.steps: 1350}
  projected_fp8: {optim: galore_projected, train.steps: 1390}

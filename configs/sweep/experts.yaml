# 16 experts, of which a token meets 4, against the dense model of that active size. Give the text as data.path.
grid:
  experiment: quality_60m
  train.log_every: 1  # So that no idle expert goes unseen.
variants:
  dense: {model.model_type: qwen3, model.intermediate_size: 1536}
  galore: {model: moe_60m, optim.expert_rank: [48, 96, 192]}
  galore_8bit: {model: moe_60m, model.dtype: 8bit, optim.moments: 8bit}
  galore_bf16: {model: moe_60m, precision: bf16}
  adamw_bf16: {model: moe_60m, optim: adamw, precision: bf16, optim.scale: [0.01, 0.02, 0.04, 0.08]}

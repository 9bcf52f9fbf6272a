# What the savings of time and memory cost in loss, each against `projected`. Give the text as data.path.
grid:
  experiment: quality_60m
  seed: [0, 1, 2]
variants:
  projected: {}
  full_gradients: {optim.gradient: full}
  unfused: {model.fused: false}
  # The options of experiment=7b_24gb that change the arithmetic. Recomputing and requantizing do not.
  as_on_24gb: {model.dtype: bf16, optim.rule: muon, optim.moments: 8bit, optim.update_proj_gap: 200, optim.cohorts: 96}

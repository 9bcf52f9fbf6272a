# What the savings of time and memory cost in loss, each against `projected`. Give the text as data.path.
grid:
  experiment: quality_60m
  seed: [0, 1, 2]
variants:
  projected: {}
  full_gradients: {optim.gradient: full}
  unfused: {model.fused: false}
  # What changes the arithmetic under a memory limit. Recomputing and requantizing do not.
  lean_storage: {model.dtype: bf16, optim.moments: 8bit, optim.update_proj_gap: 200, optim.cohorts: 96}

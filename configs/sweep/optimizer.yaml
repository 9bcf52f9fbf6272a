# The presets against a tuned AdamW and the published method. Give the text as data.path.
grid:
  experiment: quality_60m
  seed: [0, 1, 2]
variants:
  adamw_bf16: {optim: adamw, precision: bf16}
  galore_fp8: {optim: galore}
  muon_fp8: {optim: muon}
  # The published method, at the best rates that the `learning_rate` sweep finds for it.
  paper_bf16: {optim: galore_paper, precision: bf16, optim.lr: 0.04, optim.scale: 0.0625}

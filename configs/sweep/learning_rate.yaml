# The matrices' rate, lr × scale, for each GaLore preset. Give the text as data.path.
grid:
  experiment: quality_60m
variants:
  full: {optim: galore_full, optim.scale: [0.03125, 0.0625, 0.125]}
  quality: {optim: galore_quality, optim.scale: [0.03125, 0.0625, 0.125]}
  orthogonal: {optim: galore_orthogonal, optim.scale: [0.03125, 0.0625, 0.125]}
  projected: {optim: galore_projected, optim.scale: [0.03125, 0.0625, 0.125]}
  paper: {optim: galore_paper, precision: bf16, optim.scale: [0.125, 0.25, 0.5]}
  # The published method gets the other presets' rates for embedding, head and norms too.
  paper_lr_0.02: {optim: galore_paper, precision: bf16, optim.lr: 0.02, optim.scale: [0.0625, 0.125, 0.25]}
  paper_lr_0.04: {optim: galore_paper, precision: bf16, optim.lr: 0.04, optim.scale: [0.03125, 0.0625, 0.125]}
  paper_lr_0.08: {optim: galore_paper, precision: bf16, optim.lr: 0.08, optim.scale: 0.03125}

# The matrices' rate, lr × scale, for each GaLore preset. Give the text as data.path.
grid:
  experiment: quality_60m
variants:
  full: {optim: galore_full, optim.scale: [0.03125, 0.0625, 0.125]}
  quality: {optim: galore_quality, optim.scale: [0.03125, 0.0625, 0.125]}
  projected: {optim: galore_projected, optim.scale: [0.0625, 0.125, 0.25]}
  paper: {optim: galore_paper, precision: bf16, optim.scale: [0.125, 0.25, 0.5]}

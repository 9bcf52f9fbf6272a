# The matrices' rate, lr × scale, for each preset but AdamW, and the head's. Give the text as data.path.
grid:
  experiment: quality_60m
variants:
  galore: {optim: galore, optim.scale: [0.0625, 0.125, 0.25]}
  galore_head: {optim: galore, optim.head_scale: [0.0625, 1]}
  muon: {optim: muon, optim.scale: [0.05, 0.1, 0.2]}
  paper: {optim: galore_paper, precision: bf16, optim.scale: [0.125, 0.25, 0.5]}
  # The published method gets the other presets' rates for embedding, head and norms too.
  paper_lr_0.02: {optim: galore_paper, precision: bf16, optim.lr: 0.02, optim.scale: [0.0625, 0.125, 0.25]}
  paper_lr_0.04: {optim: galore_paper, precision: bf16, optim.lr: 0.04, optim.scale: [0.03125, 0.0625, 0.125]}
  paper_lr_0.08: {optim: galore_paper, precision: bf16, optim.lr: 0.08, optim.scale: 0.03125}

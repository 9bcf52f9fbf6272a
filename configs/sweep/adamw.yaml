# AdamW's two rates, apart. The embedding, head and norms learn at lr. In every variant the matrices learn
# at lr × scale = 0.0005, 0.0008 and 0.00125. Give the text as data.path.
grid:
  experiment: quality_60m
  optim: adamw
  precision: bf16
variants:
  lr_0.01: {optim.lr: 0.01, optim.scale: [0.05, 0.08, 0.125]}
  lr_0.005: {optim.lr: 0.005, optim.scale: [0.1, 0.16, 0.25]}
  lr_0.02: {optim.lr: 0.02, optim.scale: [0.025, 0.04, 0.0625]}

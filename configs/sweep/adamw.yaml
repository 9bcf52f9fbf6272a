# AdamW's two rates, apart. The embedding, head and norms learn at lr. In every variant the matrices learn
# at lr × scale = 0.0005, 0.0008 and 0.00125. Give the text as data.path.
grid:
  experiment: quality_60m
  optim: adamw
  precision: bf16
variants:
  lr_0.04: {optim.lr: 0.04, optim.scale: [0.0125, 0.02, 0.03125]}
  lr_0.02: {optim.lr: 0.02, optim.scale: [0.025, 0.04, 0.0625]}
  lr_0.08: {optim.lr: 0.08, optim.scale: [0.00625, 0.01, 0.015625]}

# A check of the machinery, on the shipped text: under three minutes on two CPU cores.
grid:
  model: tiny
  train.steps: 30
  train.micro_batch_size: 4
  train.log_every: 5
  train.eval_every: 10
  train.eval_sequences: 16
  checkpoint.every: 10
  seed: [0, 1]
variants:
  adamw_bf16: {optim: adamw, precision: bf16}
  galore_fp8: {optim: galore, precision: fp8}

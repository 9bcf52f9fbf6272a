# @package _global_
# The GaLore paper's settings for its 7B model. Add optim=galore_paper for its optimizer too.
defaults:
  - override /model: llama_7b
  - override /data: c4
  - override /optim: galore_c4

model:
  dtype: bf16
optim:
  rank: 1024
  lr: 0.005
  update_proj_gap: 500
train:
  steps: 150000
  seq_len: 256
  micro_batch_size: 16
  batch_size: 512
  clip: 1.0
  eval_every: 1000
  eval_sequences: 4096

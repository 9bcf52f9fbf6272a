# @package _global_
# The GaLore paper's settings for its 130M model. Add optim=galore_paper for its optimizer too.
defaults:
  - override /model: llama_130m
  - override /data: c4
  - override /optim: galore_c4

optim:
  rank: 256
train:
  steps: 20000
  seq_len: 256
  micro_batch_size: 64
  batch_size: 512
  clip: null
  eval_every: 1000
  eval_sequences: 4096

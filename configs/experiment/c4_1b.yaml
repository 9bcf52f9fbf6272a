# @package _global_
# The GaLore paper's settings for its 1B model. Add optim=galore_paper for its optimizer too.
defaults:
  - override /model: llama_1b
  - override /data: c4
  - override /optim: galore_c4

optim:
  rank: 512
train:
  steps: 100000
  seq_len: 256
  micro_batch_size: 32
  batch_size: 512
  clip: null
  eval_every: 1000
  eval_sequences: 4096

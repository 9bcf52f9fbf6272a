# @package _global_
# The 7B speed benchmark: 32,768 random tokens a step, over one full gap between refreshes.
defaults:
  - override /model: llama_7b
  - override /data: random
  - override /logger: none

model:
  dtype: bf16
train:
  steps: 200
  seq_len: 2048
  micro_batch_size: 4
  batch_size: 16
  eval_every: 0
  eval_sequences: 4
checkpoint:
  enabled: false

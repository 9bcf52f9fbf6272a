# @package _global_
# The 1B speed benchmark: 32,768 random tokens a step, over one full gap between refreshes.
defaults:
  - override /model: llama_1b
  - override /data: random
  - override /logger: none

model:
  intermediate_size: 5504
  dtype: bf16
train:
  steps: 200
  seq_len: 2048
  micro_batch_size: 8
  batch_size: 16
  eval_every: 0
  eval_sequences: 8
checkpoint:
  enabled: false

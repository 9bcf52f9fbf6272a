# @package _global_
# Llama 3 70B's shape on one H200.
defaults:
  - 7b_16gb
  - override /model: llama3_70b
  - _self_

model:
  vocab_size: 128256
optim:
  rank: 1024
train:
  memory_limit_gib: 136

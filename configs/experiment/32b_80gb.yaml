# @package _global_
# Qwen3 32B's shape within the memory of an 80 GB card.
defaults:
  - 7b_16gb
  - override /model: qwen3_32b
  - _self_

model:
  vocab_size: 151936
optim:
  rank: 1024
train:
  memory_limit_gib: 76

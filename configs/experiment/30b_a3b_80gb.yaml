# @package _global_
# Every weight of Qwen3 30B-A3B's shape within the memory of an 80 GB card.
defaults:
  - 7b_16gb
  - override /model: qwen3_30b_a3b
  - _self_

model:
  vocab_size: 151936
optim:
  expert_rank: 192
train:
  memory_limit_gib: 76
